"""Convert columns of numbers to and from text, using the spelling of NumPy and Python."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, DataType, NumpyArray

# A "plain" float is not a whole number, and has a magnitude between these two limits. Arrow formats
# such floats exactly as NumPy does, and several times faster.
_MIN_PLAIN = 1.1e-4
_MAX_PLAIN = 1e6


def format_numbers(column: Array) -> Array:
    """Format numbers as text. A float gets the shortest form that parses to the same value."""
    column = arrow.decode_dictionary(column)
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if pa.types.is_boolean(column.type):
        return pc.utf8_capitalize(column.cast(pa.string()))
    values = arrow.to_numpy(column)
    if column.type not in (pa.float32(), pa.float64()):
        return _format_with_numpy(values)
    with np.errstate(invalid="ignore"):
        # Nulls are replaced with a plain value, so that Arrow handles them and they stay null.
        magnitudes = np.abs(np.ma.filled(values, 0.5))
        is_in_range = (magnitudes > _MIN_PLAIN) & (magnitudes < _MAX_PLAIN)
        is_plain = is_in_range & (magnitudes != np.floor(magnitudes))
    text = column.cast(pa.string())
    if is_plain.all():
        return text
    replacements = _format_with_numpy(np.asarray(values)[~is_plain])
    return pc.replace_with_mask(text, arrow.from_numpy(~is_plain), replacements)


def parse_exactly(text: Array, number_type: DataType) -> Array | None:
    """Parse a text column as numbers, provided that formatting them gives the same text again.

    Return None if any value would change, such as "007", is not a number, or is NaN.
    """
    try:
        numbers = text.cast(number_type)
    except pa.ArrowInvalid:
        return None
    if format_numbers(numbers).equals(text) and arrow.first_nan(numbers) is None:
        return numbers
    return None


def _format_with_numpy(values: NumpyArray) -> Array:
    return arrow.from_numpy(values.astype("S"))
