"""Read and write Parquet, a few MB at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpushard.base import reading

_READ_BYTES = 1 << 22
_GROUP_BYTES = 1 << 25
_GROUP_ROWS = 1 << 20


def describe(path: Path) -> tuple[Any, list[tuple[int, int]]]:
    with reading(path), pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        return file.schema_arrow, [(group.num_rows, group.total_byte_size) for group in groups]


def read(path: Path, groups: Sequence[int] | None, columns: Sequence[str] | None) -> Iterator[Any]:
    settings = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}
    with reading(path), pq.ParquetFile(path, **settings) as file:
        for number in range(file.num_row_groups) if groups is None else groups:
            group = file.metadata.row_group(number)
            rows = min(1 << 16, 1 + _READ_BYTES * group.num_rows // (group.total_byte_size or 1))
            for batch in file.iter_batches(rows, [number], columns, use_threads=False):
                yield pa.Table.from_batches([batch])


def write(path: Path, schema: Any, tables: Iterable[Any]) -> None:
    # Floats seldom repeat, so trying a dictionary for them only costs time.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with (
        open(path, "wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer,
    ):
        held, size, rows = [], 0, 0
        for table in tables:
            held.append(table)
            size, rows = size + table.nbytes, rows + len(table)
            if size >= _GROUP_BYTES or rows >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(held), rows)
                held, size, rows = [], 0, 0
        if rows:
            writer.write_table(pa.concat_tables(held), rows)
