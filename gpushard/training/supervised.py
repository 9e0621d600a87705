"""Train a user's Keras model on the columns of arrays or tables."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import InputError, UsageError, console, storage
from gpushard.interfaces.record_kinds import Files
from gpushard.job import Job, plan as plans
from gpushard.models import files, keras as keras_models
from gpushard.models.loading import loading
from gpushard.models.ports import Port, match
from gpushard.models.runtimes.tensorflow import tf
from gpushard.splitter.dispatch import open_source
from gpushard.training import compiled
from gpushard.training.folder import TrainingRun
from gpushard.training.options import KerasOptions, TrainerSettings
from gpushard.training.records import Records
from gpushard.training.task import Arrays

_READ_AT_ONCE = 8192  # records
_USUAL_BATCH = 32


class Supervised:
    usual_epochs = 10

    def __init__(self, training_run: TrainingRun, recipe: TrainerSettings) -> None:
        options, training = recipe.keras, recipe.training
        path = Path(options.model or "").absolute()
        saved = files.keras_file(path)
        assert saved
        with loading(path):
            self.model = keras_models.read(path, saved, options.unsafe_model, with_keras_3=True)
            settings = compiled.settings(path, saved, unsafe=options.unsafe_model)
        if any(getattr(layer, "stateful", False) for layer in self.model._flatten_layers()):
            raise UsageError(
                f"--model {path} has a stateful layer, so its records cannot be shuffled."
            )
        self._inputs = keras_models.inputs_of(path, self.model)
        outputs = self._outputs(list(self._inputs.values()), training=False)
        if not (options.loss or settings.get("loss")):
            raise UsageError(f"--model {path} was not compiled with a loss. Name one with --loss.")
        self.optimizer = compiled.optimizer(settings)
        self._given = compiled.for_each(options.loss or settings["loss"], list(outputs), None)
        self._weights = compiled.for_each(settings.get("loss_weights"), list(outputs), 1.0)
        self._losses = {
            name: (compiled.loss_of(loss), weight)
            for name, loss, weight in zip(outputs, self._given, self._weights, strict=True)
            if loss
        }
        ports = [
            Port(name, tuple(one.shape), np.dtype(one.dtype)) for name, one in self._inputs.items()
        ]
        named = zip(outputs.items(), self._given, strict=True)
        targets = [_target(name, tuple(one.shape), loss) for (name, one), loss in named if loss]
        size, share = training.batch_size or _USUAL_BATCH, training.validation
        self._tables = [_Table(training_run.data, options, ports, targets)]
        self._records = self._held_out = self._tables[0].records(
            0 if isinstance(share, str) else share, size, training.seed
        )
        if isinstance(share, str):
            self._tables.append(
                _Table(training_run.validation, options, ports, targets, self._tables[0])
            )
            self._held_out = self._tables[1].records(1, size, training.seed)
        if not self._records.trained or (share and not self._held_out.held_out):
            raise UsageError(
                f"The data are too few for --validation {share}. Give another share, or 0."
            )
        self.steps_per_epoch = self._records.steps_per_epoch
        self.note = (
            f"Training on {console.count(self._records.trained, 'record')} in batches of {size:,}, "
            f"and validating on {self._held_out.held_out:,}. {self._tables[0].note}"
        )

    def batches(self, step: int) -> Iterator[Arrays]:
        return self._records.batches(step)

    def validation(self) -> Iterator[Arrays]:
        return self._held_out.validation()

    def losses(self, arrays: Arrays, *, training: bool) -> Any:
        inputs, targets = arrays[: len(self._inputs)], arrays[len(self._inputs) :]
        outputs, total = self._outputs(inputs, training=training), 0.0
        for (name, (loss, weight)), target in zip(self._losses.items(), targets, strict=True):
            values = tf.cast(loss(target, tf.cast(outputs[name], tf.float32)), tf.float32)
            if not values.shape.rank:
                raise UsageError(
                    f"The loss {loss.name} is of a whole batch, so it cannot be shared among "
                    "devices. Give it an axis, so that it has a value for each record."
                )
            total += weight * tf.reduce_mean(values, list(range(1, values.shape.rank)))
        return total

    def check_untouched(self) -> None:
        for table in self._tables:
            table.check_untouched()

    def export(self, path: Path) -> None:
        """It is compiled again, so that it can be trained further. The optimiser begins afresh."""
        import keras

        is_named = isinstance(getattr(self.model, "output", None), dict)
        given = [loss and keras.losses.get(loss) for loss in self._given]
        names = list(self._outputs(list(self._inputs.values()), training=False))
        forms = [
            dict(zip(names, one, strict=True)) if is_named else one
            for one in (given, self._weights)
        ]
        loss, weights = (given[0], None) if len(given) == 1 else forms
        self.model.compile(keras.optimizers.get(self.optimizer), loss, weights)
        self.model.save(named := path.with_name(f"{path.name}.keras"))
        named.replace(path)

    def _outputs(self, arrays: Sequence[Any], *, training: bool) -> dict[str, Any]:
        return keras_models.called(self.model, list(self._inputs), arrays, training=training)


@dataclass(frozen=True)
class _Target(Port):
    classes: range | None = None  # if its values are the numbers of classes


def _target(name: str, shape: tuple[int | None, ...], loss: Any) -> _Target:
    kind = str(loss).lower().replace("_", "")
    if "categorical" in kind and shape[-1] == 1:
        raise UsageError(
            f"The output {name} has one unit, from which a categorical loss learns nothing. Say "
            "--loss binary_crossentropy."
        )
    if "sparse" not in kind:
        return _Target(name, shape, np.dtype("f4"))
    ignores = isinstance(loss, dict) and "'ignoreclass': none" not in kind and "ignoreclass" in kind
    classes = range(shape[-1]) if shape[-1] and not ignores else None
    return _Target(name, shape[:-1], np.dtype("i4"), classes)


class _Table:
    """One input's columns, as the model's inputs and targets."""

    def __init__(
        self,
        job: Job,
        options: KerasOptions,
        ports: Sequence[Port],
        targets: Sequence[_Target],
        like: "_Table | None" = None,
    ) -> None:
        """With `like`, it has the columns of those names that the other has."""
        self._source = open_source(job, plans.load(job))
        columns = self._source.as_columns(allow_nan=False)
        if not columns or isinstance(self._source, Files):
            raise UsageError("Training needs arrays or a table. For volumes, say --denoise.")
        self._columns = columns
        columns.nan_advice = "leave out its row"
        self._ports, self._first_target = [*ports, *targets], len(ports)
        self._groups: list[list[str]] = like._groups if like else []
        if like:
            if absent := [n for group in self._groups for n in group if n not in columns.shown]:
                raise InputError(f"The --validation input has no column {absent[0]}.")
            return
        wanted = columns.select(options.targets, "--targets")
        picked = columns.select(options.columns, "--columns")
        if both := set(wanted) & set(picked):
            raise UsageError(f"{both.pop()} is among both the --columns and the --targets.")
        rest = {name: columns.shown[name] for name in picked or columns.shown if name not in wanted}
        features = match(ports, rest, picked=bool(picked), stackable=columns.stackable)
        if len(targets) > 1 and len(wanted) != len(targets):
            raise UsageError(
                f"--targets needs one for each of the outputs {', '.join(map(str, targets))}."
            )
        self._groups = features + match(
            targets, {n: n for n in wanted}, picked=True, stackable=True
        )
        shown = (
            console.excerpt(", ".join(n for g in part for n in g), 200)
            for part in (features, [wanted])
        )
        self.note = "The features are {}, and the targets {}.".format(*shown)

    def records(self, held_out: float, batch_size: int, seed: int) -> Records:
        counts, shards = self._counts(), self._source.plan.shards
        first = next((at for at, count in enumerate(counts) if count), None)
        if first is None:
            raise InputError(f"{self._source.plan.paths[0]} is empty: it holds no records.")
        row_bytes = sum(array.nbytes for array in self._read(first)) / counts[first]
        shard_bytes = row_bytes * sum(counts) / len(shards)
        return Records(
            self._read, counts, shard_bytes, held_out=held_out, batch_size=batch_size, seed=seed
        )

    def check_untouched(self) -> None:
        for index in {
            shard.input: at for at, shard in enumerate(self._source.plan.shards)
        }.values():
            self._source.check_untouched(index)

    def _counts(self) -> list[int]:
        """Text must be read through for them, once."""
        plan, path = self._source.plan, self._source.job.root / "counts.json"
        if plan.unit == "rows":
            return [shard.stop - shard.start for shard in plan.shards]
        with suppress(FileNotFoundError, ValueError):
            return list(storage.read_json(path))
        counts = [sum(len(part[0]) for part in self._parts(at)) for at in range(len(plan.shards))]
        self.check_untouched()
        storage.replace_json(path, counts)
        return counts

    def _read(self, index: int) -> Arrays:
        try:
            return [np.concatenate(column) for column in zip(*self._parts(index), strict=True)]
        finally:
            self._source.check_untouched(index)

    def _parts(self, index: int) -> Iterator[Arrays]:
        dtypes = [port.dtype for port in self._ports]
        for batch in self._columns.batches(index, _READ_AT_ONCE, self._groups, dtypes, ()):
            arrays = [self._fitted(at, batch.data[at]) for at in range(len(self._ports))]
            for array in (array for array in arrays if array.dtype.kind == "f"):
                if not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
                    raise InputError(
                        f"{batch.locate(int(finite.argmin()))}: a value is not a finite number."
                    )
            yield arrays

    def _fitted(self, at: int, array: Any) -> Any:
        port, label = self._ports[at], ", ".join(self._groups[at][:3])
        if at < self._first_target:
            return port.fit(array, label)
        try:
            fitted = port.fit(array, label)
        except InputError:
            if port.dtype.kind == "i":
                raise InputError(f"The target {label} must be whole numbers, for {port}.") from None
            raise InputError(
                f"The target {label} has rows of {array.dtype}{list(array.shape[1:])}, and the "
                f"loss needs numbers for {port}. For the numbers of classes, use "
                "--loss sparse_categorical_crossentropy."
            ) from None
        classes = port.classes if isinstance(port, _Target) else None
        for value in (fitted.min(), fitted.max()) if classes else ():
            if classes and int(value) not in classes:
                raise InputError(
                    f"The target {label} has a {value}, and the classes are 0 to {classes[-1]}."
                )
        return fitted
