"""Load a program that torch.export saved."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree  # the one way to an exported program's arguments

from gpushard.base import UsageError
from gpushard.interfaces.engine import Loaded
from gpushard.job import WorkerSpec
from gpushard.models.files import Model
from gpushard.models.ports import Graph, Port, in_training
from gpushard.models.rows import engines
from gpushard.models.runtimes import faults, torch as runtime


def load(found: Model, worker: WorkerSpec) -> Loaded:
    program = _read(found.path, worker)
    _refuse_training(found.path, program)
    examples = _examples(program)
    tensors = {name: one for name, one in examples.items() if isinstance(one, torch.Tensor)}
    ports = [_port(name, tensor) for name, tensor in tensors.items()]
    device, signature = runtime.device(), program.call_spec
    module = move_to_device_pass(program, device).module()
    places = pytree.tree_unflatten(range(signature.out_spec.num_leaves), signature.out_spec)
    names = [_name(keys) for keys, _ in pytree.tree_leaves_with_path(places)]

    def call(arrays: list[Any]) -> dict[str, Any]:
        given = dict(examples)
        for (name, example), array in zip(tensors.items(), arrays, strict=True):
            array = np.ascontiguousarray(array) if array.flags.writeable else array.copy()
            given[name] = torch.from_numpy(array).to(device, example.dtype)
        arguments, keywords = signature.in_spec.unflatten(list(given.values()))
        with torch.inference_mode():
            outputs = signature.out_spec.flatten_up_to(module(*arguments, **keywords))
        return {
            name: _array(one) for name, one in zip(names, outputs, strict=True) if one is not None
        }

    first = next(iter(tensors.values()))
    graph = Graph(
        ports, call, channels_first=True, may_be_time_first=True, rows=_rows(program, first)
    )
    return engines(graph, worker)


def _read(path: Path, worker: WorkerSpec) -> Any:
    if not worker.common.unsafe_model:
        raise UsageError(
            f"--model {path} is from torch.export, whose files can run code as they are loaded. "
            "If you trust where it came from, say --unsafe-model. An ONNX file needs no trust."
        )
    causes: list[BaseException] = []
    try:
        # Given a name, PyTorch would go by its extension.
        with open(path, "rb") as file, _collecting_logged_errors(causes):
            return torch.export.load(file)
    except Exception as error:
        if getattr(error, "errno", None) or faults.is_out_of_memory(str(error)):
            raise
        cause = str(causes[0] if causes else error)[:400]
        raise UsageError(
            f"--model {path} cannot be loaded by PyTorch {torch.__version__}: {cause}\n"
            "It may be damaged, from a newer PyTorch, or made of classes that only a --python "
            "worker could import."
        ) from error


@contextmanager
def _collecting_logged_errors(errors: list[BaseException]) -> Iterator[None]:
    """PyTorch logs why a file cannot be loaded, and then raises an error that does not say."""

    def collect(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)


def _examples(program: Any) -> dict[str, Any]:
    """Each argument: a stand-in with a tensor's shape and type, or a value that was fixed."""
    stand_ins = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    given = (s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT")
    return {one.name: getattr(one, "value", stand_ins.get(one.name)) for one in given}


def _port(name: str, tensor: Any) -> Port:
    shape = tuple(length if isinstance(length, int) else None for length in tensor.shape)
    return Port(name, shape or None, _array(torch.zeros(0, dtype=tensor.dtype)).dtype)


def _rows(program: Any, tensor: Any) -> tuple[int, int | None]:
    """The fewest and the most rows that the program was exported for."""
    length = tensor.shape[0] if tensor.ndim else 1
    bounds = None if isinstance(length, int) else program.range_constraints.get(length.node.expr)
    if bounds is None:
        return 1, None
    # A bound of 2 only says that the export did not try a single row.
    least = int(bounds.lower) if bounds.lower > 2 else 1
    return least, int(bounds.upper) if bounds.upper.is_Integer else None


def _name(keys: tuple[Any, ...]) -> str:
    """An output is named by its keys or fields, or else by its place."""
    words = [astuple(key)[0] for key in keys]
    return "_".join(map(str, words if words and isinstance(words[0], str) else ["output", *words]))


def _array(value: Any) -> Any:
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _refuse_training(path: Path, program: Any) -> None:
    graphs = (part.graph for part in program.graph_module.modules() if hasattr(part, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        if schema := getattr(node.target, "_schema", None):
            names = (argument.name for argument in schema.arguments)
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            varies = given.get("p") or given.get("dropout") or given.get("running_mean") is not None
            if given.get("dropout_p") or (varies and (given.get("train") or given.get("training"))):
                raise in_training(path, schema.name.rpartition(":")[2])
