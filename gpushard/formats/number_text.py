"""Spell columns of numbers as NumPy and Python do, and parse those that are spelled so."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, DataType, NumpyArray

# Between these, Arrow spells a fraction just as NumPy does, and several times faster.
_SMALLEST_PLAIN = 1.1e-4
_LARGEST_PLAIN = 1e6


def spelled(column: Array) -> Array:
    """Return numbers as text. A float takes the shortest form that reads back the same."""
    column = arrow.decoded(column)
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_boolean(column.type):
        return pc.utf8_capitalize(column.cast(pa.string()))
    values = arrow.to_numpy(column)
    if column.type not in (pa.float32(), pa.float64()):
        return _by_numpy(values)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.ma.filled(values, 0.5))
        is_plain = (sizes > _SMALLEST_PLAIN) & (sizes < _LARGEST_PLAIN) & (sizes != np.floor(sizes))
    text = column.cast(pa.string())
    if is_plain.all():
        return text
    others = _by_numpy(np.asarray(values)[~is_plain])
    return pc.replace_with_mask(text, arrow.from_numpy(~is_plain), others)


def exact_numbers(text: Array, kind: DataType) -> Array | None:
    """Parse text as that type of number, if every number would be written back as it stands."""
    try:
        numbers = text.cast(kind)
    except pa.ArrowInvalid:
        return None
    if spelled(numbers).equals(text) and arrow.first_nan(numbers) is None:
        return numbers
    return None


def _by_numpy(values: NumpyArray) -> Array:
    return arrow.from_numpy(values.astype("S"))
