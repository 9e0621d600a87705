"""Run networks on ONNX Runtime. A map has the axes (rows, channels, 1, positions)."""

import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from gpushard.base import UsageError, parallel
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

_CUDA_PROVIDER = "CUDAExecutionProvider"
_OPSET_VERSION = 17
_IR_VERSION = 8
#: Matches the operators that do a model's real work. Arithmetic on shapes always runs on the CPU.
_COSTLY_OPERATOR = re.compile(
    r"Conv|MatMul|Gemm|Pool|Attention|Norm|LSTM|GRU|RNN|Resize|Softmax|Einsum|TreeEnsemble|SVM"
)


def start(precision: str) -> None:
    """Check that this build supports GPUs, if the worker has a GPU."""
    if not has_gpu():
        return
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise NoGpuError(
            "ONNX Runtime sees no GPU. This build has no GPU support, so uninstall onnxruntime "
            "and install gpushard's `onnx-cuda` extra"
        )
    onnxruntime.preload_dlls()  # Otherwise it would not find the CUDA libraries from pip.


def open_session(
    model: str | bytes, precision: str | None, threads: int | None = None
) -> onnxruntime.InferenceSession:
    """Load a model, given as a path or as bytes, onto the worker's device.

    Raise NoGpuError if the worker's GPU cannot be used. By default ONNX Runtime would silently fall
    back to the CPU.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or parallel.worker_cores()
    # Do not busy-wait between batches, when the reading and writing threads need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Even with a GPU, the CPU does the arithmetic on shapes.
    providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
    if has_gpu():
        # Turning TF32 off also turns off the tensor cores for convolutions in float16.
        use_tf32 = precision in ("tf32", "float16")
        providers.insert(0, (_CUDA_PROVIDER, {"use_tf32": int(use_tf32)}))
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    loaded = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    if has_gpu() and _CUDA_PROVIDER not in loaded.get_providers():
        raise NoGpuError(
            "ONNX Runtime sees no GPU. It may lack the CUDA libraries of gpushard's `onnx-cuda` "
            "extra, or a recent driver"
        )
    return loaded


def check_placement(session: onnxruntime.InferenceSession) -> str:
    """Return a warning if a session on a GPU runs costly operators on the CPU, or else "".

    ONNX Runtime places each node by itself, and silently uses the CPU for any node that has no CUDA
    kernel. Raise UsageError if no costly node is on the GPU.
    """
    if not has_gpu():
        return ""
    on_gpu: set[str] = set()
    on_cpu: set[str] = set()
    for subgraph in session.get_provider_graph_assignment_info():
        names = (node.op_type for node in subgraph.get_nodes())
        operators = on_gpu if subgraph.ep_name == _CUDA_PROVIDER else on_cpu
        operators.update(filter(_COSTLY_OPERATOR.search, names))
    if not on_cpu:
        return ""
    finding = (
        f"ONNX Runtime has no GPU kernel for the model's {', '.join(sorted(on_cpu))}, with its "
        "types and its operator set"
    )
    remedy = "Export the model without quantisation, or with an older operator set such as 17"
    if not on_gpu:
        raise UsageError(f"{finding}, so the GPU would be idle. {remedy}, or use --cpu N.")
    return f"warning: {finding}, so that part runs on the CPU. {remedy}."


def compile(network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
    """Build an ONNX graph of the network, and load the graph into a session."""
    graph = OnnxOperations(np.dtype("float32" if precision == "tf32" else precision))
    network_input = graph.cast(_Value("input", positions=shape[0]), graph.dtype)
    output = network(graph, network_input)
    loaded = open_session(graph.serialise(shape, output), precision, threads=1)

    def run(batch: Floats) -> Floats:
        result: Floats = loaded.run(None, {"input": batch})[0]
        return result

    def launch(batch: Floats) -> Callable[[], Floats]:
        if not has_gpu():
            # Giving each core its own batch is faster than spreading one batch over all cores.
            return _thread_pool().submit(run, batch).result
        # Compute now, so that an out-of-memory error is raised for the batch that caused it.
        result = run(batch)
        return lambda: result

    return launch


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(parallel.worker_cores())


@dataclass(frozen=True)
class _Value:
    """A tensor in the graph: the graph's input, or the output of a node."""

    name: str
    positions: int  # The length of a map, or the number of time steps.


class OnnxOperations:
    """An implementation of `Operations` in which each operation adds nodes to an ONNX graph."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def serialise(self, shape: tuple[int, ...], output: _Value) -> bytes:
        """Return the graph as an ONNX model, given the shape of one input row and the output."""
        graph = helper.make_graph(
            self._nodes,
            "network",
            [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["rows", *shape])],
            [helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None)],
            self._constants,
        )
        opsets = [helper.make_opsetid("", _OPSET_VERSION)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())

    def cast(self, x: _Value, dtype: DTypeLike) -> _Value:
        """Convert a tensor to another type."""
        return self._add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def as_map(self, signals: _Value) -> _Value:
        return self._add_node("Unsqueeze", signals, np.array([1, 2]))

    def convolve(self, x: _Value, conv: Conv, stride: int) -> _Value:
        # ONNX expects the axes (output channels, input channels, 1, width).
        kernel = conv.kernel.transpose(2, 1, 0)[:, :, None].astype(self.dtype)
        bias = conv.bias.astype(self.dtype)
        return self._add_window_node("Conv", x, len(conv.kernel), stride, kernel, bias)

    def branch(self, x: _Value, convs: Sequence[Conv]) -> Sequence[_Value]:
        # On this runtime, separate convolutions are faster than one fused convolution.
        return [self.relu(self.convolve(x, conv, 1)) for conv in convs]

    def relu(self, x: _Value) -> _Value:
        return self._add_node("Relu", x)

    def add(self, x: _Value, y: _Value) -> _Value:
        return self._add_node("Add", x, y)

    def pool(self, x: _Value, stride: int) -> _Value:
        return self._add_window_node("MaxPool", x, POOL_WIDTH, stride)

    def join(self, tensors: Sequence[_Value]) -> _Value:
        return self._add_node("Concat", *tensors, axis=1)

    def flatten(self, x: _Value) -> _Value:
        channels_last = self._add_node("Transpose", x, perm=[0, 2, 3, 1])
        return self._add_node("Flatten", channels_last)

    def project(self, x: _Value, name: str, matrix: Floats) -> _Value:
        return self._add_node("MatMul", self.cast(x, np.float32), matrix)

    def lstm(self, steps: _Value, layers: Sequence[Lstm], *, reverse: bool) -> _Value:
        x = self._add_node("Transpose", steps, perm=[1, 0, 2])  # ONNX expects time first.
        for layer in layers:
            kernel, recurrent, bias = layer.with_gate_order("iofc")
            # ONNX expects a second, recurrent bias, and a leading axis for the direction.
            weights = (kernel.T, recurrent.T, np.concatenate([bias, np.zeros_like(bias)]))
            x = self._add_node(
                "LSTM",
                x,
                *(array[np.newaxis].astype(self.dtype) for array in weights),
                hidden_size=layer.units,
                direction="reverse" if reverse else "forward",
            )
            x = self._add_node("Squeeze", x, np.array([1]))  # Drop the axis for the direction.
        last_step = 0 if reverse else steps.positions - 1
        return self._add_node("Gather", x, np.array(last_step))

    def _add_window_node(
        self, operator: str, x: _Value, width: int, stride: int, *weights: np.ndarray
    ) -> _Value:
        """Add a convolution or pool whose window slides along the positions of a map."""
        before, after = padding(x.positions, width, stride)
        window = {"kernel_shape": [1, width], "strides": [1, stride], "pads": [0, before, 0, after]}
        result = self._add_node(operator, x, *weights, **window)
        return replace(result, positions=math.ceil(x.positions / stride))

    def _add_node(
        self, operator: str, x: _Value, *other_inputs: _Value | np.ndarray, **attributes: object
    ) -> _Value:
        """Add a node, and return its output. An array among the inputs becomes a constant."""
        name = f"{operator}{len(self._nodes)}"
        input_names = [x.name]
        for number, value in enumerate(other_inputs):
            if isinstance(value, _Value):
                input_names.append(value.name)
            else:
                constant_name = f"{name}.{number}"
                self._constants.append(numpy_helper.from_array(value, constant_name))
                input_names.append(constant_name)
        self._nodes.append(helper.make_node(operator, input_names, [name], **attributes))
        return _Value(name, x.positions)
