"""Read the columns of arrays or of a table as a Keras model's inputs and targets."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from gpushard.base import InputError, UsageError, console, storage
from gpushard.interfaces.record_kinds import Files
from gpushard.job import Job, plan as plans
from gpushard.models.ports import Port, match_columns
from gpushard.splitter.dispatch import open_source
from gpushard.training import data
from gpushard.training.options import KerasOptions
from gpushard.training.records import Records, divide_at_random
from gpushard.training.task import Arrays

_RECORDS_PER_READ = 8192
#: How many characters of a list of columns the note for the user shows.
_NOTE_LENGTH = 200
#: How many names of a group of columns an error message shows.
_NAMES_IN_ERROR = 3


@dataclass(frozen=True)
class TargetColumn(Port):
    """The shape and type of the values that one of the model's outputs is trained to predict."""

    #: The valid values, if the target consists of class numbers that can be checked.
    classes: range | None = None


class TrainingTable:
    """One planned input, read as an array for each of a model's inputs and targets.

    Call `select_columns` or `select_columns_like` before `records`.
    """

    def __init__(self, job: Job, ports: Sequence[Port], targets: Sequence[TargetColumn]) -> None:
        self._source = open_source(job, plans.load(job))
        columns = self._source.as_columns(allow_nan=False)
        if not columns or isinstance(self._source, Files):
            raise UsageError("Training needs arrays or a table. For volumes, use --denoise.")
        columns.nan_advice = "leave out its row"
        self._columns = columns
        self._ports = ports
        self._targets = targets
        #: A list of column names for each port, followed by such a list for each target.
        self._groups: list[list[str]] = []

    def select_columns(self, options: KerasOptions) -> str:
        """Assign the columns to ports and targets, and return a sentence that lists them."""
        columns = self._columns
        target_names = columns.select(options.targets, "--targets")
        selected_features = columns.select(options.columns, "--columns")
        if in_both := set(target_names) & set(selected_features):
            raise UsageError(f"{in_both.pop()} is among both the --columns and the --targets.")
        candidates = selected_features or list(columns.descriptions)
        features = {
            name: columns.descriptions[name] for name in candidates if name not in target_names
        }
        feature_groups = match_columns(
            self._ports, features, picked=bool(selected_features), stackable=columns.stackable
        )
        if len(self._targets) > 1 and len(target_names) != len(self._targets):
            outputs = ", ".join(map(str, self._targets))
            raise UsageError(f"--targets must name one target for each of the outputs {outputs}.")
        target_groups = match_columns(
            self._targets, {name: name for name in target_names}, picked=True, stackable=True
        )
        self._groups = feature_groups + target_groups
        feature_list = console.excerpt(", ".join(chain.from_iterable(feature_groups)), _NOTE_LENGTH)
        target_list = console.excerpt(", ".join(target_names), _NOTE_LENGTH)
        return f"The features are {feature_list}, and the targets are {target_list}."

    def select_columns_like(self, training_table: Self) -> None:
        """Use the columns with the same names as in the training table, for a validation input."""
        self._groups = training_table._groups
        for name in chain.from_iterable(self._groups):
            if name not in self._columns.descriptions:
                raise InputError(f"The --validation input has no column {name}.")

    def records(self, held_out: float, batch_size: int, seed: int) -> Records:
        """Return the table's records, with the fraction `held_out` set aside for validation."""
        counts = self._record_counts()
        first_shard = next((shard for shard, count in enumerate(counts) if count), None)
        if first_shard is None:
            raise InputError(f"{self._source.plan.paths[0]} is empty: it holds no records.")
        first_shard_bytes = sum(array.nbytes for array in self._read_shard(first_shard))
        record_bytes = first_shard_bytes / counts[first_shard]
        mean_shard_bytes = record_bytes * sum(counts) / len(self._source.plan.shards)
        division = divide_at_random(counts, held_out, seed)
        return Records(
            self._read_shard, division, mean_shard_bytes, batch_size=batch_size, seed=seed
        )

    def check_untouched(self) -> None:
        """Raise if any of the table's files has changed since it was planned."""
        data.check_untouched(self._source)

    def _record_counts(self) -> list[int]:
        """Return the number of records in each shard.

        The plan of a text input has only byte offsets. So the text is read once, and its counts are
        cached in the job folder.
        """
        plan = self._source.plan
        if plan.unit == "rows":
            return [shard.stop - shard.start for shard in plan.shards]
        cache_path = self._source.job.root / "counts.json"
        with suppress(FileNotFoundError, ValueError):
            return list(storage.read_json(cache_path))
        counts = []
        for shard in range(len(plan.shards)):
            counts.append(sum(len(arrays[0]) for arrays in self._read_batches(shard)))
        self.check_untouched()
        storage.replace_json(cache_path, counts)
        return counts

    def _read_shard(self, shard: int) -> Arrays:
        """Return a whole shard's arrays. Raise ChangedError if its file has changed."""
        try:
            batches = list(self._read_batches(shard))
            return [np.concatenate(pieces) for pieces in zip(*batches, strict=True)]
        finally:  # If reading failed, a changed file is the more useful error.
            self._source.check_untouched(shard)

    def _read_batches(self, shard: int) -> Iterator[Arrays]:
        """Yield a shard in batches that fit the model. Reject NaN and infinite values."""
        all_ports = [*self._ports, *self._targets]
        dtypes = [port.dtype for port in all_ports]
        for batch in self._columns.batches(shard, _RECORDS_PER_READ, self._groups, dtypes, ()):
            arrays = []
            for index, port in enumerate(all_ports):
                label = ", ".join(self._groups[index][:_NAMES_IN_ERROR])
                if isinstance(port, TargetColumn):
                    arrays.append(_fit_target(port, batch.data[index], label))
                else:
                    arrays.append(port.fit(batch.data[index], label))
            for array in arrays:
                row = _first_non_finite_row(array)
                if row is not None:
                    raise InputError(f"{batch.locate(row)}: a value is not a finite number.")
            yield arrays


def _first_non_finite_row(array: np.ndarray) -> int | None:
    if array.dtype.kind != "f":
        return None
    row_is_finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
    return None if row_is_finite.all() else int(row_is_finite.argmin())


def _fit_target(target: TargetColumn, array: np.ndarray, label: str) -> np.ndarray:
    """Convert an array to a target's shape and type, and check its class numbers.

    `label` names the array's columns in error messages.
    """
    try:
        fitted: np.ndarray = target.fit(array, label)
    except InputError:
        if target.dtype.kind == "i":
            raise InputError(
                f"The target {label} must hold whole numbers for the output {target}."
            ) from None
        raise InputError(
            f"The target {label} has rows of {array.dtype}{list(array.shape[1:])}, but the loss "
            f"needs numbers for {target}. If the target holds class numbers, use --loss "
            "sparse_categorical_crossentropy."
        ) from None
    if target.classes:
        for value in (fitted.min(), fitted.max()):
            if int(value) not in target.classes:
                raise InputError(
                    f"The target {label} has the value {value}, but the classes are 0 to "
                    f"{target.classes[-1]}."
                )
    return fitted
