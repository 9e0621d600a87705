"""A batch's arrays as Arrow columns, with their dtypes and attributes, for passing them through."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpushard.base import UsageError
from gpushard.formats import arrow, column_metadata, result_tables
from gpushard.formats.arrow import NamedArray, NumpyArray, Table
from gpushard.formats.python_values import UnfitValueError


def kept(
    arrays: Mapping[str, NumpyArray], names: Sequence[str], attributes: Mapping[str, bytes]
) -> Table | None:
    if not names:
        return None
    try:
        return arrow.table_of([_column(name, arrays[name], attributes) for name in names], 0)
    except UnfitValueError as error:
        raise UsageError(f"--keep-columns cannot carry {error}.") from None


def originals(arrays: Mapping[str, NumpyArray], attributes: Mapping[str, bytes]) -> Table | None:
    """Only a dataset's attributes say more than the array that a worker gets."""
    columns = []
    for name in arrays.keys() & attributes.keys():
        with suppress(UnfitValueError):  # the worker could not return such an array either
            columns.append(_column(name, arrays[name], attributes))
    return arrow.table_of(columns, 0) if columns else None


def _column(name: str, array: NumpyArray, attributes: Mapping[str, bytes]) -> NamedArray:
    field, column = result_tables.array_column(name, array)
    if name in attributes:
        field = field.with_metadata(field.metadata | {column_metadata.ATTRIBUTES: attributes[name]})
    return NamedArray(field, column)
