"""The statistics of a whole volume, for each channel, exactly and in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpushard.formats.volumes.geometry import Grid
from gpushard.formats.volumes.volume import Volume

_BLOCK_VOXELS = 1 << 22
_DIGIT_BITS = 16


@dataclass(frozen=True)
class Levels:
    """A value is normalised by subtracting its channel's offset, and dividing by its scale."""

    offset: list[float]
    scale: list[float]

    def applied(self, array: Any) -> Any:
        exact = np.float64 if array.dtype.itemsize > 2 and array.dtype != np.float32 else np.float32
        moved = array.astype(exact) - np.array(self.offset, exact)
        moved /= np.array(self.scale, exact)
        return moved.astype(np.float32, copy=False)

    def undone(self, array: Any) -> Any:
        return array * np.array(self.scale, np.float32) + np.array(self.offset, np.float32)


def measure(volume: Volume, axes: int, method: str) -> Levels:
    """`axes` is the number before the channels. Values that are not finite are left out."""
    channels = math.prod(volume.shape[axes:])
    if method == "zscore":
        offset, scale = _moments(volume, axes, channels)
    else:
        shares = [float(word) / 100 for word in method.partition(":")[2].split(",")]
        offset, high = _quantiles(volume, axes, channels, shares).T
        scale = high - offset
    return Levels(offset.tolist(), np.where(scale > 0, scale, 1.0).tolist())


def _values(volume: Volume, axes: int) -> Iterator[tuple[int, Any]]:
    """Some of one channel's values at a time."""
    block, room = [], _BLOCK_VOXELS // math.prod(volume.shape[axes:]) or 1
    for at, length in enumerate(reversed(volume.shape[:axes])):
        is_cube = volume.is_chunked and at < 2 and axes > 2
        block.append(max(1, min(length, 256 if is_cube else room, room)))
        room //= block[-1]
    grid = Grid(volume.shape[:axes], block[::-1], [0] * axes, [1] * axes)
    for box in map(grid.core, range(len(grid))):
        array = volume.get(box.slices).reshape(math.prod(box.shape), -1)
        for channel, values in enumerate(array.T):
            values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
            yield channel, np.ascontiguousarray(values)


def _moments(volume: Volume, axes: int, channels: int) -> tuple[Any, Any]:
    count, mean, squares = np.zeros((3, channels))
    for at, values in _values(volume, axes):
        if values.size:
            step = values.mean(dtype=np.float64) - mean[at]
            share = values.size / (count[at] + values.size)
            squares[at] += values.var(dtype=np.float64) * values.size + step**2 * count[at] * share
            mean[at] += step * share
            count[at] += values.size
    return mean, np.sqrt(squares / np.maximum(count, 1))


def _quantiles(volume: Volume, axes: int, channels: int, shares: list[float]) -> Any:
    """As numpy.quantile gives them. Each pass through the volume finds 16 more bits of each."""
    dtype = np.dtype(np.uint8) if volume.dtype == bool else volume.dtype
    step = min(_DIGIT_BITS, 8 * dtype.itemsize)
    found = [[0] * 2 * len(shares) for _ in range(channels)]  # the leading bits of two neighbours
    places = ranks = np.zeros(0)
    for shift in reversed(range(0, 8 * dtype.itemsize, step)):
        counts = [{bits: np.zeros(1 << step, np.int64) for bits in own} for own in found]
        for at, values in _values(volume, axes):
            keys = _keys(values.view(dtype)) >> shift
            for bits, count in counts[at].items():
                own = keys[keys >> step == bits] if ranks.size else keys
                count += np.bincount((own & (1 << step) - 1).astype(np.intp), minlength=1 << step)
        if not ranks.size:
            places = np.outer([max(0, own[0].sum() - 1) for own in counts], shares)
            ranks = np.hstack([np.floor(places), np.ceil(places)]).astype(np.int64)
        for at, which in np.ndindex(ranks.shape):
            totals = np.cumsum(counts[at][found[at][which]])
            digit = min(int(np.searchsorted(totals, ranks[at, which], "right")), len(totals) - 1)
            ranks[at, which] -= totals[digit - 1] if digit else 0
            found[at][which] = found[at][which] << step | digit
    values = np.nan_to_num(_from_keys(np.array(found, f"u{dtype.itemsize}"), dtype).astype(float))
    below, above = np.hsplit(values, 2)
    return below + (above - below) * (places % 1)


def _keys(values: Any) -> Any:
    """Unsigned integers in the order of the values."""
    keys = values.view(f"u{values.itemsize}")
    sign = keys.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind == "f":
        return np.where(keys & sign, ~keys, keys | sign)
    return keys ^ sign if values.dtype.kind == "i" else keys


def _from_keys(keys: Any, dtype: Any) -> Any:
    sign = keys.dtype.type(1 << 8 * keys.itemsize - 1)
    if dtype.kind == "f":
        return np.where(keys & sign, keys ^ sign, ~keys).view(dtype)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
