"""Read labelled feature rows for training. Every row is checked before the first step."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate

import numpy as np

from gpushard.base import InputError, UsageError, storage
from gpushard.interfaces.record_kinds import Rows, first_rows
from gpushard.job import Job, plan as plans
from gpushard.models.deepsignal import rows, site_batches
from gpushard.models.deepsignal.rows import Shape, SiteArrays
from gpushard.splitter.dispatch import open_source
from gpushard.training import data
from gpushard.training.deepsignal import selection
from gpushard.training.deepsignal.selection import RowRole
from gpushard.training.records import Division, Records
from gpushard.training.task import Arrays

_ROWS_AT_ONCE = 256
#: The arrays of a batch, in order.
_BATCH_ARRAYS = ("bases", "events", "signals", "label")


@dataclass(frozen=True)
class _Survey:
    """The content of survey.json. The file `roles` beside it has a `RowRole` byte for each row."""

    #: For each shard and each `RowRole`, the number of negatives and the number of positives.
    counts: list[list[list[int]]]
    roles_checksum: str


class FeatureRows:
    """One planned input of feature rows. Call `survey` before using any other method.

    Attributes:
        shape: The shape that every row must have.
        first_place: The place of the first row, for messages.
    """

    def __init__(self, job: Job, shape: Shape | None = None) -> None:
        """By default, `shape` is that of the first row."""
        self._job = job
        self._source = open_source(job, plans.load(job))
        if not isinstance(self._source, Rows):
            raise UsageError(
                f"deepsignal is trained on files of features, and {self._source.plan.paths[0]} is "
                "not one. To make features from reads, use `gpushard extract`."
            )
        self._rows: Rows = self._source
        _, first_batch = first_rows(self._rows, 1)
        self.first_place = first_batch.locate(0)
        self.shape = shape or rows.detect_shape(first_batch.data[0], self.first_place)
        self._roles_path = job.root / "roles"
        self._counts = np.zeros((0, len(RowRole), 2), np.int64)
        self._first_rows: list[int] = []  # For each shard, the number of rows before it.

    def survey(
        self, observe: Callable[[SiteArrays], None], *, held_out: float, balance: bool, seed: int
    ) -> None:
        """Check every row and give it a role, unless the job folder has the outcome already.

        `observe` is called with all rows that are checked.
        """
        survey = self._saved_survey()
        if survey is None:
            survey = self._make_survey(observe, held_out=held_out, balance=balance, seed=seed)
            self.check_untouched()
            storage.replace_json(self._job.root / "survey.json", asdict(survey))
        self._counts = np.array(survey.counts)
        self._first_rows = [0, *accumulate(self._counts.sum(axis=(1, 2)).tolist())]

    def label_counts(self, *roles: RowRole) -> tuple[int, int]:
        """Return the number of negatives and of positives among the rows with these roles."""
        negatives, positives = self._counts[:, list(roles)].sum(axis=(0, 1)).tolist()
        return negatives, positives

    def check_has_both_labels(self) -> None:
        """Raise InputError if all rows have the same label."""
        negatives, positives = self.label_counts(*RowRole)
        if not negatives or not positives:
            label = int(positives > 0)
            raise InputError(
                f"Every row of {', '.join(self._source.plan.paths)} has the label {label} in "
                f"column 12, so there is nothing to tell apart. Add rows with the label "
                f"{1 - label}, as `gpushard extract --label {1 - label}` writes them."
            )

    def records(self, batch_size: int, seed: int, *, validates_on: RowRole) -> Records:
        """Return the batches. The rows with the role `validates_on` count as held out."""
        per_shard = self._counts.sum(axis=2)

        def select(shard: int, *, held_out: bool) -> np.ndarray:
            start, stop = self._first_rows[shard : shard + 2]
            roles = np.fromfile(self._roles_path, np.int8, stop - start, offset=start)
            is_selected: np.ndarray = roles == (validates_on if held_out else RowRole.TRAINING)
            return is_selected

        def read(shard: int) -> Arrays:
            arrays = self._read_shard(shard)
            return [arrays[name] for name in _BATCH_ARRAYS]

        division = Division(per_shard[:, RowRole.TRAINING], per_shard[:, validates_on], select)
        row_bytes = 4 * (4 * self.shape.bases + self.shape.signals)
        used_counts = per_shard[:, RowRole.TRAINING]
        shard_bytes = row_bytes * used_counts[used_counts > 0].mean()
        return Records(read, division, shard_bytes, batch_size=batch_size, seed=seed)

    def check_untouched(self) -> None:
        """Raise if any of the files has changed since it was planned."""
        data.check_untouched(self._source)

    def _saved_survey(self) -> _Survey | None:
        with suppress(FileNotFoundError, ValueError, TypeError):
            survey = _Survey(**storage.read_json(self._job.root / "survey.json"))
            _, checksum = storage.measure(self._roles_path)
            if checksum == survey.roles_checksum:
                return survey
        return None

    def _make_survey(
        self, observe: Callable[[SiteArrays], None], *, held_out: float, balance: bool, seed: int
    ) -> _Survey:
        packed_labels = []  # For each shard, its number of rows and a bit for each row.

        def shards() -> Iterator[SiteArrays]:
            for shard in range(len(self._source.plan.shards)):
                arrays = self._read_shard(shard)
                labels = arrays.get("label", np.empty(0, np.int8))
                packed_labels.append((len(labels), np.packbits(labels)))
                if arrays:
                    observe(arrays)
                    yield arrays

        parts = selection.assign_roles(
            shards(), self._job.root, held_out=held_out, balance=balance, seed=seed
        )
        counts = []
        with storage.drafting(self._job.root) as temporary:
            with open(temporary, "x+b") as file:
                file.writelines(part.tobytes() for part in parts)
                file.seek(0)
                for size, bits in packed_labels:
                    roles = np.frombuffer(file.read(size), np.int8)
                    cells = 2 * roles + np.unpackbits(bits, count=size)
                    counts.append(
                        np.bincount(cells, minlength=2 * len(RowRole)).reshape(-1, 2).tolist()
                    )
            _, checksum = storage.measure(temporary)
            temporary.replace(self._roles_path)
        return _Survey(counts, checksum)

    def _read_shard(self, shard: int) -> SiteArrays:
        """Return a shard's arrays, or {} if it has no rows. Raise if its file has changed."""
        parts = []
        try:
            for batch in self._rows.table_rows(shard, _ROWS_AT_ONCE):
                arrays = rows.parse(batch.data, self.shape, batch.locate, allow_nan=False)
                parts.append(arrays | {"label": rows.parse_labels(batch.data, batch.locate)})
        finally:  # If reading failed, a changed file is the more useful error.
            self._source.check_untouched(shard)
        return site_batches.concatenate(parts) if parts else {}
