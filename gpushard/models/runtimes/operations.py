"""The few operations that every runtime implements, so that a network is written only once.

The operations work on two kinds of tensor, both with one row for each record. A "map" has positions
along one axis and channels along another, in whichever order suits the runtime. "Flat rows" have a
single axis of features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
#: A tensor in whatever form a runtime uses. A network only passes it from one operation to another.
Tensor = Any
#: A compiled network. Calling it starts a batch, and returns a function that waits for the result.
Compiled = Callable[[Floats], Callable[[], Floats]]

#: The number of neighbouring positions over which `Operations.pool` takes the maximum.
POOL_WIDTH = 3
#: The initials of an LSTM's gates as `Lstm` stores them: input, candidate, forget and output.
_GATES = "icfo"


@dataclass(frozen=True)
class Conv:
    """The weights of a one-dimensional convolution."""

    name: str  # Unique within a network, so that a runtime can cache the weights.
    kernel: Floats  # The axes are width, input channels and output channels.
    bias: Floats


@dataclass(frozen=True)
class Lstm:
    """The weights of one LSTM layer.

    The last axis of each array holds the four gates in the order input, candidate, forget, output.
    """

    name: str  # Unique within a network, so that a runtime can cache the weights.
    input: Floats  # The kernel for the layer's input.
    recurrent: Floats  # The kernel for the layer's previous output.
    bias: Floats

    @property
    def units(self) -> int:
        """The size of the layer's output."""
        return len(self.recurrent)

    def with_gate_order(self, order: str) -> list[Floats]:
        """Return the two kernels and the bias with their gates in another order, such as "ifco"."""
        arrays = []
        for array in (self.input, self.recurrent, self.bias):
            gates = dict(zip(_GATES, np.split(array, len(_GATES), axis=-1), strict=True))
            arrays.append(np.concatenate([gates[initial] for initial in order], axis=-1))
        return arrays


class Operations(Protocol):
    """The operations of one runtime. Convolutions and pools pad their input as `padding` says."""

    def as_map(self, signals: Tensor) -> Tensor:
        """Convert flat rows to a map with one channel."""

    def convolve(self, x: Tensor, conv: Conv, stride: int) -> Tensor:
        """Apply a convolution and its bias to a map."""

    def branch(self, x: Tensor, convs: Sequence[Conv]) -> Sequence[Tensor]:
        """Apply several convolutions to one map, each followed by a ReLU.

        A runtime may fuse the convolutions into one.
        """

    def relu(self, x: Tensor) -> Tensor:
        """Apply a ReLU. This operation may overwrite `x`."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Add two tensors element by element."""

    def pool(self, x: Tensor, stride: int) -> Tensor:
        """Take the maximum over each `POOL_WIDTH` neighbouring positions of a map."""

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Concatenate the channels of maps, or the features of flat rows."""

    def flatten(self, x: Tensor) -> Tensor:
        """Convert a map to flat rows, in which the channels of each position are adjacent."""

    def lstm(self, steps: Tensor, layers: Sequence[Lstm], *, reverse: bool) -> Tensor:
        """Run a stack of LSTM layers, and return the last step's output as flat rows.

        The axes of `steps` are rows, time steps and features.
        """

    def project(self, x: Tensor, name: str, matrix: Floats) -> Tensor:
        """Multiply flat rows by a matrix, always in float32. `name` identifies the matrix."""


#: A network: a function that applies a runtime's operations to an input, and returns the output.
Network = Callable[[Operations, Tensor], Tensor]


def padding(length: int, width: int, stride: int) -> tuple[int, int]:
    """Return the padding before and after an axis, as TensorFlow's "SAME" mode computes it."""
    last_window_start = (length - 1) // stride * stride
    total = max(0, last_window_start + width - length)
    return total // 2, total - total // 2


def fuse(convs: Sequence[Conv]) -> Conv:
    """Combine convolutions of the same input into one that gives all of their output channels."""
    return Conv(
        "+".join(conv.name for conv in convs),
        np.concatenate([conv.kernel for conv in convs], axis=2),
        np.concatenate([conv.bias for conv in convs]),
    )
