"""The ONNX Runtime. Its maps have a height of 1, and their channels first."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from gpushard.base import parallel
from gpushard.models.runtimes import NoGpuError, has_gpu
from gpushard.models.runtimes.operations import (
    POOL_WIDTH,
    Compiled,
    Conv,
    Floats,
    Lstm,
    Network,
    padding,
)

_CUDA = "CUDAExecutionProvider"
_OPERATOR_SET, _FILE_VERSION = 17, 8


def start(precision: str) -> None:
    if not has_gpu():
        return
    if _CUDA not in onnxruntime.get_available_providers():
        raise NoGpuError(
            "ONNX Runtime sees no GPU. This build has no GPU support, so uninstall onnxruntime "
            "and install gpushard's `onnx-cuda` extra"
        )
    onnxruntime.preload_dlls()  # it does not look for pip's CUDA libraries by itself


def session(model: str | bytes, precision: str | None, threads: int | None = None) -> Any:
    """Load a model onto the worker's device. Left to itself, ONNX Runtime falls back to the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or parallel.worker_cores()
    # Between batches, the threads that read and write need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if has_gpu():  # the CPU still does the arithmetic on shapes
        providers.insert(0, (_CUDA, {"use_tf32": int(precision == "tf32")}))
    loaded = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    if has_gpu() and _CUDA not in loaded.get_providers():
        raise NoGpuError(
            "ONNX Runtime sees no GPU. It may lack the CUDA libraries of gpushard's `onnx-cuda` "
            "extra, or a recent driver"
        )
    return loaded


def compile(network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
    graph = OnnxOperations(np.dtype("float32" if precision == "tf32" else precision))
    output = network(graph, graph.cast(_Output("input", shape[0]), graph.dtype))
    loaded = session(graph.serialised(shape, output), precision, threads=1)

    def run(batch: Floats) -> Floats:
        result: Floats = loaded.run(None, {"input": batch})[0]
        return result

    def launch(batch: Floats) -> Callable[[], Floats]:
        if not has_gpu():  # a batch to each core is faster than each batch across them all
            return _cores().submit(run, batch).result
        result = run(batch)  # here, so that running out of memory is this batch's error
        return lambda: result

    return launch


@cache
def _cores() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(parallel.worker_cores())


@dataclass(frozen=True)
class _Output:
    """The output of a node in the graph."""

    name: str
    positions: int


class OnnxOperations:
    """Each operation adds nodes to a graph."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def serialised(self, shape: tuple[int, ...], output: _Output) -> bytes:
        graph = helper.make_graph(
            self._nodes,
            "network",
            [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["rows", *shape])],
            [helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None)],
            self._constants,
        )
        operators = [helper.make_opsetid("", _OPERATOR_SET)]
        model = helper.make_model(graph, opset_imports=operators, ir_version=_FILE_VERSION)
        return bytes(model.SerializeToString())

    def cast(self, x: _Output, dtype: Any) -> _Output:
        return self._node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def as_map(self, signals: _Output) -> _Output:
        return self._node("Unsqueeze", signals, np.array([1, 2]))

    def convolve(self, x: _Output, conv: Conv, stride: int) -> _Output:
        kernel = conv.kernel.transpose(2, 1, 0)[:, :, None]
        weights = (array.astype(self.dtype) for array in (kernel, conv.bias))
        return self._sliding("Conv", x, len(conv.kernel), stride, *weights)

    def branch(self, x: _Output, convs: Sequence[Conv]) -> Sequence[_Output]:
        """They are kept apart, which is faster here."""
        return [self.relu(self.convolve(x, conv, 1)) for conv in convs]

    def relu(self, x: _Output) -> _Output:
        return self._node("Relu", x)

    def add(self, x: _Output, y: _Output) -> _Output:
        return self._node("Add", x, y)

    def pool(self, x: _Output, stride: int) -> _Output:
        return self._sliding("MaxPool", x, POOL_WIDTH, stride)

    def join(self, tensors: Sequence[_Output]) -> _Output:
        return self._node("Concat", *tensors, axis=1)

    def flatten(self, x: _Output) -> _Output:
        return self._node("Flatten", self._node("Transpose", x, perm=[0, 2, 3, 1]))

    def project(self, x: _Output, name: str, matrix: Floats) -> _Output:
        return self._node("MatMul", self.cast(x, np.float32), matrix)

    def lstm(self, steps: _Output, layers: Sequence[Lstm], *, reverse: bool) -> _Output:
        x = self._node("Transpose", steps, perm=[1, 0, 2])
        for layer in layers:
            kernel, recurrent, bias = layer.reordered("iofc")
            arrays = kernel.T, recurrent.T, np.concatenate([bias, np.zeros_like(bias)])
            x = self._node(
                "LSTM",
                x,
                *(array[None].astype(self.dtype) for array in arrays),
                hidden_size=layer.units,
                direction="reverse" if reverse else "forward",
            )
            x = self._node("Squeeze", x, np.array([1]))
        return self._node("Gather", x, np.array(0 if reverse else steps.positions - 1))

    def _sliding(
        self, operator: str, x: _Output, width: int, stride: int, *weights: Any
    ) -> _Output:
        before, after = padding(x.positions, width, stride)
        window = {"kernel_shape": [1, width], "strides": [1, stride], "pads": [0, before, 0, after]}
        result = self._node(operator, x, *weights, **window)
        return replace(result, positions=-(-x.positions // stride))

    def _node(self, operator: str, x: _Output, *more: Any, **attributes: Any) -> _Output:
        """Each of the further inputs is another node's output, or an array."""
        name = f"{operator}{len(self._nodes)}"
        inputs = [x.name]
        for number, value in enumerate(more):
            if isinstance(value, _Output):
                inputs.append(value.name)
            else:
                inputs.append(f"{name}.{number}")
                self._constants.append(numpy_helper.from_array(value, inputs[-1]))
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return _Output(name, x.positions)
