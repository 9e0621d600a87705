"""Read and write Parquet, a few MB at a time. This module implements `protocols.TableFormat`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpushard.base import reading
from gpushard.formats.arrow import Field, Schema, Table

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


def describe(path: Path) -> tuple[Schema, list[tuple[int, int]]]:
    """Return the file's schema, and the numbers of rows and bytes in each row group."""
    with reading(path), pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return file.schema_arrow, [(group.num_rows, group.total_byte_size) for group in groups]


def read(
    path: Path, groups: Sequence[int] | None, columns: Sequence[str] | None
) -> Iterator[Table]:
    """Yield the selected row groups and columns as tables of a few MB. None selects all.

    Parquet stores a repeated value only once, so a row group's stored size can be far below its
    decoded size. The length of each table is therefore based on the rows that were read last.
    """
    with (
        reading(path),
        pq.ParquetFile(
            path,
            metadata=_read_footer(path),
            pre_buffer=False,
            buffer_size=_FILE_BUFFER_BYTES,
            page_checksum_verification=True,
        ) as file,
    ):
        schema = file.schema_arrow
        types = schema.types if columns is None else [schema.field(name).type for name in columns]
        read_bytes = max(_READ_BYTES, _READ_BYTES_PER_COLUMN * len(types))
        is_fixed_width = all(map(pa.types.is_primitive, types))
        max_rows = _MAX_FIXED_WIDTH_ROWS if is_fixed_width else _MAX_VARIABLE_WIDTH_ROWS
        if groups is None:
            groups = range(file.num_row_groups)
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


def _read_footer(path: Path) -> pq.FileMetaData:
    """Return a file's parsed footer. It is cached, as it can be large and every shard needs it."""
    stat = path.stat()
    return _read_footer_cached(path, stat.st_size, stat.st_mtime_ns)


@lru_cache(2)
def _read_footer_cached(path: Path, _size: int, _mtime_ns: int) -> pq.FileMetaData:
    """Parse a footer. The unused arguments are cache keys, so a changed file is parsed again."""
    return pq.read_metadata(path)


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
