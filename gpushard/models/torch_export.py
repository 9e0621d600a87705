"""Load a program that torch.export saved."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

# This private module is the only way to build the arguments of an exported program.
from torch.utils import _pytree as pytree

from gpushard.base import UsageError
from gpushard.interfaces.engine import EngineFactory
from gpushard.job import WorkerSpec
from gpushard.models.files import ModelFiles
from gpushard.models.ports import Graph, Port, training_mode_error
from gpushard.models.rows import engine_factory
from gpushard.models.runtimes import faults, torch as runtime


def load(model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
    """Load an exported program onto the worker's device."""
    program = _read(model.path, worker)
    _reject_training_mode(model.path, program)
    examples = _example_arguments(program)
    tensors = {name: value for name, value in examples.items() if isinstance(value, torch.Tensor)}
    ports = [_make_port(name, tensor) for name, tensor in tensors.items()]
    device = runtime.device()
    transfers = runtime.Transfers()
    # These two describe how the program's flat inputs and outputs are nested in tuples and dicts.
    input_structure = program.call_spec.in_spec
    output_structure = program.call_spec.out_spec
    module = move_to_device_pass(program, device).module()
    nested_outputs = pytree.tree_unflatten(range(output_structure.num_leaves), output_structure)
    output_names = [_output_name(keys) for keys, _ in pytree.tree_leaves_with_path(nested_outputs)]

    def call(arrays: list[np.ndarray]) -> dict[str, ArrayLike]:
        inputs = dict(examples)
        for (name, example), array in zip(tensors.items(), arrays, strict=True):
            inputs[name] = transfers.upload(array).to(example.dtype)
        arguments, keywords = input_structure.unflatten(list(inputs.values()))
        with torch.inference_mode():
            outputs = output_structure.flatten_up_to(module(*arguments, **keywords))
        return {
            name: transfers.download(torch.as_tensor(output))
            for name, output in zip(output_names, outputs, strict=True)
            if output is not None
        }

    first_tensor = next(iter(tensors.values()))
    min_rows, max_rows = _batch_size_bounds(program, first_tensor)
    graph = Graph(
        ports,
        call,
        channels_first=True,
        may_be_time_first=True,
        min_rows=min_rows,
        max_rows=max_rows,
    )
    return engine_factory(graph, worker)


def _read(path: Path, worker: WorkerSpec) -> ExportedProgram:
    """Read the program from its file, which the user must have declared to be trusted."""
    if not worker.common.unsafe_model:
        raise UsageError(
            f"--model {path} is from torch.export, whose files can run code as they are loaded. "
            "If you trust where it came from, add --unsafe-model. An ONNX file does not need "
            "this flag."
        )
    logged_errors: list[BaseException] = []
    try:
        # Pass an open file. Given a path, PyTorch would judge the file by its extension.
        with open(path, "rb") as file, _collecting_logged_errors(logged_errors):
            return torch.export.load(file)
    except Exception as error:
        if getattr(error, "errno", None) or faults.is_out_of_memory(str(error)):
            raise
        cause = str(logged_errors[0] if logged_errors else error)[:400]
        raise UsageError(
            f"--model {path} cannot be loaded by PyTorch {torch.__version__}: {cause}\n"
            "It may be damaged, from a newer PyTorch, or made of classes that only a --python "
            "worker could import."
        ) from error


@contextmanager
def _collecting_logged_errors(errors: list[BaseException]) -> Iterator[None]:
    """Append to `errors` each exception that torch.export logs, and keep it out of the log.

    PyTorch logs the reason why a file cannot be loaded, and then raises an error without a reason.
    """

    def collect(record: logging.LogRecord) -> bool:
        if not record.exc_info:
            return True
        _, error, _ = record.exc_info
        if error:
            errors.append(error)
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)


def _example_arguments(program: ExportedProgram) -> dict[str, object]:
    """Return an example of each of the program's arguments, by name.

    A tensor's example is a fake tensor with the right shape and dtype. Any other argument has the
    value that was fixed at export.
    """
    placeholders = program.graph.find_nodes(op="placeholder")
    fake_tensors = {node.name: node.meta.get("val") for node in placeholders}
    examples = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind.name == "USER_INPUT":
            name = spec.arg.name
            examples[name] = getattr(spec.arg, "value", fake_tensors.get(name))
    return examples


def _make_port(name: str, tensor: torch.Tensor) -> Port:
    shape = tuple(length if isinstance(length, int) else None for length in tensor.shape)
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy lacks it.
    numpy_dtype = torch.zeros(0, dtype=dtype).numpy().dtype
    return Port(name, shape or None, numpy_dtype)


def _batch_size_bounds(program: ExportedProgram, tensor: torch.Tensor) -> tuple[int, int | None]:
    """Return the minimum and maximum batch size of an input whose first axis is dynamic.

    Return (1, None) if there are no bounds, or if the first axis is fixed.
    """
    if tensor.ndim == 0 or isinstance(tensor.shape[0], int):
        return 1, None
    bounds = program.range_constraints.get(tensor.shape[0].node.expr)
    if bounds is None:
        return 1, None
    # A lower bound of 2 means only that the export did not try a single row.
    min_rows = int(bounds.lower) if bounds.lower > 2 else 1
    max_rows = int(bounds.upper) if bounds.upper.is_Integer else None
    return min_rows, max_rows


def _output_name(keys: tuple[pytree.KeyEntry, ...]) -> str:
    """Name an output after its keys or fields, as in "logits", or its index, as in "output_0"."""
    parts = [astuple(key)[0] for key in keys]
    if not parts or not isinstance(parts[0], str):
        parts.insert(0, "output")
    return "_".join(map(str, parts))


def _reject_training_mode(path: Path, program: ExportedProgram) -> None:
    """Raise UsageError if the program has an active dropout, or a batch norm in training mode."""
    for module in program.graph_module.modules():
        if not hasattr(module, "graph"):
            continue
        for node in module.graph.nodes:
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
                if _is_in_training_mode(arguments):
                    raise training_mode_error(path, schema.name.rpartition(":")[2])


def _is_in_training_mode(arguments: Mapping[str, object]) -> bool:
    """Return whether an operator's arguments make it random, or dependent on the whole batch."""
    if arguments.get("dropout_p"):  # Attention has no separate argument for training mode.
        return True
    has_dropout = bool(arguments.get("p") or arguments.get("dropout"))
    is_batch_norm = arguments.get("running_mean") is not None
    if not has_dropout and not is_batch_norm:
        return False
    return bool(arguments.get("train") or arguments.get("training"))
