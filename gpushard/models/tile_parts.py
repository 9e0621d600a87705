"""Compute a tile in parts if the device does not have enough memory for the whole tile."""

import gc
import math
from collections.abc import Callable, Sequence

import numpy as np

from gpushard.formats.volumes.geometry import round_up
from gpushard.models.runtimes import faults


class SplittingPredictor:
    """A wrapper for a model that halves a tile, repeatedly if necessary, when memory runs out.

    The halves overlap by the halo, as tiles do. An axis without a halo is never cut, because that
    would leave a seam.
    """

    def __init__(
        self,
        predict: Callable[[list[np.ndarray]], np.ndarray],
        halo: Sequence[int],
        align: Sequence[int],
    ) -> None:
        """Wrap a model.

        Args:
            predict: Takes the model's inputs and returns its output. Every array has its spatial
                axes first.
            halo: For each spatial axis, how far the model looks beyond a voxel.
            align: For each spatial axis, the number that a cut's position must be a multiple of.
        """
        self._predict = predict
        self._halo = list(map(round_up, halo, align))
        self._align = align
        self._too_many_voxels = math.inf  # The smallest size that has run out of memory.

    def __call__(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Return the model's output for a tile."""
        shape = arrays[0].shape[: len(self._halo)]
        cut = self._best_cut(shape)
        if cut is None:
            return self._predict(arrays)
        if math.prod(shape) < self._too_many_voxels:
            try:
                return self._predict(arrays)
            except Exception as error:
                if not faults.is_out_of_memory(faults.error_text(error)):
                    raise
            self._too_many_voxels = math.prod(shape)
            gc.collect()
        axis, middle = cut
        return self._predict_halves(arrays, axis, middle)

    def _predict_halves(self, arrays: list[np.ndarray], axis: int, middle: int) -> np.ndarray:
        """Compute the two overlapping halves of a tile, and join them at `middle`."""
        halo = self._halo[axis]
        first = self([_slice_axis(array, axis, 0, middle + halo) for array in arrays])
        second = self([_slice_axis(array, axis, middle - halo, None) for array in arrays])
        # The model may scale its input, so convert the positions to the output's scale.
        output_middle = middle * first.shape[axis] // (middle + halo)
        output_halo = halo * first.shape[axis] // (middle + halo)
        first = _slice_axis(first, axis, 0, output_middle)
        second = _slice_axis(second, axis, output_halo, None)
        return np.concatenate([first, second], axis)

    def _best_cut(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """Return the axis and position of the cut that saves most memory, or None if none can."""
        choices = []
        for axis, length in enumerate(shape):
            halo = self._halo[axis]
            align = self._align[axis]
            middle = length // 2 // align * align
            if halo and middle > halo:
                larger_half_fraction = (length - middle + halo) / length
                choices.append((larger_half_fraction, axis, middle))
        if not choices:
            return None
        _, axis, middle = min(choices)
        return axis, middle


def _slice_axis(array: np.ndarray, axis: int, start: int, stop: int | None) -> np.ndarray:
    earlier_axes = (slice(None),) * axis
    return array[(*earlier_axes, slice(start, stop))]
