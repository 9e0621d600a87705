"""Match a job's datasets or columns to a model's inputs, and convert them to fit those inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpushard.base import InputError, UsageError
from gpushard.interfaces.columns import Columns

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from tensorflow import TensorSpec


@dataclass(frozen=True)
class Port:
    """One input of a model."""

    name: str
    #: The shape, including the batch axis. A length is None if any length is allowed, and the whole
    #: shape is None if any shape is allowed.
    shape: tuple[int | None, ...] | None
    dtype: np.dtype

    @classmethod
    def from_tensor_spec(cls, name: str, spec: TensorSpec) -> Port:
        """Describe an input of a TensorFlow function."""
        shape = tuple(spec.shape.as_list()) if spec.shape.rank else None
        return cls(name, shape, np.dtype(spec.dtype.as_numpy_dtype))

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape[1:]) if self.shape else 'of any shape'}"

    @property
    def fixed_batch_size(self) -> int | None:
        """The number of rows that the input must have, or None if any number is allowed."""
        return self.shape[0] if self.shape else None

    @property
    def fixed_length(self) -> int | None:
        """The length that a row must have, if rows have one axis and its length is fixed."""
        return self.shape[1] if self.shape and len(self.shape) == 2 else None

    def fit(self, array: np.ndarray, label: str, advice: str = "") -> np.ndarray:
        """Convert a batch to this input's dtype and shape, or raise InputError.

        Values are never reordered. To fit, a row may gain an axis of length 1 at either end, or
        lose a last axis of length 1. A flat row may be reshaped, such as 784 values to 28 x 28.
        `label` names the data in error messages, and `advice` replaces their usual advice.
        """
        array = self.convert_dtype(array, label)
        if self.shape is None:
            return array
        expected = self.shape[1:]
        row_shape = array.shape[1:]
        candidates = [row_shape, (*row_shape, 1)]
        if row_shape and row_shape[-1] == 1:
            candidates.append(row_shape[:-1])
        candidates.append((1, *row_shape))
        for shape in candidates:
            if _shape_matches(shape, expected):
                return array.reshape(len(array), *shape)
        fixed_lengths = [length for length in expected if length is not None]
        is_fully_fixed = len(fixed_lengths) == len(expected)
        if is_fully_fixed and row_shape == (math.prod(fixed_lengths),):
            return array.reshape(len(array), *fixed_lengths)
        if not advice and len(row_shape) > 1:
            advice = "The first axis must be the records, and the others are never reordered."
        elif not advice:
            advice = "For a table, choose the features with --columns."
        raise InputError(
            f"{label} has rows of shape {list(row_shape)}, which do not fit the model's input "
            f"{self}. {advice}"
        )

    def convert_dtype(self, array: np.ndarray, label: str) -> np.ndarray:
        """Cast the array. Never mix text with numbers, or change a value to make it an integer."""
        is_text = array.dtype.kind in "SUO"
        expects_text = self.dtype.kind == "O"
        loses_imaginary_part = array.dtype.kind == "c" and self.dtype.kind != "c"
        if is_text != expects_text or array.dtype.names or loses_imaginary_part:
            raise InputError(
                f"{label} is {array.dtype}, but the model's input {self} is {self.dtype}."
            )
        if self.dtype.kind in "iub" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if (array.astype(self.dtype) != array).any():
                    raise InputError(
                        f"{label} holds values that the {self.dtype} input {self} cannot represent."
                    )
        try:
            with np.errstate(over="raise"):
                return array.astype(self.dtype, copy=False)
        except FloatingPointError:
            raise InputError(
                f"{label} holds values that are too large for the {self.dtype} input {self}."
            ) from None


def _shape_matches(shape: Sequence[int], expected: Sequence[int | None]) -> bool:
    """Return whether a shape is as expected. An expected length of None matches any length."""
    return len(shape) == len(expected) and all(
        required in (None, length) for required, length in zip(expected, shape, strict=True)
    )


@dataclass(frozen=True)
class Graph:
    """A loaded model that is a function from arrays to arrays."""

    ports: Sequence[Port]
    #: Takes an array for each port, in order, and returns the outputs by name. On a GPU the call
    #: may return at once. Converting an output to a NumPy array then waits for it.
    call: Callable[[list[np.ndarray]], Mapping[str, ArrayLike]]
    #: Whether the model's library puts channels first by convention. The model's own shapes take
    #: precedence over this convention.
    channels_first: bool = False
    #: Whether the library's recurrent layers put time before the batch axis by default.
    may_be_time_first: bool = False
    #: The fewest rows that the model takes in one call.
    min_rows: int = 1
    #: The most rows that the model takes in one call, or None if there is no limit.
    max_rows: int | None = None
    #: Whether the ports are in the order that the model's author gave them.
    has_input_order: bool = True
    #: A message for the user about how the model was loaded, or an empty string.
    note: str = ""


def training_mode_error(path: Path, layer: str) -> UsageError:
    """Return the error for a model that was exported with a layer in training mode."""
    return UsageError(
        f"--model {path} was exported in training mode, so its {layer} would make each result "
        "depend on chance or on the rest of its batch. Call eval() on it, and export it again."
    )


def match_inputs(
    ports: Sequence[Port], columns: Columns, picked: Sequence[str], kept: Sequence[str]
) -> list[list[str]]:
    """Return the columns for each input, given those of --columns and of --keep-columns."""
    # A kept column is not a feature, unless the user picks it or an input has its name.
    input_names = {port.name for port in ports}
    features = picked or [
        name
        for name in columns.descriptions
        if name not in kept or name.rpartition("/")[2] in input_names
    ]
    available = {name: columns.descriptions[name] for name in features}
    return match_columns(ports, available, picked=bool(picked), stackable=columns.stackable)


def match_columns(
    ports: Sequence[Port], available: Mapping[str, str], *, picked: bool, stackable: bool
) -> list[list[str]]:
    """Return, for each of a model's inputs, the names of the columns that feed that input.

    Args:
        ports: The model's inputs.
        available: The name of each column, mapped to its description in messages.
        picked: Whether --columns chose the columns. All must then be used, and their order matters.
        stackable: Whether the columns may be stacked into one input without being picked.
    """
    by_name = [_columns_named(port.name, available) for port in ports]
    is_one_per_port = len(available) == len(ports)
    if all(len(names) == 1 for names in by_name) and (is_one_per_port or not picked):
        return by_name
    if len(ports) == 1 and available and (is_one_per_port or picked or stackable):
        return [list(available)]
    if picked and is_one_per_port:
        return [[name] for name in available]
    raise UsageError(
        f"The model's inputs are {', '.join(map(str, ports))}, and the data have "
        f"{', '.join(available.values()) or 'nothing left'}. Columns are matched by name to the "
        "inputs. If the names differ, use --columns to list one column for each input, in that "
        "order."
    )


def _columns_named(name: str, available: Mapping[str, str]) -> list[str]:
    """Return the column with this name, or else every HDF5 path that ends with the name."""
    if name in available:
        return [name]
    return [column for column in available if column.rpartition("/")[2] == name]


def pad_rows(array: np.ndarray, size: int) -> np.ndarray:
    """Repeat an array's last row until the array has at least `size` rows.

    A constant batch size saves time, because a runtime traces and tunes again for each new shape.
    """
    missing = size - len(array)
    if missing <= 0:
        return array
    return np.concatenate([array, np.repeat(array[-1:], missing, axis=0)])
