"""Check that a model ignores the padding of --pad-value, and find the padding in its outputs.

A record is padded to the longest record of its batch. If that changed the record's result, the
output would depend on how the records happened to be batched.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpushard.base import Error, UsageError
from gpushard.models.graph_calls import GraphCaller, Outputs
from gpushard.models.stacking import Shape, Stacked

#: The most records of one batch that are tested.
_TESTED_RECORDS = 8
#: How far a value may differ, relative to the largest value of its output.
_LARGEST_VALUE_TOLERANCE = 0.01
#: How far each value may differ, relative to itself and to the median. float16 needs this much.
_EACH_VALUE_TOLERANCE = 0.05


class InputAxis(NamedTuple):
    """An axis of one of the model's inputs, not counting the batch axis."""

    port: int
    axis: int


#: For each output, maps each axis whose length follows a padded input to those inputs' axes.
FollowedAxes = dict[str, dict[int, list[InputAxis]]]


class PaddingCheck:
    """A test of the model, on several records of each shard's 1st, 4th, 16th... padded batch."""

    def __init__(self, caller: GraphCaller, pad_values: Sequence[np.ndarray | None]) -> None:
        self._caller = caller
        self._pad_values = pad_values
        self._batch_counts: Counter[frozenset[InputAxis]] = Counter()  # By their padded axes.
        self._followed: FollowedAxes = {}

    def begin_shard(self) -> None:
        """Test the next padded batch, because a new shard may have other kinds of record."""
        self._batch_counts.clear()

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
        number = self._batch_counts[padded_axes] + 1
        is_power_of_four = number.bit_count() == 1 and number.bit_length() % 2 == 1
        shapes_by_record = list(zip(*stacked.record_shapes, strict=True))
        if is_power_of_four:
            step = math.ceil(len(shapes_by_record) / _TESTED_RECORDS)
            for row in range(0, len(shapes_by_record), step):
                self._test(stacked, row, shapes_by_record[row], padded_axes)
        for row, shapes in enumerate(shapes_by_record):
            if self._is_ambiguous(shapes):  # This record shows which input an output follows.
                self._compare(stacked, row, shapes)
        self._batch_counts[padded_axes] = number  # A test that has raised must be repeated.
        return {name: dict(axes) for name, axes in self._followed.items()}

    def _is_ambiguous(self, shapes: Sequence[Shape]) -> bool:
        """Return whether the inputs that an output may follow differ in length in a record."""
        return any(
            len({shapes[port][axis] for port, axis in input_axes}) > 1
            for axes in self._followed.values()
            for input_axes in axes.values()
        )

    def _test(
        self, stacked: Stacked, row: int, shapes: Sequence[Shape], padded_axes: frozenset[InputAxis]
    ) -> None:
        """Test one record as it is, and then cut to at most half of the padded length."""
        self._compare(stacked, row, shapes)
        # A little padding could hide a fault.
        halved = [list(shape) for shape in shapes]
        for port, axis in padded_axes:
            half = max(1, stacked.inputs[port].shape[axis + 1] // 2)
            halved[port][axis] = min(half, shapes[port][axis])
        halved_shapes = [tuple(shape) for shape in halved]
        if halved_shapes == list(shapes):
            return
        try:
            self._compare(stacked, row, halved_shapes)
        except Error:
            raise
        except Exception:  # The model may need a longer input.
            return

    def _compare(self, stacked: Stacked, row: int, shapes: Sequence[Shape]) -> None:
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
        for name, padded in self._caller.call(padded_inputs).items():
            bare = bare_outputs[name]
            known_axes = self._followed.get(name, {})
            axes = _followed_axes(name, bare, padded, bare_inputs, padded_inputs, known_axes)
            self._narrow(name, axes)
            if _agree(bare, padded[tuple(map(slice, bare.shape))]):
                continue
            is_deterministic = _agree(bare, self._caller.call(bare_inputs)[name])
            if is_deterministic:
                raise _depends_on_padding(name)

    def _narrow(self, name: str, axes: dict[int, list[InputAxis]]) -> None:
        """Keep only those axes of the inputs that an output has followed in every test."""
        for axis, input_axes in axes.items():
            known = self._followed.setdefault(name, {}).get(axis, input_axes)
            self._followed[name][axis] = [key for key in known if key in input_axes]
            if not self._followed[name][axis]:
                raise _cannot_crop(name)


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
                    raise _cannot_crop(name)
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
    known_axes: Container[int],
) -> dict[int, list[InputAxis]]:
    """Match each axis that padding lengthens in an output to the inputs' axes of equal lengths.

    `known_axes` are the axes that padding has lengthened in earlier tests.
    """
    if bare.ndim != padded.ndim:
        raise _cannot_crop(name)
    input_lengths = {
        InputAxis(port, axis): lengths
        for port, (short, long) in enumerate(zip(bare_inputs, padded_inputs, strict=True))
        for axis, lengths in enumerate(zip(short.shape[1:], long.shape[1:], strict=True))
    }
    followed = {}
    for axis, lengths in enumerate(zip(bare.shape[1:], padded.shape[1:], strict=True)):
        if lengths[0] != lengths[1] or axis in known_axes:
            followed[axis] = [key for key, other in input_lengths.items() if other == lengths]
    return followed


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    magnitudes = np.sort(np.abs(first[np.isfinite(first) & (first != 0)])).tolist() or [0.0]
    largest = magnitudes[-1]
    median = magnitudes[(len(magnitudes) - 1) // 2]
    # The first limit alone would let one large value hide errors in all of the others.
    is_within = partial(np.allclose, first, second, equal_nan=True)
    if not is_within(rtol=0, atol=_LARGEST_VALUE_TOLERANCE * largest):
        return False
    return is_within(rtol=_EACH_VALUE_TOLERANCE, atol=_EACH_VALUE_TOLERANCE * median)


def _depends_on_padding(name: str) -> UsageError:
    return UsageError(
        f"Padding changes the model's output {name}, so each result would depend on the other "
        "records of its batch. Any finished shards may be wrong, so run again with --restart and "
        "one of these remedies. Pad a mask with 0. If the model cannot ignore padding, make the "
        "preparer give every record the same length, or use --batch-size 1."
    )


def _cannot_crop(name: str) -> UsageError:
    return UsageError(
        f"The model's output {name} grows with the padding, but is not as long as one particular "
        "input, so gpushard cannot tell which part of it is padding. Use a --python worker that "
        "cuts each result to its length, or use --batch-size 1."
    )
