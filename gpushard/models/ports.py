"""Match a job's datasets or columns to a model's inputs, and give them its shapes and types."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import InputError, UsageError


@dataclass(frozen=True)
class Port:
    """One input of a model."""

    name: str
    shape: tuple[int | None, ...] | None  # with the batch axis; None where it takes any
    dtype: Any

    @classmethod
    def of(cls, name: str, spec: Any) -> "Port":
        shape = tuple(spec.shape.as_list()) if spec.shape.rank else None
        return cls(name, shape, np.dtype(spec.dtype.as_numpy_dtype))

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape[1:]) if self.shape else 'of any shape'}"

    def fit(self, array: Any, label: str) -> Any:
        """An outer axis of 1 is added or dropped, and a flat row is folded. Nothing else moves."""
        if (array.dtype.kind in "SUO") != (self.dtype.kind == "O") or array.dtype.names:
            raise InputError(
                f"{label} is {array.dtype}, and the model's input {self} is {self.dtype}."
            )
        if self.dtype.kind in "iub" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if (array.astype(self.dtype) != array).any():
                    raise InputError(
                        f"{label} holds values that the {self.dtype} input {self} cannot."
                    )
        array = array.astype(self.dtype, copy=False)
        if self.shape is None:
            return array
        wanted, row = self.shape[1:], array.shape[1:]
        for shape in (row, (*row, 1), row[:-1] if row[-1:] == (1,) else row, (1, *row)):
            if len(shape) == len(wanted) and all(
                w in (None, n) for w, n in zip(wanted, shape, strict=True)
            ):
                return array.reshape(len(array), *shape)
        known = [length for length in wanted if length is not None]
        if len(row) == 1 and len(known) == len(wanted) and math.prod(known) == row[0]:
            return array.reshape(len(array), *known)
        advice = "For a table, choose the features with --columns."
        if len(row) > 1:
            advice = "The first axis must be the records, and the others are never reordered."
        raise InputError(
            f"{label} has rows of shape {list(row)}, which do not fit the model's input {self}. "
            + advice
        )


@dataclass(frozen=True)
class Graph:
    """A loaded model. `call` takes an array for each port, in order, and gives named arrays."""

    ports: Sequence[Port]
    call: Callable[[list[Any]], dict[str, Any]]
    channels_first: bool = False  # whether that is its library's custom; its shapes may overrule it
    may_be_time_first: bool = False  # as its library's recurrent layers are by default
    rows: tuple[int, int | None] = (1, None)  # the fewest and the most in one call


def in_training(path: Path, layer: str) -> UsageError:
    return UsageError(
        f"--model {path} was exported in training mode, so its {layer} would make each result "
        "depend on chance or on the rest of its batch. Call eval() on it, and export it again."
    )


def match(
    ports: Sequence[Port], offered: Mapping[str, str], *, picked: bool, stackable: bool
) -> list[list[str]]:
    """For each input, the names of what feeds it. `offered` maps each to how it is shown."""
    by_name = [
        [name for name in offered if name == port.name]
        or [name for name in offered if name.rpartition("/")[2] == port.name]
        for port in ports
    ]
    if all(len(names) == 1 for names in by_name) and (not picked or len(ports) == len(offered)):
        return by_name
    if len(ports) == 1 and offered and (len(offered) == 1 or picked or stackable):
        return [list(offered)]
    if picked and len(offered) == len(ports):
        return [[name] for name in offered]
    raise UsageError(
        f"The model's inputs are {', '.join(map(str, ports))}, and the data have "
        f"{', '.join(offered.values()) or 'nothing left'}. They are matched by name; or name one "
        "for each input, in that order, with --columns."
    )


def padded(array: Any, size: int) -> Any:
    """Fill an array up to `size` rows, as each new shape would be traced and tuned afresh."""
    missing = size - len(array)
    return np.concatenate([array, np.repeat(array[-1:], missing, axis=0)]) if missing > 0 else array
