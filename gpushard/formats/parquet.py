"""Read and write Parquet, a few MB at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpushard.base import reading
from gpushard.formats.arrow import Field, Schema, Table

_READ_BYTES = 1 << 22
_READ_BYTES_A_COLUMN = 1 << 12  # so that a wide table is not read a few rows at a time
_MOST_FIXED_ROWS = 1 << 16
_MOST_VARIABLE_ROWS = 1 << 11  # as later rows may be much larger than those that were probed
_PROBED_ROWS = 8
_GROUP_BYTES = 1 << 25
_GROUP_ROWS = 1 << 20
_TELLING_ROWS = 4096


def describe(path: Path) -> tuple[Schema, list[tuple[int, int]]]:
    with reading(path), pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return file.schema_arrow, [(group.num_rows, group.total_byte_size) for group in groups]


def read(
    path: Path, groups: Sequence[int] | None, columns: Sequence[str] | None
) -> Iterator[Table]:
    """A group's stored size says little of its decoded size, as a repeated value is stored once.

    So the number of rows in a table follows from the rows that were read last.
    """
    settings = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
    with reading(path), pq.ParquetFile(path, metadata=_footer(path), **settings) as file:
        schema = file.schema_arrow
        types = schema.types if columns is None else [schema.field(name).type for name in columns]
        most_bytes = max(_READ_BYTES, _READ_BYTES_A_COLUMN * len(types))
        is_fixed = all(map(pa.types.is_primitive, types))
        most_rows = _MOST_FIXED_ROWS if is_fixed else _MOST_VARIABLE_ROWS
        last = None
        for number in range(file.num_row_groups) if groups is None else groups:
            group = file.metadata.row_group(number)
            if not group.num_rows:
                continue
            if last is None and not is_fixed:
                last = next(file.iter_batches(_PROBED_ROWS, [number], columns, use_threads=False))
            row_bytes = group.total_byte_size / group.num_rows
            if is_fixed:
                row_bytes = max(row_bytes, sum(kind.bit_width for kind in types) / 8)
            elif last is not None:
                row_bytes = max(row_bytes, last.get_total_buffer_size() / len(last))
            rows = min(most_rows, 1 + int(most_bytes / (row_bytes or 1)))
            for last in file.iter_batches(rows, [number], columns, use_threads=False):
                yield pa.Table.from_batches([last])


def _footer(path: Path) -> pq.FileMetaData:
    status = path.stat()
    return _parsed_footer(path, status.st_size, status.st_mtime_ns)


@lru_cache(2)
def _parsed_footer(path: Path, size: int, mtime_ns: int) -> pq.FileMetaData:
    """A footer grows with the file, and each of the file's shards needs it."""
    return pq.read_metadata(path)


def can_hold(field: Field) -> bool:
    try:
        pq.write_table(pa.Table.from_batches([], pa.schema([field])), pa.BufferOutputStream())
    except (pa.ArrowException, OSError):
        return False
    return True


def write(path: Path, schema: Schema, tables: Iterable[Table]) -> None:
    tables = iter(tables)
    first = list(islice(tables, 1))
    repeating = [field.name for field in schema if _may_repeat(field, first)]
    with (
        open(path, "wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer,
    ):
        held, size, rows = [], 0, 0
        for table in chain(first, tables):
            held.append(table)
            size, rows = size + table.nbytes, rows + len(table)
            if size >= _GROUP_BYTES or rows >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(held), rows)
                held, size, rows = [], 0, 0
        if rows:
            writer.write_table(pa.concat_tables(held), rows)


def _may_repeat(field: Field, sample: list[Table]) -> bool:
    """Floats and ids seldom repeat, so trying a dictionary for them only costs time."""
    if pa.types.is_floating(field.type):
        return False
    if not pa.types.is_integer(field.type) or not sample or len(sample[0]) < _TELLING_ROWS:
        return True
    return len(sample[0][field.name][:_TELLING_ROWS].unique()) < _TELLING_ROWS
