"""Regroup Arrow tables into batches that are limited both in rows and in decoded bytes."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.formats.arrow import Array, DataType, NumpyArray, Table

_POINTER_BYTES = 8


def regrouped(tables: Iterable[Table], size: int, most_bytes: int | None) -> Iterator[Table]:
    """Yield the same rows, in tables whose lengths are multiples of `size` wherever they can be.

    A table is shorter where it would exceed `most_bytes`, but it has at least one row.
    """
    held: list[Table] = []
    rows = held_bytes = 0
    for table in tables:
        if held and table.schema != held[0].schema:
            yield pa.concat_tables(held)
            held, rows, held_bytes = [], 0, 0
        held.append(table)
        rows += len(table)
        if most_bytes:
            held_bytes += _at_most_bytes(table)
        if most_bytes and held_bytes > most_bytes:
            *ready, rest = _cut(pa.concat_tables(held), size, most_bytes)
        elif rows >= size:
            joined, end = pa.concat_tables(held), rows - rows % size
            # The batch that spans tables goes apart, so that the rest need not be copied.
            seam = size if len(table) < rows and end > 2 * size else 0
            ready = [joined.slice(0, seam)] if seam else []
            ready.append(joined.slice(seam, end - seam))
            rest = joined.slice(end)
        else:
            continue
        yield from ready
        rows = len(rest)
        held = [rest] if rows else []
        held_bytes = _at_most_bytes(rest) if most_bytes and rows else 0
    if rows:
        yield pa.concat_tables(held)


def decoded_bytes(table: Table) -> int:
    """Return about the size of a table once each repeated value has been written out."""
    if any(map(_shares_values, table.schema.types)):
        return int(_table_row_bytes(table).sum())
    return int(table.nbytes)


def _at_most_bytes(table: Table) -> int:
    """This is quicker than `decoded_bytes`, as it counts all that a slice was cut from."""
    if any(map(_shares_values, table.schema.types)):
        return decoded_bytes(table)
    return int(table.get_total_buffer_size())


def _cut(table: Table, size: int, most_bytes: int) -> Iterator[Table]:
    ends = np.cumsum(_table_row_bytes(table))
    start = 0
    while start < len(table):
        before = ends[start - 1] if start else 0
        fitting = int(np.searchsorted(ends, before + most_bytes, side="right"))
        stop = max(start + 1, min(fitting, start + size))
        yield table.slice(start, stop - start)
        start = stop


@lru_cache(256)
def _shares_values(kind: DataType) -> bool:
    if pa.types.is_dictionary(kind) or kind in (pa.string_view(), pa.binary_view()):
        return True
    return any(_shares_values(kind.field(number).type) for number in range(kind.num_fields))


def _table_row_bytes(table: Table) -> NumpyArray:
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        start = 0
        for chunk in column.chunks:
            sizes[start : start + len(chunk)] += _row_bytes(chunk)
            start += len(chunk)
    return sizes


def _row_bytes(array: Array) -> NumpyArray:
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _row_bytes(array.storage)
    if pa.types.is_dictionary(kind) and len(array.dictionary):
        return _row_bytes(array.dictionary)[arrow.to_numpy(array.indices.fill_null(0))]
    if arrow.is_text(kind) or arrow.is_bytes(kind):
        if kind in (pa.string_view(), pa.binary_view()):
            array = array.cast(pa.large_binary())
        return arrow.to_numpy(pc.binary_length(array).fill_null(0)) + _POINTER_BYTES
    if pa.types.is_struct(kind):
        return sum(map(_row_bytes, array.flatten()), np.zeros(len(array), np.int64))
    if pa.types.is_map(kind):
        return _row_bytes(pa.ListArray.from_arrays(array.offsets, array.values))
    if arrow.is_list(kind):
        lengths = arrow.list_lengths(array).astype(np.int64)
        if pa.types.is_primitive(kind.value_type):
            return lengths * _fixed_bytes(kind.value_type)
        totals = np.concatenate([[0], np.cumsum(_row_bytes(array.flatten()))])
        return np.asarray(np.diff(totals[np.concatenate([[0], np.cumsum(lengths)])]))
    return np.full(len(array), _fixed_bytes(kind))


def _fixed_bytes(kind: DataType) -> int:
    try:
        return max(1, int(kind.bit_width) // 8)
    except ValueError:  # the type has no fixed width
        return _POINTER_BYTES
