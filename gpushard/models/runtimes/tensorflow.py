"""Run networks on TensorFlow. A map has the axes (rows, 1, positions, channels)."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpushard.models.runtimes import NoGpuError, has_gpu
from gpushard.models.runtimes.operations import (
    POOL_WIDTH,
    Compiled,
    Conv,
    Floats,
    Lstm,
    Network,
    fuse,
)
from gpushard.models.runtimes.shortcuts import Shortcut

if TYPE_CHECKING:
    import keras
    from tensorflow import DType, Tensor

os.environ["KERAS_BACKEND"] = "tensorflow"
if platform.machine() == "x86_64":
    # oneDNN is off by default on CPUs without AVX-512, but its matrix product is faster there too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import tensorflow

#: Other modules import `tf` from here, so that the variables above are set before it is loaded.
tf = tensorflow


def start(precision: str) -> None:
    """Set the precision, and check that TensorFlow can see the worker's GPU."""
    # The run has already enabled memory growth, through TF_FORCE_GPU_ALLOW_GROWTH.
    tf.config.experimental.enable_tensor_float_32_execution(precision == "tf32")
    if has_gpu() and not tf.config.list_physical_devices("GPU"):
        if tf.test.is_built_with_cuda():
            cause = "It may lack the CUDA libraries of gpushard's `cuda` extra, or a recent driver"
        else:
            cause = "This build has no GPU support, so install gpushard's `cuda` extra"
        raise NoGpuError(f"TensorFlow sees no GPU. {cause}")


def compile(network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
    """Wrap the network in a tf.function, which is traced once for each shape of batch."""
    dtype = tf.as_dtype("float32" if precision == "tf32" else precision)
    # TensorFlow supports cuDNN's LSTM only for float32 and float16.
    operations = TensorFlowOperations(dtype, fused=has_gpu() and precision != "bfloat16")
    plain = _compile_with(operations, network, dtype)
    if not operations.fused or len(shape) == 1:  # Only an input with time steps needs an LSTM.
        return plain
    compile_shortcut = partial(_compile_with, CudnnOperations(dtype, fused=True), network, dtype)
    return Shortcut("cuDNN's LSTM for inference", plain, compile_shortcut, precision)


def _compile_with(operations: TensorFlowOperations, network: Network, dtype: DType) -> Compiled:
    function = tf.function(lambda x: network(operations, tf.cast(x, dtype)), autograph=False)

    def launch(batch: Floats) -> Callable[[], Floats]:
        # On a GPU the call returns at once, and converting the result to NumPy waits for it.
        wait: Callable[[], Floats] = function(batch).numpy
        return wait

    return launch


class TensorFlowOperations:
    """An implementation of `Operations` for use inside a tf.function."""

    def __init__(self, dtype: DType, *, fused: bool) -> None:
        """With `fused`, an LSTM is a Keras layer that can use cuDNN. Otherwise it is unrolled."""
        self._dtype = dtype
        self.fused = fused
        # The layers are kept here because they must outlive the graph that uses them.
        self._keras_layers: dict[str, keras.layers.LSTM] = {}

    def as_map(self, signals: Tensor) -> Tensor:
        return signals[:, None, :, None]

    def convolve(self, x: Tensor, conv: Conv, stride: int) -> Tensor:
        product = tf.nn.conv2d(x, self._constant(conv.kernel[None]), [1, stride], "SAME")
        return tf.nn.bias_add(product, self._constant(conv.bias))

    def branch(self, x: Tensor, convs: Sequence[Conv]) -> Sequence[Tensor]:
        all_channels = self.relu(self.convolve(x, fuse(convs), 1))
        return list(tf.split(all_channels, [len(conv.bias) for conv in convs], axis=3))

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
        if reverse:
            steps = steps[:, ::-1]
        if self.fused:
            for layer in layers:
                steps = self._keras_layer(layer)(steps)
            return steps[:, -1]
        step_list = tf.unstack(steps, axis=1)
        for layer in layers:
            step_list = self._run_unrolled(layer, step_list)
        return step_list[-1]

    def _keras_layer(self, layer: Lstm) -> keras.layers.LSTM:
        """Return a cached Keras layer with these weights. On a GPU, Keras runs it with cuDNN."""
        import keras

        if layer.name not in self._keras_layers:
            with tf.init_scope():
                lstm = keras.layers.LSTM(layer.units, return_sequences=True, dtype=self._dtype.name)
                lstm.build((None, None, len(layer.input)))
                lstm.set_weights(layer.with_gate_order("ifco"))
            self._keras_layers[layer.name] = lstm
        return self._keras_layers[layer.name]

    def _run_unrolled(self, layer: Lstm, steps: list[Tensor]) -> list[Tensor]:
        """Run one LSTM layer, and return its output at each step.

        Each step is a single matrix product. On a CPU that is faster than multiplying the inputs of
        all steps at once.
        """
        # Create the weights outside the graph. As graph constants they would be copied per step.
        with tf.init_scope():
            input_kernel = self._constant(layer.input)
            full_kernel = self._constant(np.concatenate([layer.input, layer.recurrent]))
            bias = self._constant(layer.bias)
        outputs: list[Tensor] = []
        cell = None
        for step in steps:
            if outputs:
                gates = tf.matmul(tf.concat([step, outputs[-1]], axis=1), full_kernel)
            else:
                gates = tf.matmul(step, input_kernel)  # The initial state is zero.
            gates = tf.nn.bias_add(gates, bias)
            input_gate, candidate, forget_gate, output_gate = tf.split(gates, 4, axis=1)
            update = tf.sigmoid(input_gate) * tf.tanh(candidate)
            cell = update if cell is None else tf.sigmoid(forget_gate) * cell + update
            outputs.append(tf.sigmoid(output_gate) * tf.tanh(cell))
        return outputs

    def _constant(self, array: Floats) -> Tensor:
        return tf.constant(array.astype(self._dtype.as_numpy_dtype))


class CudnnOperations(TensorFlowOperations):
    """Operations that call cuDNN's LSTM in its mode for inference.

    Keras always uses the mode for training, which keeps every step's gates for a backward pass.
    """

    def lstm(self, steps: Tensor, layers: Sequence[Lstm], *, reverse: bool) -> Tensor:
        if reverse:
            steps = steps[:, ::-1]
        steps = tf.transpose(steps, [1, 0, 2])  # cuDNN expects time first.
        for layer in layers:
            state = tf.zeros([1, steps.shape[1], layer.units], self._dtype)
            with tf.init_scope():
                parameters = self._constant(_cudnn_parameters(layer))
            steps = tf.raw_ops.CudnnRNN(
                input=steps, input_h=state, input_c=state, params=parameters, is_training=False
            ).output
        return steps[-1]


def _cudnn_parameters(layer: Lstm) -> Floats:
    """Return a layer's weights in cuDNN's layout: two kernels, a zero bias, and the bias."""
    kernel, recurrent, bias = layer.with_gate_order("ifco")
    return np.concatenate([kernel.T.ravel(), recurrent.T.ravel(), np.zeros_like(bias), bias])
