"""Stack the arrays of single records into a model's inputs, padding them if --pad-value allows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpushard.base import InputError, UsageError
from gpushard.models.pad_values import ALL_INPUTS
from gpushard.models.ports import Graph, Port

#: One record's arrays, by their names or by their positions.
RecordArrays = Mapping[str | int, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Stacked:
    """A batch as the model takes it. Both fields have an item for each of the model's inputs."""

    inputs: list[np.ndarray]
    #: The shape of each record, before it was padded to the longest record of the batch.
    record_shapes: list[list[Shape]]


def pad_values_for(ports: Sequence[Port], numbers: Mapping[str, float]) -> list[np.ndarray | None]:
    """Return the value with which each input is padded, or None for an input that has none."""
    names = [port.name for port in ports]
    if unknown := sorted(numbers.keys() - {ALL_INPUTS, *names}):
        raise UsageError(f"--pad-value {unknown[0]}: the model's inputs are {', '.join(names)}.")
    values: list[np.ndarray | None] = []
    for port in ports:
        number = numbers.get(port.name, numbers.get(ALL_INPUTS))
        if number is None or port.dtype.kind == "O":
            values.append(None)
            continue
        try:
            values.append(port.convert_dtype(np.array(number), f"--pad-value {number}"))
        except InputError as error:
            raise UsageError(str(error)) from None
    return values


def stack(
    graph: Graph,
    records: Sequence[RecordArrays],
    pad_values: Sequence[np.ndarray | None],
    locate: Callable[[int], str],
) -> Stacked:
    """Stack the records. Raise InputError for a record that does not fit the model."""
    ports = graph.ports
    rows_by_port: list[list[np.ndarray]] = [[] for _ in ports]
    for position, record in enumerate(records):
        try:
            arrays = _match_inputs(graph, record)
            for number, port in enumerate(ports):
                rows_by_port[number].append(_fit(port, arrays[number], pad_values[number]))
        except InputError as error:
            raise InputError(f"{locate(position)}: {error}") from None
    inputs = [
        stack_rows(port, rows, pad_value, locate)
        for port, rows, pad_value in zip(ports, rows_by_port, pad_values, strict=True)
    ]
    return Stacked(inputs, [[row.shape for row in rows] for rows in rows_by_port])


def stack_rows(
    port: Port,
    rows: Sequence[np.ndarray],
    pad_value: np.ndarray | None,
    locate: Callable[[int], str],
) -> np.ndarray:
    """Stack the rows of one input, padding each axis at its end if the rows' shapes differ."""
    first_shape = rows[0].shape
    other = next((number for number, row in enumerate(rows) if row.shape != first_shape), None)
    if other is None:
        return np.stack(rows)
    if pad_value is None or len({row.ndim for row in rows}) > 1:
        raise UsageError(
            f"The model's input {port.name} has the shape {list(first_shape)} for {locate(0)}, but "
            f"{list(rows[other].shape)} for {locate(other)}. Make the preparer give every record "
            "the same shape, or use --batch-size 1. If the model ignores padding, as one with an "
            "attention mask does, give the number to pad with in --pad-value."
        )
    shape = np.max([row.shape for row in rows], axis=0)
    stacked = np.full((len(rows), *shape), pad_value, port.dtype)
    for number, row in enumerate(rows):
        stacked[number][tuple(map(slice, row.shape))] = row
    return stacked


def _match_inputs(graph: Graph, record: RecordArrays) -> list[np.ndarray]:
    """Return the record's array for each input. Arrays that no input is named after are unused."""
    ports = graph.ports
    if all(port.name in record for port in ports):
        return [record[port.name] for port in ports]
    is_positional = all(isinstance(key, int) for key in record)
    if len(record) == len(ports) and (len(ports) == 1 or (is_positional and graph.has_input_order)):
        return list(record.values())
    given = f"{len(record)} without names" if is_positional else ", ".join(map(str, record))
    raise InputError(
        f"the model's inputs are {', '.join(map(str, ports))}, but the record's arrays are "
        f"{given or 'none'}. Make the preparer return a dict with an array for each input."
    )


def _fit(port: Port, array: np.ndarray, pad_value: np.ndarray | None) -> np.ndarray:
    """Convert one record's array to the dtype and shape of one row of an input."""
    if port.shape is None:
        return port.convert_dtype(array, "the record")
    if array.ndim == len(port.shape) and len(array) == 1:
        array = array[0, ...]  # The array is a batch of one, as tokenizers and processors return.
    fixed_length = port.fixed_length
    if pad_value is not None and array.ndim == 1 and fixed_length and len(array) < fixed_length:
        array = port.convert_dtype(array, "the record")
        array = np.pad(array, (0, fixed_length - len(array)), constant_values=pad_value)
    advice = "Axes are never reordered."
    return port.fit(array[np.newaxis], "the record", advice)[0, ...]
