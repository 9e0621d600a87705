"""Give the tables of all results one schema, without changing a value."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from gpushard.formats import arrow, mixed_columns, pandas_index, result_rows, result_tables
from gpushard.formats.arrow import DataType, Schema, Table
from gpushard.formats.result_tables import KEPT, ValueSource
from gpushard.merger.tables import column_types, named_rows
from gpushard.merger.tables.column_types import ColumnSurvey, TypePolicy
from gpushard.merger.tables.stored import StoredTables


@dataclass(frozen=True)
class UnifiedTables:
    """The output's rows, which can be read several times."""

    schema: Schema
    parts: Sequence[StoredTables]
    names: Mapping[str, str]  # each column's name in the output, by its stored name

    def read(self) -> Iterator[Table]:
        fields = list(self.schema)
        for table in (table for part in self.parts for table in part.read() if len(table)):
            present = _by_final_name(table, self.names)
            absent = pa.nulls(len(table))
            columns = [
                column_types.converted(present.get(field.name, absent), field.type)
                for field in fields
            ]
            yield pa.Table.from_arrays(columns, schema=self.schema) if fields else table


def unified(parts: Sequence[StoredTables], policy: TypePolicy) -> UnifiedTables:
    _check_same_columns([part for part in parts if part.described is not None])
    stored: dict[str, ColumnSurvey] = defaultdict(ColumnSurvey)
    headings: list[Schema] = []  # each table's metadata
    rows = sum(part.rows for part in parts)
    for part in [part for part in parts if part.rows] or parts:
        for schema, arrays, count in _glimpses(part):
            if rows and not count:
                continue
            headings.append(pa.schema([], schema.metadata))
            for field, array in zip(schema, arrays, strict=True):
                stored[field.name].note(part.shard, field, array, count)
    if partly := {name for name, survey in stored.items() if survey.is_partly_unchanged}:
        return unified([part.mapped(partial(_as_given, partly)) for part in parts], policy)
    names = _final_names(stored)
    surveys: dict[str, ColumnSurvey] = defaultdict(ColumnSurvey)
    for stored_name, name in names.items():
        surveys[name].absorb(stored[stored_name])
    types = _chosen_types(surveys, parts, names, policy)
    fields = [
        column_types.final_field(name, survey, types[name], policy, rows)
        for name, survey in surveys.items()
    ]
    if rows and not fields:  # a file without columns has no rows either
        fields = [pa.field(named_rows.NAME, pa.null())]
    are_files = any(part.described is not None for part in parts)
    return UnifiedTables(_with_metadata(fields, headings, are_files=are_files), parts, names)


def _as_given(names: set[str], table: Table) -> Table:
    """Give those columns the types in which the worker got them, such as times without a zone.

    The worker changed them in other batches, and a column's type must not depend on the cut.
    """
    columns = [
        result_tables.array_column(column.field.name, arrow.to_numpy(column.array), _text_or_array)
        if column.field.name in names and result_tables.marks_of(column.field).is_read
        else column
        for column in arrow.columns_of(table)
    ]
    return arrow.table_of(columns, len(table)).replace_schema_metadata(table.schema.metadata)


def _text_or_array(value: object) -> object:
    return str(value) if isinstance(value, uuid.UUID) else value


def _glimpses(part: StoredTables) -> Iterator[tuple[Schema, Sequence[arrow.Array | None], int]]:
    if part.described is not None:
        yield part.described, [None] * len(part.described), part.rows
    else:
        yield from ((table.schema, table.columns, len(table)) for table in part.read())


def _check_same_columns(files: Sequence[StoredTables]) -> None:
    """A Python worker's dict may lack a key, but a command's file that lacks a column is wrong."""
    named = [(part.shard, part.described.names) for part in files if part.rows and part.described]
    for shard, names in named[1:]:
        first_shard, first_names = named[0]
        if absent := set(first_names) - set(names):
            raise column_types.disagreement(min(absent), shard, "absent", first_shard, "present")
        if added := set(names) - set(first_names):
            raise column_types.disagreement(min(added), shard, "present", first_shard, "absent")


def _final_names(stored: Mapping[str, ColumnSurvey]) -> dict[str, str]:
    """Kept columns come first, with input_ before a name that a result has too."""
    names = {name: name for name in stored if not name.startswith(KEPT)}
    if result_rows.LONE_VALUE in names:
        first = f"{named_rows.NAME}_0"
        names[result_rows.LONE_VALUE] = first if first in names else named_rows.NAME
    # Releases before format 5 stored kept columns under their final names, without marks.
    results = {
        name
        for stored_name, name in names.items()
        if any(marks.source != ValueSource.UNMARKED for marks in stored[stored_name].marks)
    }
    kept = {name: name.removeprefix(KEPT) for name in stored if name.startswith(KEPT)}
    taken = results | set(kept.values())
    for stored_name, name in kept.items():
        if name in results:
            while kept[stored_name] in taken:
                kept[stored_name] = f"input_{kept[stored_name]}"
            taken.add(kept[stored_name])
    return kept | names


def _by_final_name(table: Table, names: Mapping[str, str]) -> dict[str, arrow.Array]:
    pairs = zip(table.column_names, table.columns, strict=True)
    return {names[name]: column for name, column in pairs}


def _chosen_types(
    surveys: Mapping[str, ColumnSurvey],
    parts: Sequence[StoredTables],
    names: Mapping[str, str],
    policy: TypePolicy,
) -> dict[str, DataType]:
    """Where a column's types differ, the results are read again to try each candidate on them."""
    candidates = {name: column_types.candidates(one, policy) for name, one in surveys.items()}
    chosen: dict[str, DataType] = {}
    undecided = list(surveys)
    while undecided:
        for name in undecided:
            if (kind := next(candidates[name], None)) is None:
                raise column_types.no_type(name, surveys[name], policy)
            chosen[name] = kind
        untried = {name: chosen[name] for name in undecided if _is_in_doubt(surveys[name])}
        undecided = _failing(untried, parts, names) if untried else []
    return chosen


def _is_in_doubt(survey: ColumnSurvey) -> bool:
    return len(survey.types) > 1 or mixed_columns.is_mixed(survey.types[0])


def _failing(
    types: Mapping[str, DataType], parts: Sequence[StoredTables], names: Mapping[str, str]
) -> list[str]:
    passing = dict(types)
    for table in (table for part in parts for table in part.read() if len(table)):
        present = _by_final_name(table, names)
        for name in passing.keys() & present.keys():
            try:
                column_types.converted(present[name], passing[name])
            except column_types.CONVERSION_ERRORS:
                del passing[name]
    return [name for name in types if name not in passing]


def _with_metadata(
    fields: Sequence[arrow.Field], headings: Sequence[Schema], *, are_files: bool
) -> Schema:
    """A command's files give the first one's metadata. An input's is kept if all parts share it."""
    found = [result_tables.file_metadata(heading) for heading in headings]
    if are_files:
        metadata = {key: value for one in reversed(found) for key, value in one.items()}
        schema = pandas_index.of_parts(pa.schema(fields, metadata), headings)
    else:
        is_shared = all(one == found[0] for one in found)
        schema = pa.schema(fields, found[0] if found and is_shared else None)
    if are_files or any(map(result_tables.wants_header, headings)):
        return schema.with_metadata((schema.metadata or {}) | result_tables.HEADER_MARK)
    return schema
