"""The signal branch of deepsignal's network, in the form in which it is trained.

A map has the axes (rows, 1, positions, channels). Convolutions that read the same map share one
kernel, and the batch norms at the same depth of a block share one all-reduce.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from gpushard.models.deepsignal.weights import (
    AVERAGE_POOL_WIDTH,
    BATCH_NORM_EPSILON,
    BLOCKS,
    CONVS,
    POOLED_AFTER,
)
from gpushard.models.runtimes.operations import POOL_WIDTH
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training import moments
from gpushard.training.deepsignal.checkpoint import BATCH_NORM_DECAY, BATCH_NORM_PARTS, Values
from gpushard.training.moments import Moments

#: The convolutions that read a block's input directly.
_FIRST_CONVS = ("plain", "narrow1", "wide1", "chain1", "stem")
#: All axes of a map but the channels.
_MAP_AXES = (0, 1, 2)


@dataclass(frozen=True)
class BatchUpdate:
    """What the batch norms need to know in a training step."""

    #: 0 if this device's rows are not part of the batch, and otherwise 1.
    weight: tf.Tensor
    #: The number of steps so far, including this one.
    step: tf.Tensor


class _Conv(keras.layers.Layer):
    """One or more convolutions of the same map, each with its batch norm."""

    def __init__(self, values: Values, names: Sequence[str], policy: str, stride: int = 1) -> None:
        super().__init__(dtype=policy)
        self._stride = stride
        #: For each of this layer's variables, the checkpoint's variables that it joins.
        self._sources = [tuple(CONVS[name].kernel for name in names)]
        for part in BATCH_NORM_PARTS:
            self._sources.append(tuple(f"{CONVS[name].batch_norm}/{part}" for name in names))
        self.channels = [values[CONVS[name].kernel].shape[-1] for name in names]
        self.parts = []
        for sources in self._sources:
            joined = np.concatenate([values[source] for source in sources], axis=-1)
            variable = self.add_weight(
                joined.shape, "zeros", trainable="moving_" not in sources[0], autocast=False
            )
            variable.assign(joined)
            self.parts.append(variable)
        self.built = True

    def convolve(self, x: tf.Tensor) -> tf.Tensor:
        """Apply the kernel, and return the result in the precision of the variables."""
        kernel = tf.cast(self.parts[0], x.dtype)
        return tf.cast(tf.nn.conv2d(x, kernel, [1, self._stride], "SAME"), self.variable_dtype)

    def normalise(self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """Apply the batch norm with the given statistics."""
        _, gamma, beta, _, _ = self.parts
        scale = gamma * tf.math.rsqrt(variance + BATCH_NORM_EPSILON)
        return tf.cast(x * scale + (beta - mean * scale), self.compute_dtype)

    def update_averages(self, batch: Moments, step: tf.Tensor) -> None:
        """Add a batch's statistics to the moving averages, as TensorFlow 1 did."""
        *_, moving_mean, moving_variance = self.parts
        rate = 1 - BATCH_NORM_DECAY
        # The mean is debiased: it is an average of the batches alone, without its initial value.
        debiased_rate = rate / (1 - BATCH_NORM_DECAY ** tf.cast(step, self.variable_dtype))
        moving_mean.assign(moving_mean + debiased_rate * (batch.mean - moving_mean))
        unbiased = batch.variance * batch.count / tf.maximum(batch.count - 1, 1)
        moving_variance.assign(moving_variance + rate * (unbiased - moving_variance))

    def by_name(self, arrays: dict[int, np.ndarray]) -> Values:
        """See `Network.by_name`."""
        values: Values = {}
        for variable, sources in zip(self.parts, self._sources, strict=True):
            if id(variable) in arrays:
                pieces = np.split(arrays[id(variable)], np.cumsum(self.channels)[:-1], axis=-1)
                values.update(zip(sources, pieces, strict=True))
        return values


def _apply(
    convs: Sequence[_Conv], inputs: Sequence[tf.Tensor], update: BatchUpdate | None
) -> list[tf.Tensor]:
    """Apply each layer to its own input. Without an `update`, use the moving averages."""
    maps = [conv.convolve(x) for conv, x in zip(convs, inputs, strict=True)]
    if update is None:
        return [conv.normalise(x, *conv.parts[-2:]) for conv, x in zip(convs, maps, strict=True)]
    local = []
    for x in maps:
        mean, variance = _mean_and_variance(x)
        count = tf.cast(tf.shape(x)[0] * x.shape[2], x.dtype) * tf.cast(update.weight, x.dtype)
        local.append(Moments(tf.fill(mean.shape, count), mean, variance))
    results = []
    for conv, x, batch in zip(convs, maps, moments.over_all_devices(local), strict=True):
        conv.update_averages(batch, update.step)
        results.append(conv.normalise(x, batch.mean, batch.variance))
    return results


@tf.custom_gradient  # type: ignore[untyped-decorator]
def _mean_and_variance(
    x: tf.Tensor,
) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., tf.Tensor]]:
    """Return each channel's statistics, with a gradient that takes two passes over the map.

    The gradient that TensorFlow derives by itself takes eight.
    """
    mean, variance = tf.nn.moments(x, _MAP_AXES)

    def gradient(by_mean: tf.Tensor, by_variance: tf.Tensor) -> tf.Tensor:
        count = tf.cast(tf.shape(x)[0] * x.shape[2], x.dtype)
        slope = 2 * by_variance / count
        return x * slope + (by_mean / count - mean * slope)

    return (mean, variance), gradient


def _max_pool(x: tf.Tensor, stride: int) -> tf.Tensor:
    return tf.nn.max_pool2d(x, [1, POOL_WIDTH], [1, stride], "SAME")


class _InceptionBlock(keras.layers.Layer):
    """One inception block."""

    def __init__(self, values: Values, number: int, policy: str) -> None:
        super().__init__(dtype=policy)

        def conv(*names: str) -> _Conv:
            return _Conv(values, [f"block{number}.{name}" for name in names], policy)

        self._first = [conv(*_FIRST_CONVS), conv("pooled")]
        self._second = [conv("narrow2"), conv("wide2"), conv("chain2")]
        self._third = [conv("chain3")]
        self.built = True

    def apply(self, x: tf.Tensor, update: BatchUpdate | None) -> tf.Tensor:
        """Apply the five parallel paths, and concatenate their channels."""
        first, pooled = _apply(self._first, [x, _max_pool(x, 1)], update)
        plain, *inner, stem = tf.split(first, self._first[0].channels, axis=-1)
        narrow, wide, chain = _apply(self._second, list(map(tf.nn.relu, inner)), update)
        (chain,) = _apply(self._third, [tf.nn.relu(chain)], update)
        return tf.nn.relu(tf.concat([pooled, plain, narrow, wide, stem + chain], axis=-1))


class TrainableSignalBranch(keras.layers.Layer):
    """The convolutions over the signal around each site."""

    def __init__(self, values: Values, policy: str) -> None:
        super().__init__(dtype=policy)
        self._entry = [
            _Conv(values, ["entry1"], policy, stride=2),
            _Conv(values, ["entry2"], policy),
            _Conv(values, ["entry3"], policy),
        ]
        self._blocks = [_InceptionBlock(values, number, policy) for number in range(1, BLOCKS + 1)]
        self.built = True

    def apply(self, signals: tf.Tensor, update: BatchUpdate | None) -> tf.Tensor:
        """Return a row of features for each row of signals."""
        x = tf.cast(signals, self.compute_dtype)[:, None, :, None]
        for conv in self._entry:
            (x,) = _apply([conv], [x], update)
            x = tf.nn.relu(x)
            if conv is self._entry[0]:
                x = _max_pool(x, 2)
        for number, block in enumerate(self._blocks, 1):
            x = block.apply(x, update)
            if number in POOLED_AFTER:
                x = _max_pool(x, 2)
        x = tf.nn.avg_pool2d(x, [1, AVERAGE_POOL_WIDTH], 1, "SAME")
        return tf.reshape(x, [-1, x.shape[2] * x.shape[3]])

    def by_name(self, arrays: dict[int, np.ndarray]) -> Values:
        """See `Network.by_name`."""
        values = {}
        for layer in self._flatten_layers():
            if isinstance(layer, _Conv):
                values.update(layer.by_name(arrays))
        return values
