"""The few operations that every runtime supplies, so that a network is described only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
#: A runtime's own value, with a row for each record. A map has positions and channels, in
#: whichever order suits the runtime.
Tensor = Any
#: A compiled network. It starts on a batch, and gives a function that waits for the result.
Compiled = Callable[[Floats], Callable[[], Floats]]

POOL_WIDTH = 3


@dataclass(frozen=True)
class Conv:
    name: str
    kernel: Floats  # width, in, out
    bias: Floats


@dataclass(frozen=True)
class Lstm:
    """The gates lie side by side, in the order input, candidate, forget, output."""

    name: str
    input: Floats
    recurrent: Floats
    bias: Floats

    @property
    def units(self) -> int:
        return len(self.recurrent)

    def reordered(self, order: str) -> list[Floats]:
        """The three arrays with their gates in another order, which is given by initials."""
        picks = ["icfo".index(gate) for gate in order]
        return [
            np.concatenate([np.split(array, 4, axis=-1)[at] for at in picks], axis=-1)
            for array in (self.input, self.recurrent, self.bias)
        ]


class Operations(Protocol):
    """Convolutions and pools pad as `padding` says."""

    def as_map(self, signals: Tensor) -> Tensor:
        """A map of one channel, from rows of numbers."""

    def convolve(self, x: Tensor, conv: Conv, stride: int) -> Tensor: ...

    def branch(self, x: Tensor, convs: Sequence[Conv]) -> Sequence[Tensor]:
        """Several convolutions of one map, each with a ReLU. They can be done as one."""

    def relu(self, x: Tensor) -> Tensor:
        """It may overwrite `x`."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def pool(self, x: Tensor, stride: int) -> Tensor:
        """The largest of `POOL_WIDTH` neighbours."""

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Maps' channels, or flat rows, side by side."""

    def flatten(self, x: Tensor) -> Tensor:
        """A map as flat rows, position by position."""

    def lstm(self, steps: Tensor, layers: Sequence[Lstm], *, reverse: bool) -> Tensor:
        """The last output of a stack of layers, from an array of rows, steps and features."""

    def project(self, x: Tensor, name: str, matrix: Floats) -> Tensor:
        """A product of flat rows, in float32 whatever the precision."""


#: A network: a function from its input to its output.
Network = Callable[[Operations, Tensor], Tensor]


def padding(length: int, width: int, stride: int) -> tuple[int, int]:
    """Before and after, as TensorFlow's SAME has it."""
    total = max(0, (length - 1) // stride * stride + width - length)
    return total // 2, total - total // 2


def side_by_side(convs: Sequence[Conv]) -> Conv:
    return Conv(
        "+".join(conv.name for conv in convs),
        np.concatenate([conv.kernel for conv in convs], axis=2),
        np.concatenate([conv.bias for conv in convs]),
    )
