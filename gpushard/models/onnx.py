"""Load an ONNX model. Such a file holds only operators and weights, so it can run no code."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from gpushard.base import UsageError
from gpushard.interfaces.engine import Loaded
from gpushard.job import WorkerSpec
from gpushard.models.files import Model
from gpushard.models.options import ModelOptions
from gpushard.models.ports import Graph, Port, in_training
from gpushard.models.rows import engines
from gpushard.models.runtimes import faults, onnx as runtime

_UNLOADABLE = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.InvalidProtobuf,
    errors.NotImplemented,
    errors.RuntimeException,
)


def load(found: Model, worker: WorkerSpec) -> Loaded:
    _refuse_training(found.path)
    try:
        session = runtime.session(str(found.path), worker.options(ModelOptions).precision)
    except _UNLOADABLE as error:
        if "CUDA" in str(error) or faults.is_out_of_memory(str(error)):
            raise  # the device's fault, so another may do better
        raise UsageError(f"--model {found.path} cannot be loaded: {str(error)[:400]}") from error
    ports = [_port(found.path, given) for given in session.get_inputs()]
    names = [output.name for output in session.get_outputs()]
    if not names:
        raise UsageError(f"--model {found.path} has no output. It may be cut off or damaged.")

    def call(arrays: list[Any]) -> dict[str, Any]:
        fed = {port.name: _fed(array) for port, array in zip(ports, arrays, strict=True)}
        outputs = zip(names, session.run(names, fed), strict=True)
        return dict(column for name, value in outputs for column in _columns(name, value))

    return engines(Graph(ports, call, channels_first=True, may_be_time_first=True), worker)


def _port(path: Path, given: Any) -> Port:
    element = given.type.removeprefix("tensor(").removesuffix(")").upper()
    if element not in onnx.TensorProto.DataType.keys():  # noqa: SIM118
        raise UsageError(f"--model {path} takes {given.name} as a {given.type}. Use --python.")
    dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element))
    shape = tuple(n if isinstance(n, int) and n > 0 else None for n in given.shape)
    return Port(given.name, shape or None, dtype)


def _fed(array: Any) -> Any:
    """ONNX Runtime would take bytes by their printed form, with the b and the quotes."""
    if array.dtype.kind != "O":
        return array
    words = [word.decode() if isinstance(word, bytes) else word for word in array.flat]
    return np.array(words, object).reshape(array.shape)


def _columns(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A classifier from scikit-learn gives a map from class to probability for each row."""
    if isinstance(value, np.ndarray):
        yield name, value
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from ((f"{name}_{k}", np.array([row[k] for row in value], "f4")) for k in value[0])
    else:
        raise UsageError(f"The model's output {name} is not an array. Use --python.")


def _refuse_training(path: Path) -> None:
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}

    def is_on(name: str) -> bool:
        tensor = constants.get(name)
        return bool(tensor and numpy_helper.to_array(tensor, str(path.parent)).all())

    for node in graph.node:
        drops = (
            node.op_type == "Dropout" and len(node.input) == 3 and all(map(is_on, node.input[1:]))
        )
        if drops or any(one.name == "training_mode" and one.i for one in node.attribute):
            raise in_training(path, node.op_type)
