"""Read and write Parquet, a few MB at a time. This module implements `protocols.TableFormat`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpushard.base import reading
from gpushard.base.remote import files
from gpushard.base.remote.files import File
from gpushard.base.remote.streams import ReadingOrder
from gpushard.formats.arrow import Field, Schema, Table
from gpushard.formats.protocols import TableIndex

#: The decoded size that one read aims for.
_READ_BYTES = 1 << 22
#: A read is at least this large for each column, so a wide table is not read a few rows at a time.
_READ_BYTES_PER_COLUMN = 1 << 12
#: The maximum number of rows in a read, if all columns have a fixed width.
_MAX_FIXED_WIDTH_ROWS = 1 << 16
#: The maximum number of rows in a read, if any column has a variable width. This limit is lower
#: because later rows may be much larger than the measured rows.
_MAX_VARIABLE_WIDTH_ROWS = 1 << 11
#: The number of rows that are read first, to measure their decoded size.
_PROBE_ROWS = 8
_FILE_BUFFER_BYTES = 1 << 20

# A row group is written as soon as it reaches either of these sizes.
_GROUP_BYTES = 1 << 25
_GROUP_ROWS = 1 << 20
#: The number of rows that are examined to tell whether the values of a column repeat.
_REPEAT_PROBE_ROWS = 4096


def build_index(file: File) -> TableIndex:
    """Return no index, because the footer lists the row groups."""
    return ()


def describe(file: File, index: TableIndex | None = None) -> tuple[Schema, list[tuple[int, int]]]:
    """Return the file's schema, and the numbers of rows and bytes in each row group."""
    with reading(file):
        footer = _read_footer(file)
        groups = map(footer.row_group, range(footer.num_row_groups))
        with _opened(file, footer) as opened:
            schema = opened.schema_arrow
        return schema, [(group.num_rows, group.total_byte_size) for group in groups]


def read(
    file: File,
    groups: Sequence[int] | None,
    columns: Sequence[str] | None,
    index: TableIndex | None = None,
) -> Iterator[Table]:
    """Yield the selected row groups and columns as tables of a few MB. None selects all.

    Parquet stores a repeated value only once, so a row group's stored size can be far below its
    decoded size. The length of each table is therefore based on the rows that were read last.
    """
    with reading(file):
        footer = _read_footer(file)
        if groups is None:
            groups = range(footer.num_row_groups)
        order = () if isinstance(file, Path) else _chunk_ranges(footer, groups, columns)
        with _opened(file, footer, order) as opened:
            yield from _read_groups(opened, groups, columns)


def _read_groups(
    file: pq.ParquetFile, groups: Sequence[int], columns: Sequence[str] | None
) -> Iterator[Table]:
    schema = file.schema_arrow
    types = schema.types if columns is None else [schema.field(name).type for name in columns]
    read_bytes = max(_READ_BYTES, _READ_BYTES_PER_COLUMN * len(types))
    is_fixed_width = all(map(pa.types.is_primitive, types))
    max_rows = _MAX_FIXED_WIDTH_ROWS if is_fixed_width else _MAX_VARIABLE_WIDTH_ROWS
    last_batch = None
    for number in groups:
        group = file.metadata.row_group(number)
        if not group.num_rows:
            continue
        if is_fixed_width:
            decoded_row_bytes = sum(data_type.bit_width for data_type in types) / 8
        else:
            if last_batch is None:
                last_batch = next(
                    file.iter_batches(_PROBE_ROWS, [number], columns, use_threads=False)
                )
            decoded_row_bytes = last_batch.get_total_buffer_size() / len(last_batch)
        stored_row_bytes = group.total_byte_size / group.num_rows
        row_bytes = max(stored_row_bytes, decoded_row_bytes) or 1
        batch_rows = min(max_rows, 1 + int(read_bytes / row_bytes))
        for batch in file.iter_batches(batch_rows, [number], columns, use_threads=False):
            last_batch = batch
            yield pa.Table.from_batches([batch])


@contextmanager
def _opened(
    file: File, footer: pq.FileMetaData, order: ReadingOrder = ()
) -> Iterator[pq.ParquetFile]:
    with (
        _source(file, order) as source,
        pq.ParquetFile(
            source,
            metadata=footer,
            pre_buffer=False,
            buffer_size=_FILE_BUFFER_BYTES,
            page_checksum_verification=True,
        ) as opened,
    ):
        yield opened


def _source(file: File, order: ReadingOrder = ()) -> AbstractContextManager[object]:
    """Provide what pyarrow reads from. It reads a local path by itself, without Python's lock."""
    return nullcontext(file) if isinstance(file, Path) else files.open_file(file, order)


def _chunk_ranges(
    footer: pq.FileMetaData, groups: Sequence[int], columns: Sequence[str] | None
) -> ReadingOrder:
    """Return the bytes that the selected columns have in each of the row groups."""
    # The path of a nested column's part is the column's name, followed by a dot and more.
    prefixes = tuple(f"{name}." for name in columns or ())
    selected = [
        number
        for number in range(footer.num_columns)
        if columns is None or f"{footer.schema.column(number).path}.".startswith(prefixes)
    ]
    order = []
    for group in map(footer.row_group, groups):
        ranges = []
        for chunk in map(group.column, selected):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            ranges.append(range(start, start + chunk.total_compressed_size))
        order.append(ranges if group.num_rows else [])
    return order


def _read_footer(file: File) -> pq.FileMetaData:
    """Return a file's parsed footer. It is cached, as it can be large and every shard needs it."""
    if not isinstance(file, Path):
        return _read_footer_cached(file, None)
    stat = file.stat()
    return _read_footer_cached(file, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(2)
def _read_footer_cached(file: File, _local_version: object) -> pq.FileMetaData:
    """Parse a footer. The unused argument is a cache key, so a changed file is parsed again."""
    with _source(file) as source:
        return pq.read_metadata(source)


def can_hold(field: Field) -> bool:
    """Return whether Parquet can store a column of this field's type, by writing an empty table."""
    try:
        pq.write_table(pa.Table.from_batches([], pa.schema([field])), pa.BufferOutputStream())
    except (pa.ArrowException, OSError):
        return False
    return True


def write(path: Path, schema: Schema, tables: Iterable[Table]) -> None:
    """Write the tables to one file, collecting small tables into large row groups."""
    tables = iter(tables)
    first_table = next(tables, None)
    if first_table is not None:
        tables = chain([first_table], tables)
    dictionary_columns = [field.name for field in schema if _may_repeat(field, first_table)]
    with (
        open(path, "wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns) as writer,
    ):
        pending = []
        pending_bytes = 0
        pending_rows = 0
        for table in tables:
            pending.append(table)
            pending_bytes += table.nbytes
            pending_rows += len(table)
            if pending_bytes >= _GROUP_BYTES or pending_rows >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(pending), row_group_size=pending_rows)
                pending = []
                pending_bytes = 0
                pending_rows = 0
        if pending_rows:
            writer.write_table(pa.concat_tables(pending), row_group_size=pending_rows)


def _may_repeat(field: Field, first_table: Table | None) -> bool:
    """Return whether a column's values may repeat enough to be worth dictionary encoding.

    Floats and integer ids seldom repeat, so trying a dictionary for them only costs time.
    """
    if pa.types.is_floating(field.type):
        return False
    if not pa.types.is_integer(field.type):
        return True
    if first_table is None or len(first_table) < _REPEAT_PROBE_ROWS:
        return True
    probe = first_table[field.name][:_REPEAT_PROBE_ROWS]
    return len(probe.unique()) < _REPEAT_PROBE_ROWS
