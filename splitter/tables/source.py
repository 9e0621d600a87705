"""Read the shards of a plan for typed tables."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpushard.base import InputError
from gpushard.formats import (
    arrow,
    arrow_batches,
    arrow_types,
    column_metadata,
    format_table,
    pandas_index,
    result_tables,
)
from gpushard.formats.arrow import Array, Field, NumpyArray, Schema, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, NamedArrays
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan
from gpushard.job.plan_details import TableDetails
from gpushard.splitter.tables import datasets, schemas
from gpushard.splitter.typed_columns import TypedColumns


@dataclass
class _Cursor:
    """An open file, with the rows from `row` on still to come."""

    key: tuple[Path, tuple[str, ...] | None]
    row: int
    tables: Iterator[Table]
    rest: Table | None = None  # of the table that the last shard ended in


@dataclass(frozen=True)
class _File:
    stored: Schema
    schema: Schema  # with the dataset's common types, and the columns that its folders give it
    edges: Sequence[int]  # the row at which each group begins, and then the end


class TableSource(Source):
    streams = False
    is_columnar = True

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(TableDetails)
        self._row = format_table.named(self._details.format)
        assert self._row and self._row.table
        self._format = self._row.table()
        self._cursor: _Cursor | None = None
        self._described: dict[Path, _File] = {}
        self._added: dict[str, Any] = {}  # the columns that folders' names hold, and their types
        for key, value in chain.from_iterable(
            one.items() for one in self._details.partitions.values()
        ):
            if value is not None or key not in self._added:
                self._added[key] = pa.int64() if isinstance(value, int) else pa.string()

    def as_columns(self, *, allow_nan: bool) -> Columns:
        return _TableColumns(self, allow_nan)

    def batches(self, index: int, size: int) -> Iterator[Batch[NamedArrays]]:
        columns = _TableColumns(self, allow_nan=True)
        return columns.typed(index, size, list(columns.shown), ())

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        shard, schema = self.plan.shards[index], self.schema(index)
        schema = pandas_index.of_rows(schema, shard.start, shard.stop)
        tally.records = shard.stop - shard.start

        def tables() -> Iterator[Table]:
            for table in self.tables(index, schema):
                yield table
                alive()

        self._format.write(path, schema, tables())

    def name(self, index: int) -> str:
        assert self._row
        path = self._path(index)
        return path.name if path.suffix else path.name + self._row.suffixes[0]

    def new_files(self) -> list[str]:
        known, globs = set(self.plan.paths), self.plan.options.get("glob", ())
        folders = [Path(entry.path) for entry in self.plan.inputs if entry.kind == "folder"]
        found = (
            str(path) for folder in folders for path in datasets.files(folder, None, globs, ())
        )
        return [path for path in found if path not in known]

    def has_heading(self, index: int) -> bool:
        return self.plan.inputs[self.plan.shards[index].input].kind == "file"

    def schema(self, index: int) -> Schema:
        return self._file(index).schema

    def _file(self, index: int) -> _File:
        """Only the last file's description is held, as there may be thousands."""
        path = self._path(index)
        if path not in self._described:
            stored, groups = self._format.describe(path)
            schema, names = schemas.with_common_types(stored, self._details.schema), {*stored.names}
            added = [pa.field(key, kind) for key, kind in self._added.items() if key not in names]
            edges = [0, *accumulate(rows for rows, _ in groups)]
            self._described = {
                path: _File(stored, pa.schema([*schema, *added], schema.metadata), edges)
            }
        return self._described[path]

    def tables(self, index: int, schema: Schema) -> Iterator[Table]:
        """Yield a shard's rows, with those of its columns and in those types."""
        shard, file = self.plan.shards[index], self._file(index)
        stored, fields = set(file.stored.names), list(schema)
        wanted = tuple(name for name in schema.names if name in stored)
        partition = self._details.partitions.get(str(shard.input), {})
        row = shard.start
        for table in self._stored(index, None if len(wanted) == len(stored) else wanted):
            present = dict(zip(table.column_names, table.columns, strict=True))
            columns = []
            for field in fields:
                if field.name in stored:
                    columns.append(self._cast(present[field.name], field, index))
                elif field.name in self._added:
                    value = pa.scalar(partition.get(field.name), field.type)
                    columns.append(pa.repeat(value, len(table)))
                else:
                    columns.append(self._index_labels(index, row, row + len(table)))
            row += len(table)
            yield pa.Table.from_arrays(columns, schema=schema)

    def _cast(self, column: Array, field: Field, index: int) -> Array:
        try:
            return arrow_types.cast(column, field.type)
        except arrow.ERRORS as error:
            raise InputError(
                f"{self._path(index)}: the column {field.name} does not fit {field.type}, which "
                f"the dataset's other files need ({error})."
            ) from None

    def _index_labels(self, index: int, start: int, stop: int) -> Array:
        file = self._file(index)
        found = pandas_index.named_range(file.stored)
        if found is None or len(found[1]) != file.edges[-1]:
            raise InputError(f"{self._path(index)} does not have pandas' index for its rows.")
        labels = found[1][start:stop]
        return arrow.from_numpy(np.arange(labels.start, labels.stop, labels.step))

    def _stored(self, index: int, columns: tuple[str, ...] | None) -> Iterator[Table]:
        """The file stays open, as the next shard often goes on from where this one ends."""
        shard, path, file = self.plan.shards[index], self._path(index), self._file(index)
        cursor, self._cursor = self._cursor, None
        first = bisect_right(file.edges, shard.start) - 1
        is_near = cursor and file.edges[first] <= cursor.row <= shard.start
        if not cursor or cursor.key != (path, columns) or not is_near:
            wanted = None if columns is None else list(columns) or file.stored.names[:1]
            tables = self._format.read(path, range(first, len(file.edges) - 1), wanted)
            cursor = _Cursor((path, columns), file.edges[first], tables)
        while cursor.row < shard.stop:
            table = next(cursor.tables, None) if cursor.rest is None else cursor.rest
            if table is None:
                raise InputError(f"{path} ends at row {cursor.row:,}, before its shard does.")
            start, stop = max(0, shard.start - cursor.row), min(len(table), shard.stop - cursor.row)
            cursor.rest = table.slice(stop) if stop < len(table) else None
            cursor.row += stop
            if start < stop:
                yield table.slice(start, stop - start)
        self._cursor = cursor

    def locate(self, index: int, done: int, position: int) -> str:
        return (
            f"{self._path(index)}, row {self.plan.shards[index].start + done + position:,} (from 0)"
        )


class _TableColumns(TypedColumns):
    def __init__(self, source: TableSource, allow_nan: bool) -> None:
        super().__init__(source, allow_nan)
        self._source = source
        self._schemas: dict[tuple[int, tuple[str, ...]], Schema] = {}  # only the last that was used
        self.shown = {field.name: f"{field.name} ({field.type})" for field in source.schema(0)}

    def has_unlisted(self, name: str) -> bool:
        index = pandas_index.named_range(self._source.schema(0))
        return index is not None and index[0] == name

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        def arrays(batch: Batch[Table]) -> Batch[NamedArrays]:
            data = {name: _given(batch, name) for name in given}
            telling = [name for name in given if not _is_plain(batch.data.field(name), data[name])]
            originals = batch.data.select(telling)
            return batch.with_data(
                data, kept=batch.data.select(kept) if kept else None, originals=originals
            )

        return self._converted(self.tables(index, [*dict.fromkeys([*given, *kept])], size), arrays)

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch[Table]]:
        shard, done = self._source.plan.shards[index], 0
        key = shard.input, tuple(names)
        if key not in self._schemas:
            self._schemas = {key: self._marked(index, names)}
        tables = self._source.tables(index, self._schemas[key])
        if shard.is_empty:
            yield Batch(
                self._schemas[key].empty_table(), 0, 1, partial(self._source.locate, index, 0)
            )
            return
        for table in arrow_batches.regrouped(tables, size, self._source.batch_bytes):
            progress = (done + len(table)) / (shard.stop - shard.start)
            yield Batch(table, len(table), progress, partial(self._source.locate, index, done))
            done += len(table)

    def _marked(self, index: int, names: Sequence[str]) -> Schema:
        """Return the schema of those columns, each with all that its file says of it."""
        schema = column_metadata.attach(self._source.schema(index))
        known = {field.name: field for field in schema}
        fields = [known.get(name) or pa.field(name, pa.int64()) for name in names]
        marked = [
            result_tables.marked(field, source=ValueSource.VALUES, is_read=True) for field in fields
        ]
        return pa.schema(marked, schema.metadata)


def _is_plain(field: Field, array: NumpyArray) -> bool:
    """Whether an array says all that its column does, so that it needs no original.

    A column's own NaN is no fault of the worker's, which only its original can show.
    """
    if not arrow.is_number(field.type) or not field.nullable or result_tables.own_metadata(field):
        return False
    return array.dtype.kind != "f" or not np.isnan(array).any()


def _given(batch: Batch[Table], name: str) -> NumpyArray:
    try:
        return arrow.to_numpy(batch.data[name])
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{batch.locate(0)}: in the rows from here, {name} has a value that Python cannot hold "
            f"({error}). To carry the column past the worker, name it in --keep-columns alone."
        ) from None
