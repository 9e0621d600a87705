"""Load an ONNX model. Such a file holds only operators and weights, so it cannot run code."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import NodeArg
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from gpushard.base import UsageError
from gpushard.interfaces.engine import EngineFactory
from gpushard.job import WorkerSpec
from gpushard.models.files import ModelFiles
from gpushard.models.options import ModelOptions
from gpushard.models.ports import Graph, Port, training_mode_error
from gpushard.models.rows import engine_factory
from gpushard.models.runtimes import faults, onnx as runtime

_LOAD_ERRORS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.InvalidProtobuf,
    errors.NotImplemented,
    errors.RuntimeException,
)


def load(model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
    """Load an ONNX model onto the worker's device."""
    precision = _examine(model.path, worker.options(ModelOptions).precision)
    try:
        session = runtime.open_session(str(model.path), precision)
    except _LOAD_ERRORS as error:
        if "CUDA" in str(error) or faults.is_out_of_memory(str(error)):
            raise  # The device is at fault, so another device may succeed.
        raise UsageError(f"--model {model.path} cannot be loaded: {str(error)[:400]}") from error
    ports = [_make_port(model.path, model_input) for model_input in session.get_inputs()]
    output_names = [output.name for output in session.get_outputs()]
    if not output_names:
        raise UsageError(f"--model {model.path} has no output. It may be cut off or damaged.")

    def call(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        inputs = {
            port.name: _decode_bytes(array) for port, array in zip(ports, arrays, strict=True)
        }
        columns: dict[str, np.ndarray] = {}
        for name, value in zip(output_names, session.run(output_names, inputs), strict=True):
            columns |= _output_columns(name, value)
        return columns

    note = runtime.check_placement(session)
    graph = Graph(ports, call, channels_first=True, may_be_time_first=True, note=note)
    return engine_factory(graph, worker)


def _examine(path: Path, precision: str | None) -> str | None:
    """Reject a model in training mode. Return the precision that the model will compute in."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    _reject_training_mode(path, graph)
    weight_types = {tensor.data_type for tensor in graph.initializer if len(tensor.dims) > 1}
    if onnx.TensorProto.FLOAT16 in weight_types and onnx.TensorProto.FLOAT not in weight_types:
        return "float16"
    return precision


def _make_port(path: Path, model_input: NodeArg) -> Port:
    # The type is a string such as "tensor(float)".
    element_type = model_input.type.removeprefix("tensor(").removesuffix(")").upper()
    if element_type not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
        raise UsageError(
            f"--model {path} takes {model_input.name} as a {model_input.type}. Use --python."
        )
    dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element_type))
    shape = tuple(
        length if isinstance(length, int) and length > 0 else None for length in model_input.shape
    )
    return Port(model_input.name, shape or None, dtype)


def _decode_bytes(array: np.ndarray) -> np.ndarray:
    """Convert any bytes objects to str. ONNX Runtime would use their repr, such as "b'abc'"."""
    if array.dtype.kind != "O":
        return array
    strings = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    return np.array(strings, object).reshape(array.shape)


def _output_columns(name: str, value: object) -> dict[str, np.ndarray]:
    """Convert one output of the model to named arrays."""
    if isinstance(value, np.ndarray):
        return {name: value}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        # A classifier from scikit-learn returns a dict of each class's probability for each row.
        return {
            f"{name}_{label}": np.array([row[label] for row in value], "f4") for label in value[0]
        }
    raise UsageError(f"The model's output {name} is not an array. Use --python.")


def _reject_training_mode(path: Path, graph: onnx.GraphProto) -> None:
    """Raise UsageError if the model has an active dropout, or a layer in training mode."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t

    def is_nonzero_constant(name: str) -> bool:
        tensor = constants.get(name)
        return tensor is not None and bool(numpy_helper.to_array(tensor, str(path.parent)).all())

    for node in graph.node:
        if node.op_type == "Dropout" and len(node.input) == 3:
            _, ratio, training_mode = node.input
            if is_nonzero_constant(ratio) and is_nonzero_constant(training_mode):
                raise training_mode_error(path, node.op_type)
        if any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute):
            raise training_mode_error(path, node.op_type)
