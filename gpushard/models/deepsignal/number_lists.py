"""Parse comma-separated lists of numbers quickly, if nothing about the lists is unusual.

The lists are joined into one JSON array for simdjson. JSON's numbers are a subset of those that the
slower parser in `rows` accepts, so that parser remains the judge of any other text.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gpushard.models.runtimes.operations import Floats

#: Follows each list, so that the lists' lengths can be checked. It is too large for float32, so it
#: cannot be confused with a valid number.
_SEPARATOR = 1e300
_SEPARATOR_TEXT = b",1e300,"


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
    text = _SEPARATOR_TEXT.join([b"[0", *lists, b"0]"])
    # JSON would accept a nested list, and would treat a tab as a space.
    if text.find(b"[", 1) >= 0 or b"\t" in text:
        return None
    try:
        document = simdjson.Parser().parse(text)
        values = np.frombuffer(document.as_buffer(of_type="d"))[2:-1]
    except (ValueError, TypeError, RuntimeError):
        return None
    ends = list(accumulate(length + 1 for length in lengths))  # Each includes its separator.
    if len(values) * len(lengths) != len(lists) * ends[-1]:
        return None
    rows = values.reshape(-1, ends[-1])
    if (rows[:, np.subtract(ends, 1)] != _SEPARATOR).any():
        return None
    with np.errstate(over="ignore"):
        arrays = [
            rows[:, end - 1 - length : end - 1].astype(np.float32)
            for length, end in zip(lengths, ends, strict=True)
        ]
    return arrays if all(np.isfinite(array).all() for array in arrays) else None
