"""Check that a model ignores the padding of --pad-value, and find the padding in its outputs.

A record is padded to the longest record of its batch. If that changed the record's result, the
output would depend on how the records happened to be batched.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpushard.base import Error, UsageError
from gpushard.models.graph_calls import GraphCaller, Outputs, is_close
from gpushard.models.stacking import Shape, Stacked


class InputAxis(NamedTuple):
    """An axis of one of the model's inputs, not counting the batch axis."""

    port: int
    axis: int


#: For each output, maps each axis whose length follows a padded input to those inputs' axes.
FollowedAxes = dict[str, dict[int, list[InputAxis]]]


class PaddingCheck:
    """A test of the model, which is made whenever a new set of axes needs padding."""

    def __init__(self, caller: GraphCaller, pad_values: Sequence[np.ndarray | None]) -> None:
        self._caller = caller
        self._pad_values = pad_values
        self._checked: dict[frozenset[InputAxis], FollowedAxes] = {}

    def check(self, stacked: Stacked) -> FollowedAxes:
        """Raise UsageError if padding changes a result. Return the outputs' axes to be cropped."""
        padded_axes = frozenset(
            InputAxis(port, axis)
            for port, shapes in enumerate(stacked.record_shapes)
            for axis, lengths in enumerate(zip(*shapes, strict=True))
            if len(set(lengths)) > 1
        )
        if not padded_axes:
            return {}
        if padded_axes not in self._checked:
            self._checked[padded_axes] = self._test(stacked, padded_axes)
        return self._checked[padded_axes]

    def _test(self, stacked: Stacked, padded_axes: frozenset[InputAxis]) -> FollowedAxes:
        shapes_by_record = list(zip(*stacked.record_shapes, strict=True))
        # An empty record would show nothing, so it counts as the longest.
        lengths = [
            sum(shapes[port][axis] or np.inf for port, axis in padded_axes)
            for shapes in shapes_by_record
        ]
        shortest = int(np.argmin(lengths))
        shapes = shapes_by_record[shortest]
        # A little padding would hide a fault, so the record is cut to at most half of the length.
        halved = [list(shape) for shape in shapes]
        for port, axis in padded_axes:
            half = max(1, stacked.inputs[port].shape[axis + 1] // 2)
            halved[port][axis] = min(half, shapes[port][axis])
        try:
            return self._compare(stacked, shortest, list(map(tuple, halved)))
        except Error:
            raise
        except Exception:  # The model may need a longer input.
            return self._compare(stacked, shortest, shapes)

    def _compare(self, stacked: Stacked, row: int, shapes: Sequence[Shape]) -> FollowedAxes:
        """Compute the part of a record that has the given shapes, with and without padding."""
        bare_inputs = []
        padded_inputs = []
        for array, shape, pad_value in zip(stacked.inputs, shapes, self._pad_values, strict=True):
            box = (slice(1), *map(slice, shape))
            bare = array[row:][box].copy()
            padded = bare
            if shape != array.shape[1:]:
                padded = np.full_like(array[:1], pad_value)
                padded[box] = bare
            bare_inputs.append(bare)
            padded_inputs.append(padded)
        bare_outputs = self._caller.call(bare_inputs)
        repeated_outputs = self._caller.call(bare_inputs)
        followed: FollowedAxes = {}
        for name, padded in self._caller.call(padded_inputs).items():
            bare = bare_outputs[name]
            if axes := _followed_axes(name, bare, padded, bare_inputs, padded_inputs):
                followed[name] = axes
            cropped = padded[tuple(map(slice, bare.shape))]
            if _agree(bare, repeated_outputs[name]) and not _agree(bare, cropped):
                raise _depends_on_padding(name)
        return followed


def crop(outputs: Outputs, followed: FollowedAxes, shapes: Sequence[Sequence[Shape]]) -> Outputs:
    """Remove the padding from outputs. A cropped output becomes an array of each record's array.

    `shapes` is `Stacked.record_shapes`.
    """
    cropped = dict(outputs)
    for name, axes in followed.items():
        rows = np.empty(len(outputs[name]), object)
        for row, array in enumerate(outputs[name]):
            box = [slice(None)] * array.ndim
            for output_axis, input_axes in axes.items():
                lengths = {shapes[port][row][axis] for port, axis in input_axes}
                if len(lengths) > 1:
                    raise _depends_on_padding(name)
                box[output_axis] = slice(lengths.pop())
            rows[row] = array[tuple(box)]
        cropped[name] = rows
    return cropped


def _followed_axes(
    name: str,
    bare: np.ndarray,
    padded: np.ndarray,
    bare_inputs: Sequence[np.ndarray],
    padded_inputs: Sequence[np.ndarray],
) -> dict[int, list[InputAxis]]:
    """Match each axis that padding lengthens in an output to the inputs' axes of equal lengths."""
    if bare.ndim != padded.ndim:
        raise _depends_on_padding(name)
    input_lengths = {
        InputAxis(port, axis): lengths
        for port, (short, long) in enumerate(zip(bare_inputs, padded_inputs, strict=True))
        for axis, lengths in enumerate(zip(short.shape[1:], long.shape[1:], strict=True))
    }
    followed = {}
    for axis, lengths in enumerate(zip(bare.shape[1:], padded.shape[1:], strict=True)):
        if lengths[0] != lengths[1]:
            followed[axis] = [key for key, other in input_lengths.items() if other == lengths]
            if not followed[axis]:
                raise _depends_on_padding(name)
    return followed


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    return is_close(first, second) if first.dtype.kind == "f" else np.array_equal(first, second)


def _depends_on_padding(name: str) -> UsageError:
    return UsageError(
        f"Padding changes the model's output {name}, so each result would depend on the other "
        "records of its batch. Check --pad-value: a mask must be padded with 0. If the model "
        "cannot ignore padding, make the preparer give every record the same length, or use "
        "--batch-size 1."
    )
