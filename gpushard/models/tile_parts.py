"""Compute a tile in parts, if the device has no memory for all of it."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpushard.formats.volumes.geometry import round_up
from gpushard.models.runtimes import faults


class Parts:
    """The parts overlap as tiles do. An axis without a halo is never cut, as that makes a seam."""

    def __init__(
        self, predict: Callable[[list[Any]], Any], halo: Sequence[int], align: Sequence[int]
    ) -> None:
        """`predict` takes arrays and gives one, all with their axes of space first."""
        self._predict = predict
        self._halo = list(map(round_up, halo, align))
        self._align = align
        self._too_many = math.inf  # voxels

    def __call__(self, arrays: list[Any]) -> Any:
        shape = arrays[0].shape[: len(self._halo)]
        cut = self._cut(shape)
        if cut is None or math.prod(shape) < self._too_many:
            try:
                return self._predict(arrays)
            except Exception as error:
                if cut is None or not faults.is_out_of_memory(f"{type(error).__name__}: {error}"):
                    raise
            self._too_many = math.prod(shape)
            gc.collect()
        axis, middle = cut
        halo, before = self._halo[axis], (slice(None),) * axis
        first = self([array[(*before, slice(middle + halo))] for array in arrays])
        second = self([array[(*before, slice(middle - halo, None))] for array in arrays])
        # The model may change the size by a factor.
        stop, start = (length * first.shape[axis] // (middle + halo) for length in (middle, halo))
        kept = first[(*before, slice(stop))], second[(*before, slice(start, None))]
        return np.concatenate(kept, axis)

    def _cut(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The axis and the place at which a cut saves most."""
        choices = []
        for axis, (length, halo, align) in enumerate(
            zip(shape, self._halo, self._align, strict=True)
        ):
            middle = length // 2 // align * align
            if halo and middle > halo:
                choices.append(((length - middle + halo) / length, axis, middle))
        return min(choices)[1:] if choices else None
