"""Regroup Arrow tables into batches that are limited both in rows and in decoded bytes."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow, categories
from gpushard.formats.arrow import Array, DataType, NumpyArray, Table

_POINTER_BYTES = 8


def regroup(tables: Iterable[Table], size: int, max_bytes: int | None) -> Iterator[Table]:
    """Yield the same rows, in tables whose lengths are multiples of `size` wherever possible.

    A table is cut short at a change of schema, where its categories would become too many, and
    where its decoded size would exceed `max_bytes`.
    A single row may exceed `max_bytes`.
    """
    pending: list[Table] = []
    pending_rows = 0
    pending_bytes = 0
    for table in tables:
        if pending and not _can_join(pending, table):
            yield pa.concat_tables(pending)
            pending = []
            pending_rows = 0
            pending_bytes = 0
        pending.append(table)
        pending_rows += len(table)
        if max_bytes:
            pending_bytes += _decoded_bytes_upper_bound(table)
        if max_bytes and pending_bytes > max_bytes:
            *ready, remainder = _cut_by_bytes(pa.concat_tables(pending), size, max_bytes)
        elif pending_rows >= size:
            has_seam = pending_rows > len(table)
            *ready, remainder = _cut_by_rows(pa.concat_tables(pending), size, has_seam=has_seam)
        else:
            continue
        yield from ready
        pending_rows = len(remainder)
        pending = [remainder] if pending_rows else []
        pending_bytes = _decoded_bytes_upper_bound(remainder) if max_bytes and pending else 0
    if pending_rows:
        yield pa.concat_tables(pending)


def _can_join(earlier: list[Table], table: Table) -> bool:
    """Return whether tables have one schema, whose codes can number all of their categories."""
    if table.schema != earlier[0].schema:
        return False
    if not any(map(_stores_repeats_once, table.schema.types)):
        return True
    names = categories.narrow_columns(table.schema)
    return not categories.overflowing_columns(names, [pa.concat_tables([*earlier, table])])


def decoded_bytes(table: Table) -> int:
    """Estimate the size of a table after every repeated value has been expanded."""
    if any(map(_stores_repeats_once, table.schema.types)):
        return int(_table_row_bytes(table).sum())
    return int(table.nbytes)


def _decoded_bytes_upper_bound(table: Table) -> int:
    """Estimate faster than `decoded_bytes`, by counting the whole buffers behind a sliced table."""
    if any(map(_stores_repeats_once, table.schema.types)):
        return decoded_bytes(table)
    return int(table.get_total_buffer_size())


def _cut_by_rows(table: Table, size: int, *, has_seam: bool) -> list[Table]:
    """Cut a table into parts whose lengths are multiples of `size`, and a final remainder.

    `has_seam` says that the first `size` rows came from several tables, so that the caller must
    copy their part to make it contiguous. In a long table, those rows become a part of their own,
    which keeps that copy small.
    """
    end = len(table) - len(table) % size
    if has_seam and end > 2 * size:
        return [table.slice(0, size), table.slice(size, end - size), table.slice(end)]
    return [table.slice(0, end), table.slice(end)]


def _cut_by_bytes(table: Table, size: int, max_bytes: int) -> Iterator[Table]:
    """Cut a table into parts of at most `size` rows and `max_bytes`, but at least one row."""
    row_ends = np.cumsum(_table_row_bytes(table))
    start = 0
    while start < len(table):
        bytes_before = row_ends[start - 1] if start else 0
        fitting_stop = int(np.searchsorted(row_ends, bytes_before + max_bytes, side="right"))
        stop = max(start + 1, min(fitting_stop, start + size))
        yield table.slice(start, stop - start)
        start = stop


@lru_cache(256)
def _stores_repeats_once(data_type: DataType) -> bool:
    """Return whether a type contains a dictionary or a view, whose rows can share one value."""
    if pa.types.is_dictionary(data_type) or data_type in (pa.string_view(), pa.binary_view()):
        return True
    children = (data_type.field(number) for number in range(data_type.num_fields))
    return any(_stores_repeats_once(child.type) for child in children)


def _table_row_bytes(table: Table) -> NumpyArray:
    """Estimate the decoded size of each row of a table."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        start = 0
        for chunk in column.chunks:
            sizes[start : start + len(chunk)] += _row_bytes(chunk)
            start += len(chunk)
    return sizes


def _row_bytes(array: Array) -> NumpyArray:
    """Estimate the decoded size of each value of an array."""
    data_type = array.type
    if isinstance(array, pa.ExtensionArray):
        return _row_bytes(array.storage)
    if pa.types.is_dictionary(data_type) and len(array.dictionary):
        indices = arrow.to_numpy(array.indices.fill_null(0))
        return _row_bytes(array.dictionary)[indices]
    if arrow.is_text(data_type) or arrow.is_bytes(data_type):
        if data_type in (pa.string_view(), pa.binary_view()):
            array = array.cast(pa.large_binary())
        return arrow.to_numpy(pc.binary_length(array).fill_null(0)) + _POINTER_BYTES
    if pa.types.is_struct(data_type):
        return sum(map(_row_bytes, array.flatten()), np.zeros(len(array), np.int64))
    if pa.types.is_map(data_type):
        return _row_bytes(pa.ListArray.from_arrays(array.offsets, array.values))
    if arrow.is_list(data_type):
        return _list_bytes(array)
    return np.full(len(array), _fixed_bytes(data_type))


def _list_bytes(lists: Array) -> NumpyArray:
    """Estimate the decoded size of each list, as the total size of the list's items."""
    lengths = arrow.list_lengths(lists).astype(np.int64)
    item_type = lists.type.value_type
    if pa.types.is_primitive(item_type):
        return lengths * _fixed_bytes(item_type)
    bytes_before_item = np.concatenate([[0], np.cumsum(_row_bytes(lists.flatten()))])
    list_offsets = np.concatenate([[0], np.cumsum(lengths)])
    return np.asarray(np.diff(bytes_before_item[list_offsets]))


def _fixed_bytes(data_type: DataType) -> int:
    """Return the size of one value, or the size of a pointer if the type has no fixed width."""
    try:
        return max(1, int(data_type.bit_width) // 8)
    except ValueError:
        return _POINTER_BYTES
