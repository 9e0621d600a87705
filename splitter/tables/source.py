"""Read the shards of a plan for typed tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpushard.base import InputError
from gpushard.formats import arrow, kinds as formats, pandas_index
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.source import Batch, Source, Tally
from gpushard.job import Job, Plan
from gpushard.job.plan_details import TableDetails
from gpushard.splitter.tables import datasets
from gpushard.splitter.typed_columns import TypedColumns


@dataclass
class _Cursor:
    """An open file, with the rows from `row` on still to come."""

    key: tuple[Path, tuple[str, ...] | None]
    row: int
    tables: Iterator[Any]
    rest: Any = None  # of the table that the last shard ended in


class TableSource(Source):
    streams = False
    is_columnar = True

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(TableDetails)
        self._row = formats.named(self._details.format)
        assert self._row and self._row.table
        self._format = self._row.table()
        self._cursor: _Cursor | None = None
        self._added: dict[str, Any] = {}  # the columns that folders' names hold, and their types
        for key, value in chain.from_iterable(
            one.items() for one in self._details.partitions.values()
        ):
            if value is not None or key not in self._added:
                self._added[key] = pa.int64() if isinstance(value, int) else pa.string()

    def as_columns(self, *, allow_nan: bool) -> Columns:
        return _TableColumns(self, allow_nan)

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        columns = _TableColumns(self, allow_nan=True)
        return columns.typed(index, size, list(columns.shown), ())

    def stage(self, index: int, path: Path, tally: Tally, alive: Callable[[], None]) -> None:
        shard, schema = self.plan.shards[index], self.schema(index)
        schema = pandas_index.of_rows(schema, shard.start, shard.stop)
        tally.records = shard.stop - shard.start

        def tables() -> Iterator[Any]:
            for table in self.tables(index, None):
                yield arrow.conformed(table, schema)
                alive()

        self._format.write(path, schema, tables())

    def name(self, index: int) -> str:
        assert self._row
        path = self._path(index)
        return path.name if path.suffix else path.name + self._row.suffixes[0]

    def newcomers(self) -> list[str]:
        known, globs = set(self.plan.paths), self.plan.options.get("glob", ())
        folders = [Path(entry.path) for entry in self.plan.inputs if entry.kind == "folder"]
        found = (
            str(path) for folder in folders for path in datasets.files(folder, None, globs, ())
        )
        return [path for path in found if path not in known]

    def schema(self, index: int) -> Any:
        schema = self._format.describe(self._path(index))[0]
        added = [
            pa.field(key, kind) for key, kind in self._added.items() if key not in schema.names
        ]
        return pa.schema([*schema, *added], schema.metadata)

    def tables(self, index: int, columns: Sequence[str] | None) -> Iterator[Any]:
        """A shard's rows. The file stays open, as the next shard often goes on from there."""
        shard, path = self.plan.shards[index], self._path(index)
        schema, groups = self._format.describe(path)
        stored = (
            None if columns is None else tuple(name for name in columns if name in schema.names)
        )
        cursor, self._cursor = self._cursor, None
        edges = [0, *accumulate(rows for rows, _ in groups)]
        first = max(number for number, edge in enumerate(edges) if edge <= shard.start)
        if (
            not cursor
            or cursor.key != (path, stored)
            or not edges[first] <= cursor.row <= shard.start
        ):
            wanted = None if stored is None else list(stored) or schema.names[:1]
            cursor = _Cursor(
                (path, stored),
                edges[first],
                self._format.read(path, range(first, len(groups)), wanted),
            )
        values = self._details.partitions.get(str(shard.input), {})
        while cursor.row < shard.stop:
            table = next(cursor.tables, None) if cursor.rest is None else cursor.rest
            if table is None:
                raise InputError(f"{path} ends at row {cursor.row:,}, before its shard does.")
            start, stop = max(0, shard.start - cursor.row), min(len(table), shard.stop - cursor.row)
            cursor.rest = table.slice(stop) if stop < len(table) else None
            cursor.row += stop
            if start < stop:
                table = table.slice(start, stop - start)
                for key in (key for key in self._added if key not in schema.names):
                    table = table.append_column(
                        key, pa.repeat(pa.scalar(values.get(key), self._added[key]), len(table))
                    )
                yield table
        self._cursor = cursor

    def locate(self, index: int, done: int, position: int) -> str:
        return (
            f"{self._path(index)}, row {self.plan.shards[index].start + done + position:,} (from 0)"
        )


class _TableColumns(TypedColumns):
    def __init__(self, source: TableSource, allow_nan: bool) -> None:
        super().__init__(source, allow_nan)
        self._source = source
        self.shown = {field.name: f"{field.name} ({field.type})" for field in source.schema(0)}

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch]:
        shard, done = self._source.plan.shards[index], 0
        for table in arrow.regrouped(self._source.tables(index, names), size):
            progress = (done + len(table)) / (shard.stop - shard.start)
            yield Batch(table, len(table), progress, partial(self._source.locate, index, done))
            done += len(table)
