"""The TensorFlow runtime. Its maps have a height of 1, and their channels last."""

import os
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpushard.models.runtimes import NoGpuError, has_gpu
from gpushard.models.runtimes.operations import (
    POOL_WIDTH,
    Compiled,
    Conv,
    Floats,
    Lstm,
    Network,
    Tensor,
    side_by_side,
)

os.environ["KERAS_BACKEND"] = "tensorflow"
if platform.machine() == "x86_64":
    # Off by default on CPUs without AVX-512, where it is still the faster matrix product.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import tensorflow

#: For the other modules, as TensorFlow must be imported after those variables are set.
tf = tensorflow


def start(precision: str) -> None:
    # Memory growth is set by the run, through TF_FORCE_GPU_ALLOW_GROWTH.
    tf.config.experimental.enable_tensor_float_32_execution(precision == "tf32")
    if has_gpu() and not tf.config.list_physical_devices("GPU"):
        if tf.test.is_built_with_cuda():
            cause = "It may lack the CUDA libraries of gpushard's `cuda` extra, or a recent driver"
        else:
            cause = "This build has no GPU support, so install gpushard's `cuda` extra"
        raise NoGpuError(f"TensorFlow sees no GPU. {cause}")


def compile(network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
    dtype = tf.as_dtype("float32" if precision == "tf32" else precision)
    # TensorFlow has cuDNN's LSTM for float32 and float16 only.
    operations = TensorFlowOperations(dtype, fused=has_gpu() and precision != "bfloat16")
    function = tf.function(lambda x: network(operations, tf.cast(x, dtype)), autograph=False)

    def launch(batch: Floats) -> Callable[[], Floats]:
        wait: Callable[[], Floats] = function(batch).numpy
        return wait

    return launch


class TensorFlowOperations:
    def __init__(self, dtype: Any, *, fused: bool) -> None:
        self._dtype = dtype
        self._fused = fused
        self._layers: dict[str, Any] = {}  # which must outlive the graph that uses them

    def as_map(self, signals: Tensor) -> Tensor:
        return signals[:, None, :, None]

    def convolve(self, x: Tensor, conv: Conv, stride: int) -> Tensor:
        product = tf.nn.conv2d(x, self._constant(conv.kernel[None]), [1, stride], "SAME")
        return tf.nn.bias_add(product, self._constant(conv.bias))

    def branch(self, x: Tensor, convs: Sequence[Conv]) -> Sequence[Tensor]:
        joined = self.relu(self.convolve(x, side_by_side(convs), 1))
        return list(tf.split(joined, [len(conv.bias) for conv in convs], axis=3))

    def relu(self, x: Tensor) -> Tensor:
        return tf.nn.relu(x)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def pool(self, x: Tensor, stride: int) -> Tensor:
        return tf.nn.max_pool2d(x, [1, POOL_WIDTH], [1, stride], "SAME")

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.concat(tensors, axis=-1)

    def flatten(self, x: Tensor) -> Tensor:
        return tf.reshape(x, [x.shape[0], -1])

    def project(self, x: Tensor, name: str, matrix: Floats) -> Tensor:
        return tf.matmul(tf.cast(x, tf.float32), matrix)

    def lstm(self, steps: Tensor, layers: Sequence[Lstm], *, reverse: bool) -> Tensor:
        steps = steps[:, ::-1] if reverse else steps
        if self._fused:
            for layer in layers:
                steps = self._keras_layer(layer)(steps)
            return steps[:, -1]
        listed = tf.unstack(steps, axis=1)
        for layer in layers:
            listed = self._unrolled(layer, listed)
        return listed[-1]

    def _keras_layer(self, layer: Lstm) -> Any:
        """On a GPU, Keras hands this layer to cuDNN."""
        import keras

        if layer.name not in self._layers:
            with tf.init_scope():
                made = keras.layers.LSTM(layer.units, return_sequences=True, dtype=self._dtype.name)
                made.build((None, None, len(layer.input)))
                made.set_weights(layer.reordered("ifco"))
            self._layers[layer.name] = made
        return self._layers[layer.name]

    def _unrolled(self, layer: Lstm, steps: list[Tensor]) -> list[Tensor]:
        """One product a step. On a CPU that beats batching the input's products over time."""
        with tf.init_scope():  # as constants of the graph, they would be copied for each step
            both = np.concatenate([layer.input, layer.recurrent])
            first, kernel, bias = map(self._constant, (layer.input, both, layer.bias))
        outputs: list[Tensor] = []
        cell = None
        for step in steps:
            if outputs:
                gates = tf.matmul(tf.concat([step, outputs[-1]], axis=1), kernel)
            else:  # the state starts at zero
                gates = tf.matmul(step, first)
            admit, candidate, keep, emit = tf.split(tf.nn.bias_add(gates, bias), 4, axis=1)
            new = tf.sigmoid(admit) * tf.tanh(candidate)
            cell = new if cell is None else tf.sigmoid(keep) * cell + new
            outputs.append(tf.sigmoid(emit) * tf.tanh(cell))
        return outputs

    def _constant(self, array: Floats) -> Tensor:
        return tf.constant(array.astype(self._dtype.as_numpy_dtype))
