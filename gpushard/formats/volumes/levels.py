"""Measure exact statistics of each channel of a whole volume, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpushard.formats.volumes.geometry import Grid
from gpushard.formats.volumes.volume import Volume

#: The maximum number of values that are read at once.
_BLOCK_VOXELS = 1 << 22
#: For a chunked volume with a Z axis: the maximum length of a block along Y and X.
_CHUNKED_BLOCK_SIDE = 256
#: The number of bits of each quantile that one pass through the volume determines.
_DIGIT_BITS = 16


@dataclass(frozen=True)
class Levels:
    """The offset and scale of each channel. A normalised value is `(value - offset) / scale`."""

    offset: list[float]
    scale: list[float]

    def normalise(self, array: np.ndarray) -> np.ndarray:
        """Normalise an array whose last axis is the channels, and return it as float32."""
        fits_float32 = array.dtype.itemsize <= 2 or array.dtype == np.float32
        exact_dtype = np.float32 if fits_float32 else np.float64
        normalised: np.ndarray = array.astype(exact_dtype) - np.array(self.offset, exact_dtype)
        normalised /= np.array(self.scale, exact_dtype)
        return normalised.astype(np.float32, copy=False)

    def denormalise(self, array: np.ndarray) -> np.ndarray:
        """Map a normalised array back to the original range of values."""
        scale = np.array(self.scale, np.float32)
        offset = np.array(self.offset, np.float32)
        restored: np.ndarray = array * scale + offset
        return restored


def measure(volume: Volume, axis_count: int, method: str) -> Levels:
    """Measure the levels of a volume. NaN and infinite values are ignored.

    Args:
        volume: The volume, with any channels as its last axes.
        axis_count: The number of axes before the channels.
        method: "zscore", or a low and a high percentile, as in "percentile:2,99.8".
    """
    channel_count = math.prod(volume.shape[axis_count:])
    if method == "zscore":
        offset, scale = _mean_and_deviation(volume, axis_count, channel_count)
    else:
        _, _, percentiles = method.partition(":")
        fractions = [float(percentile) / 100 for percentile in percentiles.split(",")]
        offset, high = _quantiles(volume, axis_count, channel_count, fractions).T
        scale = high - offset
    # A constant channel gets the scale 1, to avoid dividing by zero.
    return Levels(offset.tolist(), np.where(scale > 0, scale, 1.0).tolist())


def _channel_blocks(volume: Volume, axis_count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Read a volume in blocks. Yield each channel's number and finite values, for each block."""
    grid = Grid(
        volume.shape[:axis_count],
        _block_shape(volume, axis_count),
        halo=[0] * axis_count,
        align=[1] * axis_count,
    )
    for index in range(len(grid)):
        box = grid.core(index)
        voxels = volume.get(box.slices).reshape(math.prod(box.shape), -1)
        for channel, values in enumerate(voxels.T):
            if values.dtype.kind == "f":
                values = values[np.isfinite(values)]
            yield channel, np.ascontiguousarray(values)


def _block_shape(volume: Volume, axis_count: int) -> list[int]:
    """Return the shape of the blocks to read, each of at most `_BLOCK_VOXELS` values.

    The block is filled from the last axis backwards: whole rows first, and then whole planes.
    """
    channel_count = math.prod(volume.shape[axis_count:])
    voxels_left = max(1, _BLOCK_VOXELS // channel_count)
    block_shape = list(volume.shape[:axis_count])
    for axis in reversed(range(axis_count)):
        side = min(block_shape[axis], voxels_left)
        is_y_or_x = axis >= axis_count - 2
        if volume.is_chunked and axis_count > 2 and is_y_or_x:
            side = min(side, _CHUNKED_BLOCK_SIDE)  # Boxes are cheaper to read than whole planes.
        block_shape[axis] = max(1, side)
        voxels_left //= block_shape[axis]
    return block_shape


def _mean_and_deviation(
    volume: Volume, axis_count: int, channel_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and standard deviation, by combining the blocks' statistics."""
    counts = np.zeros(channel_count)
    means = np.zeros(channel_count)
    squared_deviations = np.zeros(channel_count)
    for channel, values in _channel_blocks(volume, axis_count):
        if not values.size:
            continue
        mean_difference = values.mean(dtype=np.float64) - means[channel]
        block_weight = values.size / (counts[channel] + values.size)
        within_block = values.var(dtype=np.float64) * values.size
        between_blocks = mean_difference**2 * counts[channel] * block_weight
        squared_deviations[channel] += within_block + between_blocks
        means[channel] += mean_difference * block_weight
        counts[channel] += values.size
    return means, np.sqrt(squared_deviations / np.maximum(counts, 1))


def _quantiles(
    volume: Volume, axis_count: int, channel_count: int, fractions: list[float]
) -> np.ndarray:
    """Return the same quantiles as `numpy.quantile`, with one row for each channel.

    A quantile is interpolated between the two values at neighbouring ranks. Those values are found
    by radix selection. Every value is mapped to an unsigned sort key, and each pass through the
    volume determines the next digit of the wanted keys from a histogram.
    """
    dtype = np.dtype(np.uint8) if volume.dtype == bool else volume.dtype
    key_bits = 8 * dtype.itemsize
    digit_bits = min(_DIGIT_BITS, key_bits)
    # Each quantile needs two keys: its lower and its upper neighbour. `prefixes[channel]` holds the
    # known leading digits of each key, with all of the lower neighbours first.
    prefixes = [[0] * (2 * len(fractions)) for _ in range(channel_count)]
    first_shift = key_bits - digit_bits
    histograms = _count_digits(volume, axis_count, dtype, prefixes, first_shift, digit_bits)

    # No digit is known yet, so the only prefix is 0, and its histogram counts every value.
    last_ranks = [max(0, by_prefix[0].sum() - 1) for by_prefix in histograms]
    exact_ranks = np.outer(last_ranks, fractions)
    ranks = np.hstack([np.floor(exact_ranks), np.ceil(exact_ranks)]).astype(np.int64)

    for shift in range(first_shift, -1, -digit_bits):
        if shift < first_shift:
            histograms = _count_digits(volume, axis_count, dtype, prefixes, shift, digit_bits)
        for channel, neighbour in np.ndindex(ranks.shape):
            prefix = prefixes[channel][neighbour]
            histogram = histograms[channel][prefix]
            digit, rank = _select_digit(histogram, int(ranks[channel, neighbour]))
            prefixes[channel][neighbour] = (prefix << digit_bits) | digit
            ranks[channel, neighbour] = rank

    keys = np.array(prefixes, f"u{dtype.itemsize}")
    values = np.nan_to_num(_from_sort_keys(keys, dtype).astype(float))
    lower, upper = np.hsplit(values, 2)
    quantiles: np.ndarray = lower + (upper - lower) * (exact_ranks % 1)
    return quantiles


def _count_digits(
    volume: Volume,
    axis_count: int,
    dtype: np.dtype,
    prefixes: list[list[int]],
    shift: int,
    digit_bits: int,
) -> list[dict[int, np.ndarray]]:
    """Count the values of the digit that begins at bit `shift` of the sort keys.

    Return, for each channel and each of its `prefixes`, a histogram of the keys with that prefix.
    """
    radix = 1 << digit_bits
    is_leading_digit = shift + digit_bits == 8 * dtype.itemsize
    histograms = [
        {prefix: np.zeros(radix, np.int64) for prefix in channel_prefixes}
        for channel_prefixes in prefixes
    ]
    for channel, values in _channel_blocks(volume, axis_count):
        keys = _to_sort_keys(values.view(dtype)) >> shift
        for prefix, histogram in histograms[channel].items():
            matching_keys = keys if is_leading_digit else keys[(keys >> digit_bits) == prefix]
            digits = (matching_keys & (radix - 1)).astype(np.intp)
            histogram += np.bincount(digits, minlength=radix)
    return histograms


def _select_digit(histogram: np.ndarray, rank: int) -> tuple[int, int]:
    """Return the digit of the key at `rank`, and that key's rank among the keys with the digit."""
    cumulative_counts = np.cumsum(histogram)
    digit = min(int(np.searchsorted(cumulative_counts, rank, "right")), len(histogram) - 1)
    keys_before = cumulative_counts[digit - 1] if digit else 0
    return digit, rank - keys_before


def _to_sort_keys(values: np.ndarray) -> np.ndarray:
    """Map values to unsigned integers of the same width that sort in the same order."""
    bits = values.view(f"u{values.itemsize}")
    sign_bit = _sign_bit(bits.dtype)
    if values.dtype.kind == "f":
        keys = np.where(bits & sign_bit, ~bits, bits | sign_bit)
    elif values.dtype.kind == "i":
        keys = bits ^ sign_bit
    else:
        keys = bits
    return keys


def _from_sort_keys(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Invert `_to_sort_keys`."""
    sign_bit = _sign_bit(keys.dtype)
    if dtype.kind == "f":
        bits = np.where(keys & sign_bit, keys ^ sign_bit, ~keys)
    elif dtype.kind == "i":
        bits = keys ^ sign_bit
    else:
        bits = keys
    return bits.view(dtype)


def _sign_bit(dtype: np.dtype) -> np.unsignedinteger:
    """Return the value of an unsigned dtype in which only the highest bit is set."""
    sign_bit: np.unsignedinteger = dtype.type(1 << (8 * dtype.itemsize - 1))
    return sign_bit
