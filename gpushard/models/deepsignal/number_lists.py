"""Parse comma-separated lists of numbers quickly, if nothing about the lists is unusual.

The lists are joined into one JSON array for simdjson. JSON's numbers are a subset of those that the
slower parser in `rows` accepts, so that parser remains the judge of any other text.
"""

from collections.abc import Sequence

import numpy as np

from gpushard.models.runtimes.operations import Floats

#: Follows each list, so that the lists' lengths can be checked. It is too large for float32, so it
#: cannot be confused with a valid number.
_SEPARATOR = 1e300
_SEPARATOR_TEXT = b",1e300,"
#: The number of lists that are parsed at once. Their text then stays in the CPU's cache.
_LISTS_AT_ONCE = 256


def parse(lists: list[bytes], lengths: Sequence[int]) -> list[Floats] | None:
    """Parse rows that each consist of one list for each of the `lengths`.

    Args:
        lists: The lists of the first row, then those of the second row, and so on.
        lengths: The number of values that each of a row's lists must have.

    Returns:
        For each of the `lengths`, an array with a row for each row. None if any list has another
        length, or has anything but finite numbers in JSON's notation.
    """
    try:
        import simdjson
    except ImportError:  # The library has no build for Python 3.14.
        return None
    parser = simdjson.Parser()
    ends = np.cumsum(np.add(lengths, 1)) - 1  # The position of each list's separator in its row.
    row_count = len(lists) // len(lengths)
    arrays = [np.empty((row_count, length), np.float32) for length in lengths]
    step = _LISTS_AT_ONCE // len(lengths)
    for start in range(0, row_count, step):
        part = lists[start * len(lengths) : (start + step) * len(lengths)]
        text = _SEPARATOR_TEXT.join([b"[0", *part, b"0]"])
        # JSON would accept a nested list, and would treat a tab as a space.
        if text.find(b"[", 1) >= 0 or b"\t" in text:
            return None
        try:
            values = np.frombuffer(parser.parse(text).as_buffer(of_type="d"))[2:-1]
        except (ValueError, TypeError, RuntimeError):
            return None
        if len(values) != len(part) // len(lengths) * (ends[-1] + 1):
            return None
        rows = values.reshape(-1, ends[-1] + 1)
        if (rows[:, ends] != _SEPARATOR).any():
            return None
        with np.errstate(over="ignore"):
            for array, end in zip(arrays, ends, strict=True):
                array[start : start + step] = rows[:, end - array.shape[1] : end]
    return arrays if all(np.isfinite(array).all() for array in arrays) else None
