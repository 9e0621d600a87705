"""Write named columns as a folder of ordered parts, which all have one schema."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from gpushard.base import UsageError, storage
from gpushard.formats import arrow_batches, saved_datasets
from gpushard.formats.arrow import Schema, Table
from gpushard.formats.format_table import Format
from gpushard.formats.protocols import TableFormat
from gpushard.merger.results import MergeRequest

_DEFAULT_PART_BYTES = 512_000_000
#: Readers sort the parts by name, so all numbers must have the same number of digits.
_DIGITS = 6
#: At most this much of the first rows is written once more, to measure how well they compress.
_PROBE_BYTES = 1 << 23


def write(request: MergeRequest, schema: Schema, tables: Iterable[Table], format: Format) -> None:
    """Write the tables into a new folder, in files of about --part-size."""
    assert format.table
    folder = request.temp_path
    part_bytes = request.options.part_size or _DEFAULT_PART_BYTES
    folder.mkdir()
    suffix = (format.part_format or format).suffixes[0]
    rows = _Rows(tables)
    ratio = _measure_ratio(format.table(), folder, schema, rows, min(part_bytes, _PROBE_BYTES))
    parts: list[Path] = []
    while not parts or rows.are_left():  # Even a table without rows has a part, for its schema.
        if len(parts) == 10**_DIGITS:
            raise UsageError(f"That makes over {len(parts):,} parts. Raise --part-size.")
        path = folder / f"part-{len(parts):0{_DIGITS}}{suffix}"
        parts.append(path)
        taken_before = rows.taken_bytes
        part_tables = _until_full(rows.take(part_bytes / ratio), path, part_bytes)
        format.table().write(path, schema, part_tables)
        ratio = path.stat().st_size / max(1, rows.taken_bytes - taken_before)
    if format.part_format:
        saved_datasets.finish(folder, parts)
    elif request.has_all_shards:
        (folder / storage.SUCCESS).touch()


class _Rows:
    """The rows of some tables, which can be taken a certain number of decoded bytes at a time."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self.taken_bytes = 0
        self._tables = (table for table in tables if len(table))
        self._put_back: list[Table] = []

    def are_left(self) -> bool:
        if not self._put_back and (table := next(self._tables, None)) is not None:
            self._put_back.append(table)
        return bool(self._put_back)

    def take(self, size: float) -> Iterator[Table]:
        """Yield the next rows until they have about `size` bytes. Yield at least one row."""
        goal = self.taken_bytes + size
        while self.taken_bytes < goal and self.are_left():
            table = self._put_back.pop()
            row_bytes = max(1, arrow_batches.decoded_bytes(table)) / len(table)
            row_count = min(len(table), 1 + int((goal - self.taken_bytes) / row_bytes))
            if row_count < len(table):
                self._put_back.append(table.slice(row_count))
            self.taken_bytes += max(1, round(row_count * row_bytes))
            yield table.slice(0, row_count)

    def peek(self, size: int) -> tuple[list[Table], int]:
        """Return what `take` would yield, and its number of bytes."""
        taken_before = self.taken_bytes
        tables = list(self.take(size))
        self._put_back += reversed(tables)
        peeked_bytes = self.taken_bytes - taken_before
        self.taken_bytes = taken_before
        return tables, peeked_bytes


def _measure_ratio(
    format: TableFormat, folder: Path, schema: Schema, rows: _Rows, size: int
) -> float:
    """Return the size of the first rows in a file, divided by their decoded size."""
    tables, decoded_bytes = rows.peek(size)
    with storage.drafting(folder) as probe:
        format.write(probe, schema, tables)
        return probe.stat().st_size / max(1, decoded_bytes)


def _until_full(tables: Iterable[Table], path: Path, part_bytes: int) -> Iterator[Table]:
    """Stop early if the part has reached its size, because its rows compress less than expected."""
    for table in tables:
        yield table
        if path.exists() and path.stat().st_size >= part_bytes:
            return


def is_loadable(data_type: pa.DataType) -> bool:
    """Return whether Hugging Face's `datasets` has a feature for a type."""
    if pa.types.is_dictionary(data_type):
        return is_loadable(data_type.value_type)
    is_list = isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if (is_list and not pa.types.is_map(data_type)) or pa.types.is_struct(data_type):
        fields = map(data_type.field, range(data_type.num_fields))
        return all(is_loadable(field.type) for field in fields)
    if isinstance(data_type, pa.BaseExtensionType):
        return bool(data_type == pa.json_() or data_type.extension_name.startswith("datasets."))
    plain_types = (pa.null(), pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return bool(
        data_type in (*plain_types, pa.string_view(), pa.binary_view())
        or (pa.types.is_primitive(data_type) and not pa.types.is_interval(data_type))
        or isinstance(data_type, pa.Decimal128Type | pa.Decimal256Type)
    )
