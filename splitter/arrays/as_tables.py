"""Convert a batch's arrays to Arrow columns that keep the dtypes and the datasets' attributes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpushard.base import UsageError
from gpushard.formats import arrow, column_metadata, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.python_values import UnfitValueError


def kept_table(
    arrays: Mapping[str, NumpyArray], names: Sequence[str], attributes: Mapping[str, bytes]
) -> Table | None:
    """Return the arrays that --keep-columns names as a table, or None if `names` is empty."""
    if not names:
        return None
    try:
        return arrow.build_table([_column(name, arrays[name], attributes) for name in names], 0)
    except UnfitValueError as error:
        raise UsageError(f"--keep-columns cannot carry {error}.") from None


def originals_table(
    arrays: Mapping[str, NumpyArray], attributes: Mapping[str, bytes]
) -> Table | None:
    """Return the table for `Batch.originals`, or None if no array needs an original.

    Only an array with attributes needs an original, because NumPy holds everything else.
    """
    columns = []
    for name in arrays.keys() & attributes.keys():
        with suppress(UnfitValueError):  # The worker could not return such an array either.
            columns.append(_column(name, arrays[name], attributes))
    return arrow.build_table(columns, 0) if columns else None


def _column(name: str, array: NumpyArray, attributes: Mapping[str, bytes]) -> NamedArray:
    field, column = result_tables.build_array_column(name, array)
    if name in attributes:
        field = field.with_metadata(
            field.metadata | {column_metadata.HDF5_ATTRIBUTES_KEY: attributes[name]}
        )
    return NamedArray(field, column)
