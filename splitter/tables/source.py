"""Read the shards of a plan for typed tables."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpushard.base import InputError, storage
from gpushard.base.remote.files import File
from gpushard.formats import (
    arrow,
    arrow_batches,
    arrow_types,
    column_metadata,
    format_table,
    pandas_index,
    result_tables,
)
from gpushard.formats.arrow import Array, DataType, Field, NumpyArray, Schema, Table
from gpushard.formats.protocols import TableIndex
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, NamedArrays
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan
from gpushard.job.plan_details import TableDetails
from gpushard.splitter import file_sets
from gpushard.splitter.tables import schemas
from gpushard.splitter.typed_columns import TypedColumns


@dataclass
class _Cursor:
    """A reading position in an open file."""

    file: File
    #: The columns that are being read, or None for all columns.
    columns: tuple[str, ...] | None
    #: The number of the next row.
    row: int
    #: The rest of the row groups that are being read.
    tables: Iterator[Table]
    #: The row group after those.
    next_group: int
    #: The unread part of the table in which the previous shard ended.
    leftover: Table | None = None


@dataclass(frozen=True)
class _FileInfo:
    """The metadata of one file of the dataset."""

    stored_schema: Schema
    #: The stored schema with the dataset's common types, followed by the partition columns.
    schema: Schema
    #: The row at which each row group begins, followed by the number of rows.
    group_edges: Sequence[int]
    index: TableIndex


class TableSource(Source):
    """The source for typed tables. A command gets each shard as a file in the same format."""

    streams = False
    is_columnar = True

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(TableDetails)
        format = format_table.find_by_name(self._details.format)
        assert format and format.table
        self._suffix = format.suffixes[0]
        self._format = format.table()
        self._cursor: _Cursor | None = None
        # Only the latest file is cached, because there may be thousands.
        self._info_cache: dict[File, _FileInfo] = {}
        self._partition_types = _partition_types(self._details)

    def as_columns(self, *, allow_nan: bool) -> Columns:
        return _TableColumns(self, allow_nan=allow_nan)

    def batches(self, index: int, size: int) -> Iterator[Batch[NamedArrays]]:
        columns = _TableColumns(self, allow_nan=True)
        return columns.array_batches(index, size, list(columns.descriptions), ())

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        shard = self.plan.shards[index]
        schema = pandas_index.schema_for_rows(self.schema(index), shard.start, shard.stop)
        tally.records = shard.stop - shard.start

        def tables() -> Iterator[Table]:
            for table in self.tables(index, schema):
                yield table
                alive()

        self._format.write(path, schema, tables())

    def name(self, index: int) -> str:
        path = self._path(index)
        return path.name if path.suffix else path.name + self._suffix

    def new_files(self) -> list[str]:
        return file_sets.new_files(self.plan)

    def has_header_or_schema(self, index: int) -> bool:
        return self.plan.inputs[self.plan.shards[index].input].kind == "file"

    def schema(self, index: int) -> Schema:
        """Return the shard's schema, with the dataset's common types and partition columns."""
        return self._file_info(index).schema

    def tables(self, index: int, schema: Schema) -> Iterator[Table]:
        """Yield the shard's rows as tables that have the given schema.

        Each field of `schema` is a stored column, a partition column or pandas' range index.
        """
        shard = self.plan.shards[index]
        stored_names = set(self._file_info(index).stored_schema.names)
        fields = list(schema)
        names_to_read = tuple(name for name in schema.names if name in stored_names)
        reads_all = len(names_to_read) == len(stored_names)
        partition = self._details.partitions.get(str(shard.input), {})
        row = shard.start
        for table in self._read_stored(index, None if reads_all else names_to_read):
            stored_columns = dict(zip(table.column_names, table.columns, strict=True))
            columns = []
            for field in fields:
                if field.name in stored_names:
                    columns.append(self._cast(stored_columns[field.name], field, index))
                elif field.name in self._partition_types:
                    value = pa.scalar(partition.get(field.name), field.type)
                    columns.append(pa.repeat(value, len(table)))
                else:
                    columns.append(self._index_labels(index, row, row + len(table)))
            row += len(table)
            yield pa.Table.from_arrays(columns, schema=schema)

    def locate(self, index: int, rows_before: int, position: int) -> str:
        """Describe, for a message, a row of a batch that begins `rows_before` into the shard."""
        row = self.plan.shards[index].start + rows_before + position
        return f"{self._file(index)}, row {row:,} (from 0)"

    def _file_info(self, index: int) -> _FileInfo:
        file = self._file(index)
        if file not in self._info_cache:
            table_index = self._table_index(index)
            stored_schema, groups = self._format.describe(file, table_index)
            common_schema = schemas.with_common_types(stored_schema, self._details.schema)
            stored_names = set(stored_schema.names)
            partition_fields = [
                pa.field(key, data_type)
                for key, data_type in self._partition_types.items()
                if key not in stored_names
            ]
            schema = pa.schema([*common_schema, *partition_fields], common_schema.metadata)
            group_edges = [0, *accumulate(rows for rows, _ in groups)]
            self._info_cache = {file: _FileInfo(stored_schema, schema, group_edges, table_index)}
        return self._info_cache[file]

    def _file(self, index: int) -> File:
        return self.plan.inputs[self.plan.shards[index].input].file

    def _table_index(self, index: int) -> TableIndex:
        """Return the index of a shard's file. For a remote file, the split has saved it."""
        file = self._file(index)
        if isinstance(file, Path) or not self._details.indexes:
            return self._format.build_index(file)
        path = self.job.prepared(f"{self._details.indexes}/{self.plan.shards[index].input}.json")
        try:
            saved: TableIndex = storage.read_json(path)
        except (FileNotFoundError, ValueError):
            return self._format.build_index(file)
        return saved

    def _cast(self, column: Array, field: Field, index: int) -> Array:
        try:
            return arrow_types.cast(column, field.type)
        except arrow.CONVERSION_ERRORS as error:
            raise InputError(
                f"{self._file(index)}: the column {field.name} does not fit {field.type}, which "
                f"the dataset's other files need ({error})."
            ) from None

    def _index_labels(self, index: int, start: int, stop: int) -> Array:
        """Return the values of pandas' range index for the file's rows from `start` to `stop`."""
        info = self._file_info(index)
        range_index = pandas_index.named_range_index(info.stored_schema)
        if range_index is None or len(range_index[1]) != info.group_edges[-1]:
            raise InputError(f"{self._file(index)} does not have pandas' index for its rows.")
        _, all_labels = range_index
        labels = all_labels[start:stop]
        return arrow.from_numpy(np.arange(labels.start, labels.stop, labels.step))

    def _read_stored(self, index: int, columns: tuple[str, ...] | None) -> Iterator[Table]:
        """Yield the shard's rows as the file stores them. `columns` is None for all columns.

        The file is left open, because the next shard often begins where this shard ends.
        """
        shard = self.plan.shards[index]
        cursor = self._take_cursor(index, columns)
        while cursor.row < shard.stop:
            table = self._next_table(index, cursor)
            if table is None:
                raise InputError(
                    f"{cursor.file} ends at row {cursor.row:,}, before its shard does."
                )
            start = max(0, shard.start - cursor.row)
            stop = min(len(table), shard.stop - cursor.row)
            cursor.leftover = table.slice(stop) if stop < len(table) else None
            cursor.row += stop
            if start < stop:
                yield table.slice(start, stop - start)
        self._cursor = cursor

    def _next_table(self, index: int, cursor: _Cursor) -> Table | None:
        """Return the rows at the cursor. Only the shard's own row groups are ever opened."""
        if cursor.leftover is not None:
            return cursor.leftover
        table = next(cursor.tables, None)
        info = self._file_info(index)
        groups_end = bisect_left(info.group_edges, self.plan.shards[index].stop)
        if table is not None or cursor.next_group >= groups_end:
            return table
        names = None
        if cursor.columns is not None:
            # If no stored column is needed, one is still read to count the rows.
            names = list(cursor.columns) or info.stored_schema.names[:1]
        groups = range(cursor.next_group, groups_end)
        cursor.tables = self._format.read(cursor.file, groups, names, info.index)
        cursor.next_group = groups_end
        return next(cursor.tables, None)

    def _take_cursor(self, index: int, columns: tuple[str, ...] | None) -> _Cursor:
        """Return a cursor in the shard's first row group, at or before the shard's first row.

        The saved cursor is reused if possible. Either way it is cleared, so that a read that is
        abandoned halfway leaves no cursor behind.
        """
        shard = self.plan.shards[index]
        file = self._file(index)
        info = self._file_info(index)
        saved = self._cursor
        self._cursor = None
        first_group = bisect_right(info.group_edges, shard.start) - 1
        group_start = info.group_edges[first_group]
        if (
            saved
            and (saved.file, saved.columns) == (file, columns)
            and group_start <= saved.row <= shard.start
        ):
            return saved
        return _Cursor(file, columns, group_start, iter(()), first_group)


def _partition_types(details: TableDetails) -> dict[str, DataType]:
    """Return the type of each partition column. A column that has only nulls is text."""
    types = {}
    for partition in details.partitions.values():
        for key, value in partition.items():
            if value is not None or key not in types:
                types[key] = pa.int64() if isinstance(value, int) else pa.string()
    return types


class _TableColumns(TypedColumns):
    """The columns of a typed table, for a model or a Python worker."""

    def __init__(self, source: TableSource, *, allow_nan: bool) -> None:
        super().__init__(source, allow_nan=allow_nan)
        self._source = source
        # The latest schema that was used. The key is the input's number and the column names.
        self._schema_cache: dict[tuple[int, tuple[str, ...]], Schema] = {}
        self.descriptions = {
            field.name: f"{field.name} ({field.type})" for field in source.schema(0)
        }

    def has_unlisted(self, name: str) -> bool:
        """Return whether `name` is pandas' range index, which is not stored as a column."""
        range_index = pandas_index.named_range_index(self._source.schema(0))
        return range_index is not None and range_index[0] == name

    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        def to_arrays(batch: Batch[Table]) -> Batch[NamedArrays]:
            table = batch.data
            data = {name: _column_to_numpy(batch, name) for name in given}
            originals = table.select(
                [name for name in given if _needs_original(table.field(name), data[name])]
            )
            kept_table = table.select(kept) if kept else None
            return batch.with_data(data, kept=kept_table, originals=originals)

        names = list(dict.fromkeys([*given, *kept]))
        return self._converted(self.tables(index, names, size), to_arrays)

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch[Table]]:
        shard = self._source.plan.shards[index]
        key = (shard.input, tuple(names))
        if key not in self._schema_cache:
            self._schema_cache = {key: self._annotated_schema(index, names)}
        schema = self._schema_cache[key]
        if shard.is_empty:
            yield Batch(schema.empty_table(), 0, 1, partial(self._source.locate, index, 0))
            return
        tables = self._source.tables(index, schema)
        rows_done = 0
        for table in arrow_batches.regroup(tables, size, self._source.batch_bytes):
            progress = (rows_done + len(table)) / (shard.stop - shard.start)
            yield Batch(table, len(table), progress, partial(self._source.locate, index, rows_done))
            rows_done += len(table)

    def _annotated_schema(self, index: int, names: Sequence[str]) -> Schema:
        """Return the schema of the named columns, with the file's metadata attached to each."""
        schema = column_metadata.attach(self._source.schema(index))
        field_by_name = {field.name: field for field in schema}
        fields = []
        for name in names:
            # A name that is not in the schema is pandas' range index.
            field = field_by_name.get(name) or pa.field(name, pa.int64())
            fields.append(result_tables.with_marks(field, source=ValueSource.VALUES, is_read=True))
        return pa.schema(fields, schema.metadata)


def _needs_original(field: Field, array: NumpyArray) -> bool:
    """Return whether the Arrow column holds information that the NumPy array does not.

    A column with NaN also needs its original, to show that the worker did not cause the NaN.
    """
    if (
        not arrow.is_number(field.type)
        or not field.nullable
        or result_tables.metadata_without_marks(field)
    ):
        return True
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _column_to_numpy(batch: Batch[Table], name: str) -> NumpyArray:
    try:
        return arrow.to_numpy(batch.data[name])
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{batch.locate(0)}: in this row or a later one, {name} has a value that Python cannot "
            f"hold ({error}). To copy the column to the output without passing it to the worker, "
            "name it only in --keep-columns."
        ) from None
