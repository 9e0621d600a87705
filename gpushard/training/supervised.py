"""Train a user's Keras model on the columns of arrays or tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpushard.base import UsageError, console
from gpushard.models import files, keras as keras_models
from gpushard.models.loading import loading
from gpushard.models.ports import Port
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training import compiled, precision
from gpushard.training.folder import TrainingRun
from gpushard.training.options import TrainerSettings
from gpushard.training.tables import TargetColumn, TrainingTable
from gpushard.training.task import Arrays, DevicePart, Evaluation

if TYPE_CHECKING:
    import keras

    from gpushard.base.json_types import JsonObject

_DEFAULT_BATCH_SIZE = 32


class Supervised:
    """The `Task` for --model."""

    default_epochs = 10
    warnings: Sequence[str] = ()

    def __init__(self, training_run: TrainingRun, settings: TrainerSettings) -> None:
        options = settings.keras
        path = Path(settings.training.model or "").absolute()
        self.model, compile_config = _load_model(path, unsafe=options.unsafe_model)
        self._inputs = keras_models.named_inputs(path, self.model)
        outputs = self._symbolic_outputs()
        loss_setting = options.loss or compile_config.get("loss")
        if not loss_setting:
            raise UsageError(
                f"--model {path} was not compiled with a loss. Name a loss with --loss."
            )
        self.optimizer = compiled.optimizer(compile_config)
        if rate := settings.training.learning_rate:
            compiled.inner_config(self.optimizer)["learning_rate"] = rate
        names = list(outputs)
        # These two lists have an entry for every output. An output may have no loss.
        self._loss_identifiers = compiled.per_output(loss_setting, names, default=None)
        self._loss_weights = compiled.per_output(
            compile_config.get("loss_weights"), names, default=1.0
        )
        identifiers = dict(zip(names, self._loss_identifiers, strict=True))
        weights = dict(zip(names, self._loss_weights, strict=True))
        trained_names = [name for name in names if identifiers[name]]
        #: The loss and its weight, for each output that has a loss.
        self._losses = {
            name: (compiled.unreduced_loss(identifiers[name]), weights[name])
            for name in trained_names
        }
        ports = [
            Port(name, tuple(tensor.shape), np.dtype(tensor.dtype))
            for name, tensor in self._inputs.items()
        ]
        targets = [
            _target_for(name, tuple(outputs[name].shape), identifiers[name])
            for name in trained_names
        ]
        self._open_data(training_run, settings, ports, targets)
        self._lowered_layers = precision.lower(self.model, settings.training.precision)

    def _open_data(
        self,
        training_run: TrainingRun,
        settings: TrainerSettings,
        ports: Sequence[Port],
        targets: Sequence[TargetColumn],
    ) -> None:
        """Open the training and validation records, and set `steps_per_epoch` and `note`."""
        batch_size = settings.training.batch_size or _DEFAULT_BATCH_SIZE
        seed = settings.training.seed
        validation = settings.training.validation
        table = TrainingTable(training_run.data, ports, targets)
        columns_note = table.select_columns(settings.keras)
        self._tables = [table]
        if isinstance(validation, str):  # The validation data are a separate input.
            self._training_records = table.records(held_out=0, batch_size=batch_size, seed=seed)
            validation_table = TrainingTable(training_run.validation, ports, targets)
            validation_table.select_columns_like(table)
            self._tables.append(validation_table)
            self._validation_records = validation_table.records(
                held_out=1, batch_size=batch_size, seed=seed
            )
        else:
            self._training_records = table.records(validation, batch_size, seed)
            self._validation_records = self._training_records
        training_total = self._training_records.training_total
        validation_total = self._validation_records.held_out_total
        if not training_total or (validation and not validation_total):
            raise UsageError(
                f"There are too few records for --validation {validation}. Use another fraction, "
                "or 0."
            )
        self.steps_per_epoch = self._training_records.steps_per_epoch
        self.note = (
            f"Training on {console.count(training_total, 'record')} in batches of {batch_size:,}, "
            f"and validating on {validation_total:,}. {columns_note}"
        )

    def batches(self, first_step: int) -> Iterator[Arrays]:
        """Yield the shuffled training batches from `first_step` on, without end."""
        return self._training_records.batches(first_step)

    def validation_batches(self) -> Iterator[Arrays]:
        """Yield the batches of the held-out records, or of the --validation input."""
        return self._validation_records.validation()

    def evaluate(self, part: DevicePart, *, training: bool) -> Evaluation:
        """Return the weighted sum of the outputs' losses for each record."""
        inputs = part.arrays[: len(self._inputs)]
        targets = part.arrays[len(self._inputs) :]
        outputs = self._call_model(inputs, training=training)
        total = 0.0
        for name, target in zip(self._losses, targets, strict=True):
            loss, weight = self._losses[name]
            prediction = tf.cast(outputs[name], tf.float32)
            values = tf.cast(loss(target, prediction), tf.float32)
            if not values.shape.rank:
                raise UsageError(
                    f"The loss {loss.name} has one value for a whole batch, so it cannot be "
                    "divided among devices. Give the loss an axis, so that it has a value for "
                    "each record."
                )
            axes_within_record = list(range(1, values.shape.rank))
            total += weight * tf.reduce_mean(values, axes_within_record)
        return Evaluation(total)

    def check_untouched(self) -> None:
        """Raise if the training or validation input has changed since it was planned."""
        for table in self._tables:
            table.check_untouched()

    def export(self, path: Path) -> None:
        """Save the model, compiled with a fresh optimiser so that it can be trained further."""
        import keras

        precision.restore(self._lowered_layers)
        losses = [
            keras.losses.get(identifier) if identifier else identifier
            for identifier in self._loss_identifiers
        ]
        names = list(self._symbolic_outputs())
        optimizer = keras.optimizers.get(self.optimizer)
        if len(losses) == 1:
            self.model.compile(optimizer, losses[0], None)
        elif isinstance(getattr(self.model, "output", None), dict):
            losses_by_name = dict(zip(names, losses, strict=True))
            weights_by_name = dict(zip(names, self._loss_weights, strict=True))
            self.model.compile(optimizer, losses_by_name, weights_by_name)
        else:
            self.model.compile(optimizer, losses, self._loss_weights)
        path_with_suffix = path.with_name(f"{path.name}.keras")  # Keras insists on this suffix.
        self.model.save(path_with_suffix)
        path_with_suffix.replace(path)

    def _symbolic_outputs(self) -> dict[str, keras.KerasTensor]:
        """Return the model's outputs by name, as placeholders that have only shapes and types."""
        return self._call_model(list(self._inputs.values()), training=False)

    def _call_model(self, inputs: Sequence[tf.Tensor], *, training: bool) -> dict[str, tf.Tensor]:
        return keras_models.call_model(self.model, list(self._inputs), inputs, training=training)


def _load_model(path: Path, *, unsafe: bool) -> tuple[keras.Model, JsonObject]:
    """Return a Keras file's model, and the saved arguments of its `compile`."""
    keras_file = files.read_keras_metadata(path)
    assert keras_file
    with loading(path):
        model = keras_models.read(path, keras_file, unsafe=unsafe, with_keras_3=True)
        compile_config = compiled.read_config(path, keras_file, unsafe=unsafe)
    if any(getattr(layer, "stateful", False) for layer in model._flatten_layers()):
        raise UsageError(f"--model {path} has a stateful layer, so its records cannot be shuffled.")
    return model, compile_config


def _target_for(name: str, output_shape: tuple[int | None, ...], loss: object) -> TargetColumn:
    """Return the shape and type that an output's target must have for this loss.

    `loss` is the loss's name or its serialised form.
    """
    # In this text, "sparse_categorical" and "SparseCategorical" look the same.
    loss_text = str(loss).lower().replace("_", "")
    if "categorical" in loss_text and output_shape[-1] == 1:
        raise UsageError(
            f"The output {name} has only one unit, so a categorical loss cannot train it. Use "
            "--loss binary_crossentropy."
        )
    if "sparse" not in loss_text:
        return TargetColumn(name, output_shape, np.dtype(np.float32))
    # A sparse loss takes class numbers. With `ignore_class`, a number may be outside the classes.
    ignores_a_class = (
        isinstance(loss, dict)
        and "ignoreclass" in loss_text
        and "'ignoreclass': none" not in loss_text
    )
    class_count = output_shape[-1]
    classes = range(class_count) if class_count and not ignores_a_class else None
    return TargetColumn(name, output_shape[:-1], np.dtype(np.int32), classes)
