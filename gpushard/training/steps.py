"""Run a synchronous step on all devices, with the same result for any number of devices."""

from __future__ import annotations

import copy
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpushard.base import UsageError
from gpushard.base.json_types import JsonObject
from gpushard.models.runtimes import NoGpuError, has_gpu, runtime_table
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training import compiled, moments
from gpushard.training.task import Arrays, DevicePart, Task

if TYPE_CHECKING:
    import keras

#: How many characters of an error message from Keras are shown.
_MESSAGE_LENGTH = 300


class StepResult(NamedTuple):
    """The outcome of a step on a global batch."""

    mean_loss: float
    #: In the validation of a classifier, a row for each record with its log odds and its true
    #: class. Otherwise it has no rows.
    predictions: np.ndarray


def strategy_for(
    device_count: int, precision: str | None, *, shares_gpus: bool
) -> tf.distribute.Strategy:
    """Start TensorFlow, and return the distribution strategy for this process.

    `device_count` counts the devices in this process. Without a GPU, they are logical CPUs.
    `shares_gpus` says whether several processes use the same GPU.
    """
    if device_count > 1 and not has_gpu():
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * device_count
        )
    try:
        runtime_table.start(runtime_table.TENSORFLOW, precision)
        if has_gpu():
            visible_gpus = len(tf.config.list_physical_devices("GPU"))
            if visible_gpus != device_count:
                raise NoGpuError(f"TensorFlow sees {visible_gpus} of the {device_count} GPUs")
    except NoGpuError as error:
        raise runtime_table.no_gpu_error([str(error)]) from None
    has_peers = bool(json.loads(os.environ.get("TF_CONFIG", "{}")))
    if has_peers:
        # AUTO may choose NCCL, which needs a separate GPU for each process.
        implementations = tf.distribute.experimental.CommunicationImplementation
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=implementations.RING if shares_gpus else implementations.AUTO
        )
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    if device_count == 1:
        return tf.distribute.get_strategy()
    device_type = "GPU" if has_gpu() else "CPU"
    device_names = [f"{device_type}:{number}" for number in range(device_count)]
    return tf.distribute.MirroredStrategy(device_names)


class StepRunner:
    """The optimiser and the traced steps for a task. Create it within the strategy's scope.

    Attributes:
        variables: The model's variables followed by the optimiser's variables, for checkpoints.
    """

    def __init__(self, strategy: tf.distribute.Strategy, task: Task) -> None:
        import keras

        self._strategy = strategy
        self._task = task
        # Keras would clip each device's part of a gradient instead of the sum. So the clipping is
        # taken out of the optimiser, and done in `_clip_summed`.
        unclipped = copy.deepcopy(task.optimizer)
        config = compiled.inner_config(unclipped)
        self._clip_norm = config.pop("clipnorm", None)
        self._global_clip_norm = config.pop("global_clipnorm", None)
        self._clip_value = config.pop("clipvalue", None)
        base_optimizer = _create_optimizer(unclipped)
        if not task.model.trainable_variables:
            raise UsageError("The model has no weights that can be trained.")
        self._optimizer = _with_loss_scaling(base_optimizer, task.model)
        self._scales_loss = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
        self._optimizer.build(task.model.trainable_variables)
        # The variables for loss scaling come last, so that a checkpoint without them still fits.
        base_ids = set(map(id, base_optimizer.variables))
        scaling_variables = [
            variable for variable in self._optimizer.variables if id(variable) not in base_ids
        ]
        self.variables = [*task.model.variables, *base_optimizer.variables, *scaling_variables]
        #: The traced step for training (key True) and for validation (key False).
        self._traced_steps: dict[bool, Callable[..., tf.Tensor]] = {}
        #: The current device's `weight` and `penalties`. Each device is traced in its own thread.
        self._device_state = threading.local()

    def run(self, arrays: Arrays, *, training: bool) -> StepResult:
        """Call the model on a global batch. If `training`, also update the weights."""
        if training not in self._traced_steps:
            # The step is traced only once, for any batch size. Processes that traced it again at
            # different steps would hang.
            specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays]
            with self._patched_layers():
                step = tf.function(self._make_step(training=training), autograph=False)
                self._traced_steps[training] = step.get_concrete_function(*specs)
        traced_step = self._traced_steps[training]
        loss, predictions = traced_step(*map(tf.constant, arrays))
        return StepResult(float(loss), predictions.numpy())

    @property
    def updates(self) -> int:
        """The number of steps that changed the weights. Loss scaling skips any that overflow."""
        return int(getattr(self._optimizer, "inner_optimizer", self._optimizer).iterations.numpy())

    def wait_for_all(self) -> None:
        """Block until every process has called this method."""
        self._strategy.reduce("SUM", self._strategy.run(lambda: tf.constant(0.0)), None)

    def _make_step(self, *, training: bool) -> Callable[..., tf.Tensor]:
        """Return a function that divides a batch among the devices, and sums their results."""

        def step(*arrays: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch_size = tf.shape(arrays[0])[0]
            parts = self._strategy.experimental_distribute_values_from_function(
                partial(_part_for_device, arrays, batch_size)
            )
            losses, predictions = self._strategy.run(
                self._step_on_device, args=(parts, batch_size), kwargs={"training": training}
            )
            loss = self._strategy.reduce("SUM", losses, None)
            if predictions is None:
                return loss, tf.zeros([0, 2])
            return loss, self._strategy.reduce("SUM", predictions, None)

        return step

    def _step_on_device(
        self, part: tuple[tf.Tensor, ...], batch_size: tf.Tensor, *, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Compute one device's part of a batch.

        Return that part's share of the mean loss, and any predictions. Those have a row for each
        record of the whole batch, with zeros for the records of other devices.
        """
        model = self._task.model
        weight, start, *arrays = part
        self._device_state.weight = weight
        self._device_state.penalties = []
        with tf.GradientTape() as tape:
            evaluation = self._task.evaluate(DevicePart(arrays, weight), training=training)
            losses = tf.cast(evaluation.losses, tf.float32)
            for penalty in [*model.losses, *self._device_state.penalties]:
                losses += tf.reduce_sum(tf.cast(penalty, tf.float32))
            loss = weight * tf.reduce_sum(losses) / tf.cast(batch_size, tf.float32)
            # Scaling keeps small gradients from vanishing in float16. The optimiser undoes it.
            scaled_loss = self._optimizer.scale_loss(loss)
        if training:
            self._apply_gradients(tape.gradient(scaled_loss, model.trainable_variables))
        if training or evaluation.log_odds is None:
            return loss, None
        own = tf.cast(tf.stack([evaluation.log_odds, evaluation.classes], axis=1), tf.float32)
        return loss, tf.pad(weight * own, [[start, batch_size - start - tf.shape(own)[0]], [0, 0]])

    def _apply_gradients(self, all_gradients: Sequence[tf.Tensor | None]) -> None:
        """Update the trainable variables.

        A gradient is None if its variable does not affect the loss. Such a variable is skipped.
        """
        gradients = []
        variables = []
        trainable_variables = self._task.model.trainable_variables
        for gradient, variable in zip(all_gradients, trainable_variables, strict=True):
            if gradient is not None:
                gradients.append(gradient)
                variables.append(variable)
        clips = self._clip_norm or self._global_clip_norm or self._clip_value
        if clips or self._scales_loss:
            gradients = self._clip_summed(gradients)
        self._optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def _clip_summed(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sum the gradients over all devices, clip the sums, and return an equal share of each.

        The optimiser adds the devices' shares up again. It skips a step whose gradients have
        overflowed, and equal shares make all devices agree on whether that happened.
        """
        replica = tf.distribute.get_replica_context()
        sums = replica.all_reduce("SUM", [tf.convert_to_tensor(gradient) for gradient in gradients])
        loss_scale = self._optimizer.scale_loss(tf.constant(1.0))
        unscaled = [total / tf.cast(loss_scale, total.dtype) for total in sums]
        shares = []
        for clipped, total in zip(self._clip(unscaled), sums, strict=True):
            rescaled = clipped * tf.cast(loss_scale, clipped.dtype)
            # Clipping could hide an overflow from the optimiser, so non-finite values are restored.
            result = tf.where(tf.math.is_finite(total), rescaled, total)
            shares.append(result / replica.num_replicas_in_sync)
        return shares

    def _clip(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Clip gradients as the model's optimiser was configured to."""
        if self._global_clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, self._global_clip_norm)
        if self._clip_norm:
            gradients = [tf.clip_by_norm(gradient, self._clip_norm) for gradient in gradients]
        if limit := self._clip_value:
            gradients = [tf.clip_by_value(gradient, -limit, limit) for gradient in gradients]
        return gradients

    def _global_moments(
        self, layer: keras.layers.BatchNormalization, inputs: tf.Tensor, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return a batch norm's mean and variance over all devices.

        Keras's own method does not synchronise the devices if there is a mask.
        """
        inputs = tf.convert_to_tensor(inputs)
        weights = tf.ones_like(inputs) * tf.cast(self._device_state.weight, inputs.dtype)
        if mask is not None:
            weights = weights * tf.cast(mask, inputs.dtype)[..., None]

        axes = layer._reduction_axes
        count = tf.reduce_sum(weights, axes, keepdims=True)
        mean = tf.reduce_sum(weights * inputs, axes, keepdims=True) / tf.maximum(count, 1)
        squared_errors = weights * tf.square(inputs - mean)
        variance = tf.reduce_sum(squared_errors, axes, keepdims=True) / tf.maximum(count, 1)
        local = moments.Moments(
            *(tf.reshape(x, layer.moving_mean.shape) for x in (count, mean, variance))
        )
        (combined,) = moments.over_all_devices([local])
        return combined.mean, combined.variance

    def _add_penalty(self, loss: tf.Tensor | list[tf.Tensor]) -> None:
        """Record a penalty for the current device only. This replaces a layer's `add_loss`."""
        self._device_state.penalties.extend(tf.nest.flatten(loss))

    @contextmanager
    def _patched_layers(self) -> Iterator[None]:
        """Override two methods of the model's layers while a step is traced.

        Batch norms then use the whole batch. Activity penalties are collected for each device,
        whereas Keras would put the penalties of all devices in one list.
        """
        import keras

        layers = list(self._task.model._flatten_layers())
        has_several_devices = self._strategy.num_replicas_in_sync > 1
        for layer in layers:
            vars(layer)["add_loss"] = self._add_penalty
            if has_several_devices and isinstance(layer, keras.layers.BatchNormalization):
                assert hasattr(layer, "_moments"), "this Keras computes a batch norm in another way"
                vars(layer)["_moments"] = partial(self._global_moments, layer)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["add_loss"]
                vars(layer).pop("_moments", None)


def _create_optimizer(serialised: JsonObject) -> keras.optimizers.Optimizer:
    """Create an optimiser. Raise UsageError if it cannot be used for this training."""
    import keras

    try:
        optimizer = keras.optimizers.get(serialised)
    except (ValueError, TypeError) as error:
        _, _, cause = str(error).rpartition("Exception encountered: ")
        raise UsageError(
            f"The model's optimiser cannot be used ({cause[:_MESSAGE_LENGTH]}). Compile the model "
            "again."
        ) from error
    if getattr(optimizer, "inner_optimizer", optimizer).use_ema:
        raise UsageError(
            "The optimiser's use_ema would have no effect. Compile the model without use_ema."
        )
    return optimizer


def _with_loss_scaling(
    optimizer: keras.optimizers.Optimizer, model: keras.Model
) -> keras.optimizers.Optimizer:
    """Wrap the optimiser for loss scaling if the model computes in float16, as `compile` does."""
    import keras

    policies = {layer.dtype_policy.name for layer in model._flatten_layers()}
    is_wrapped = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if "mixed_float16" in policies and not is_wrapped:
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer


def _part_for_device(
    arrays: Sequence[tf.Tensor],
    batch_size: tf.Tensor,
    context: tf.distribute.experimental.ValueContext,
) -> tuple[tf.Tensor, ...]:
    """Return a `DevicePart`'s weight, the index of its first record, and then its arrays."""
    device = context.replica_id_in_sync_group
    device_count = context.num_replicas_in_sync
    start = batch_size * device // device_count
    stop = batch_size * (device + 1) // device_count
    weight = tf.cast(stop > start, tf.float32)
    slices = [array[start : tf.maximum(stop, start + 1)] for array in arrays]
    return weight, start, *slices
