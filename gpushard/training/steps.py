"""A synchronous step over all devices, whose result does not depend on their number."""

import copy
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gpushard.base import UsageError
from gpushard.models.runtimes import NoGpuError, has_gpu, runtime_table
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training.task import Arrays, Task


def strategy_for(devices: int, *, shared: bool) -> Any:
    """`devices` is the number in this process. `shared` says that processes share GPUs."""
    if devices > 1 and not has_gpu():
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * devices
        )
    try:
        runtime_table.start(runtime_table.TENSORFLOW, None)
        if has_gpu() and (found := len(tf.config.list_physical_devices("GPU"))) != devices:
            raise NoGpuError(f"TensorFlow sees {found} of the {devices} GPUs")
    except NoGpuError as error:
        raise runtime_table.no_gpu([str(error)]) from None
    if json.loads(os.environ.get("TF_CONFIG", "{}")):
        means = tf.distribute.experimental.CommunicationImplementation  # NCCL needs a GPU for each
        chosen = tf.distribute.experimental.CommunicationOptions(
            implementation=means.RING if shared else means.AUTO
        )
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=chosen)
    if devices == 1:
        return tf.distribute.get_strategy()
    kind = "GPU" if has_gpu() else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:{number}" for number in range(devices)])


def _inner(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the optimiser that a LossScaleOptimizer wraps, or else its own."""
    inner: dict[str, Any] = optimizer["config"].get("inner_optimizer") or optimizer
    return inner


class Steps:
    """Make it within the strategy's scope."""

    def __init__(self, strategy: Any, task: Task, learning_rate: float | None) -> None:
        import keras

        self._strategy = strategy
        self._task = task
        if learning_rate:
            _inner(task.optimizer)["config"]["learning_rate"] = learning_rate
        # Keras would clip each device's part of a gradient, and not their sum.
        unclipped = copy.deepcopy(task.optimizer)
        names = "clipnorm", "global_clipnorm", "clipvalue"
        self._clips = [_inner(unclipped)["config"].pop(name, None) for name in names]
        try:
            self._optimizer = keras.optimizers.get(unclipped)
        except (ValueError, TypeError) as error:
            cause = str(error).rpartition("Exception encountered: ")[2][:300]
            raise UsageError(
                f"The model's optimiser cannot be used ({cause}). Compile it anew."
            ) from error
        if getattr(self._optimizer, "inner_optimizer", self._optimizer).use_ema:
            raise UsageError("The optimiser's use_ema would have no effect. Compile without it.")
        if not task.model.trainable_variables:
            raise UsageError("The model has no weights that can be trained.")
        compiled, scaling = self._optimizer, keras.optimizers.LossScaleOptimizer
        policies = {layer.dtype_policy.name for layer in task.model._flatten_layers()}
        if "mixed_float16" in policies and not isinstance(compiled, scaling):
            self._optimizer = scaling(compiled)  # as Keras's `compile` does
        self._may_overflow = isinstance(self._optimizer, scaling)
        self._optimizer.build(task.model.trainable_variables)
        # The variables that scaling adds come last, so that a checkpoint without them still fits.
        known = set(map(id, compiled.variables))
        added = [variable for variable in self._optimizer.variables if id(variable) not in known]
        self.variables = [*task.model.variables, *compiled.variables, *added]
        self._functions: dict[bool, Any] = {}
        self._own = threading.local()  # each device's part is traced on a thread of its own

    def loss(self, arrays: Arrays, *, training: bool) -> float:
        """The mean over a global batch. In training, the weights take a step too."""
        if training not in self._functions:
            # It is traced just once, as processes that traced at different steps would hang.
            specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays]
            with self._synchronised():
                function = tf.function(self._over_devices(training), autograph=False)
                self._functions[training] = function.get_concrete_function(*specs)
        return float(self._functions[training](*map(tf.constant, arrays)))

    def wait_for_all(self) -> None:
        self._strategy.reduce("SUM", self._strategy.run(lambda: tf.constant(0.0)), None)

    def _over_devices(self, training: bool) -> Callable[..., Any]:
        def step(*arrays: Any) -> Any:
            count = tf.shape(arrays[0])[0]

            def part(place: Any) -> tuple[Any, ...]:
                """A device that has no record gets one that counts for nothing."""
                own, devices = place.replica_id_in_sync_group, place.num_replicas_in_sync
                start, stop = count * own // devices, count * (own + 1) // devices
                counts = tf.cast(stop > start, tf.float32)
                return counts, *(array[start : tf.maximum(stop, start + 1)] for array in arrays)

            parts = self._strategy.experimental_distribute_values_from_function(part)
            losses = self._strategy.run(self._on_device, (parts, count, training))
            return self._strategy.reduce("SUM", losses, None)

        return step

    def _on_device(self, part: tuple[Any, ...], count: Any, training: bool) -> Any:
        """This device's share of the batch's loss."""
        model, (self._own.counts, *arrays) = self._task.model, part
        self._own.penalties = []
        with tf.GradientTape() as tape:
            losses = self._task.losses(arrays, training=training)
            for penalty in [*model.losses, *self._own.penalties]:
                losses += tf.reduce_sum(tf.cast(penalty, tf.float32))
            loss = self._own.counts * tf.reduce_sum(losses) / tf.cast(count, tf.float32)
            # Small gradients vanish in float16. The optimiser divides them by the scale again.
            scaled = self._optimizer.scale_loss(loss)
        if training:
            found = zip(
                tape.gradient(scaled, model.trainable_variables),
                model.trainable_variables,
                strict=True,
            )
            gradients, variables = zip(
                *(pair for pair in found if pair[0] is not None), strict=True
            )
            self._optimizer.apply_gradients(zip(self._clipped(gradients), variables, strict=True))
        return loss

    def _clipped(self, gradients: Any) -> Any:
        """The optimiser sums what the devices give it, and skips a step that has overflowed.

        Each device gets an equal share of the sum, so that all of them agree on an overflow.
        """
        if not any(self._clips) and not self._may_overflow:
            return gradients
        (norm, global_norm, value), place = self._clips, tf.distribute.get_replica_context()
        summed = place.all_reduce("SUM", [tf.convert_to_tensor(one) for one in gradients])
        scale = self._optimizer.scale_loss(tf.constant(1.0))
        whole = [one / tf.cast(scale, one.dtype) for one in summed]
        whole = tf.clip_by_global_norm(whole, global_norm)[0] if global_norm else whole
        whole = [tf.clip_by_norm(one, norm) if norm else one for one in whole]
        whole = [tf.clip_by_value(one, -value, value) if value else one for one in whole]
        shares = []
        for clipped, original in zip(whole, summed, strict=True):
            rescaled = clipped * tf.cast(scale, clipped.dtype)
            kept = tf.where(tf.math.is_finite(original), rescaled, original)
            shares.append(kept / place.num_replicas_in_sync)
        return shares

    def _moments(self, norm: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
        """A batch norm's mean and variance over all devices. Keras's own are not, with a mask."""
        inputs = tf.convert_to_tensor(inputs)
        weights = tf.ones_like(inputs) * tf.cast(self._own.counts, inputs.dtype)
        weights = weights if mask is None else weights * tf.cast(mask, inputs.dtype)[..., None]

        def total(values: Any) -> Any:
            own = tf.reduce_sum(values, norm._reduction_axes, keepdims=True)
            return tf.distribute.get_replica_context().all_reduce("SUM", own)

        count = tf.maximum(total(weights), 1)
        mean = total(weights * inputs) / count
        variance = total(weights * tf.square(inputs - mean)) / count
        return tf.reshape(mean, [-1]), tf.reshape(variance, [-1])

    @contextmanager
    def _synchronised(self) -> Iterator[None]:
        """Change the layers while a step is traced.

        Batch norms use the whole batch. Penalties on activity are kept apart for each device, where
        Keras would have one list for all.
        """
        import keras

        layers = list(self._task.model._flatten_layers())
        for layer in layers:
            vars(layer)["add_loss"] = lambda loss: self._own.penalties.extend(tf.nest.flatten(loss))
            is_shared = self._strategy.num_replicas_in_sync > 1
            if is_shared and isinstance(layer, keras.layers.BatchNormalization):
                assert hasattr(layer, "_moments"), "this Keras computes a batch norm in another way"
                vars(layer)["_moments"] = partial(self._moments, layer)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["add_loss"]
                vars(layer).pop("_moments", None)
