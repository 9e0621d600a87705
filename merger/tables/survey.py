"""Find one schema for the tables of all results, without changing any value."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from gpushard.formats import arrow, mixed_columns, pandas_index, result_rows, result_tables
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.result_tables import KEPT_PREFIX, ValueSource
from gpushard.merger.tables import column_types
from gpushard.merger.tables.column_types import ColumnSurvey, TypePolicy
from gpushard.merger.tables.named_rows import OUTPUT_COLUMN
from gpushard.merger.tables.stored import StoredTables


@dataclass(frozen=True)
class UnifiedTables:
    """The rows of the output, which can be read several times."""

    schema: Schema
    parts: Sequence[StoredTables]
    #: Maps each column's stored name to its name in the output.
    output_names: Mapping[str, str]

    def read(self) -> Iterator[Table]:
        """Yield the tables of all results in `schema`. A column that a table lacks is null."""
        fields = list(self.schema)
        for table in _non_empty_tables(self.parts):
            present = _columns_by_output_name(table, self.output_names)
            nulls = pa.nulls(len(table))
            columns = [
                column_types.convert(present.get(field.name, nulls), field.type) for field in fields
            ]
            yield pa.Table.from_arrays(columns, schema=self.schema) if fields else table


def unify(parts: Sequence[StoredTables], policy: TypePolicy) -> UnifiedTables:
    """Choose the output's column names and types. Raise an error if the results disagree."""
    command_files = [part for part in parts if part.file_schema is not None]
    _check_same_columns(command_files)
    total_rows = sum(part.row_count for part in parts)
    by_stored_name, table_metadata = _survey_columns(parts, total_rows)
    partly_unchanged = {
        name for name, survey in by_stored_name.items() if survey.is_partly_unchanged
    }
    if partly_unchanged:
        convert = partial(_with_types_seen_by_worker, partly_unchanged)
        return unify([part.mapped(convert) for part in parts], policy)
    output_names = _choose_output_names(by_stored_name)
    surveys: dict[str, ColumnSurvey] = defaultdict(ColumnSurvey)
    for stored_name, name in output_names.items():
        surveys[name].absorb(by_stored_name[stored_name])
    types = _choose_types(surveys, parts, output_names, policy)
    fields = [
        column_types.output_field(name, survey, types[name], policy, total_rows)
        for name, survey in surveys.items()
    ]
    if total_rows and not fields:  # A file without columns could not hold any rows.
        fields = [pa.field(OUTPUT_COLUMN, pa.null())]
    schema = _schema_with_metadata(fields, table_metadata, from_command=bool(command_files))
    return UnifiedTables(schema, parts, output_names)


def _survey_columns(
    parts: Sequence[StoredTables], total_rows: int
) -> tuple[dict[str, ColumnSurvey], list[Schema]]:
    """Return a survey of each stored column, and each table's metadata as a schema without fields.

    Tables without rows are ignored, unless there are no rows at all.
    """
    surveys: dict[str, ColumnSurvey] = defaultdict(ColumnSurvey)
    table_metadata = []
    parts_with_rows = [part for part in parts if part.row_count]
    for part in parts_with_rows or parts:
        for schema, arrays, row_count in _table_summaries(part):
            if total_rows and not row_count:
                continue
            table_metadata.append(pa.schema([], schema.metadata))
            for field, array in zip(schema, arrays, strict=True):
                surveys[field.name].add(part.shard, field, array, row_count)
    return surveys, table_metadata


def _table_summaries(part: StoredTables) -> Iterator[tuple[Schema, Sequence[Array | None], int]]:
    """Yield the schema, the columns and the number of rows of each table of a result.

    A file that has its own schema is not read. It counts as one table whose columns are all None.
    """
    if part.file_schema is not None:
        yield part.file_schema, [None] * len(part.file_schema), part.row_count
        return
    for table in part.read():
        yield table.schema, table.columns, len(table)


def _non_empty_tables(parts: Sequence[StoredTables]) -> Iterator[Table]:
    for part in parts:
        for table in part.read():
            if len(table):
                yield table


def _with_types_seen_by_worker(names: set[str], table: Table) -> Table:
    """Convert unchanged columns from the input's Arrow types to the types that the worker saw.

    For example, the worker sees times without their zone. `names` are the columns that the worker
    changed in some batches but not in others. Without this conversion, their types would depend on
    how the input was cut into batches.
    """
    columns = []
    for column in arrow.columns_of(table):
        name = column.field.name
        if name in names and result_tables.marks_of(column.field).is_read:
            column = result_tables.build_array_column(
                name, arrow.to_numpy(column.array), _uuid_to_text
            )
        columns.append(column)
    return arrow.build_table(columns, len(table)).replace_schema_metadata(table.schema.metadata)


def _uuid_to_text(value: object) -> object:
    return str(value) if isinstance(value, uuid.UUID) else value


def _check_same_columns(command_files: Sequence[StoredTables]) -> None:
    """Raise an error unless all files that a command wrote have the same columns.

    A loaded worker's results are not checked, because its dicts are allowed to lack keys.
    """
    columns_by_file = [
        (file.shard, set(file.file_schema.names))
        for file in command_files
        if file.row_count and file.file_schema
    ]
    if not columns_by_file:
        return
    first_shard, first_names = columns_by_file[0]
    for shard, names in columns_by_file:
        if absent := first_names - names:
            raise column_types.disagreement_error(
                min(absent), shard, "absent", first_shard, "present"
            )
        if extra := names - first_names:
            raise column_types.disagreement_error(
                min(extra), shard, "present", first_shard, "absent"
            )


def _choose_output_names(surveys: Mapping[str, ColumnSurvey]) -> dict[str, str]:
    """Map each stored name to its name in the output, in the order of the output's columns.

    The columns of --keep-columns come first. Such a column gets the prefix `input_` if a result
    column has the same name.
    """
    result_names = {name: name for name in surveys if not name.startswith(KEPT_PREFIX)}
    if result_rows.LONE_VALUE_COLUMN in result_names:
        # If other batches have tuples, single values join the tuples' first column.
        first_item = f"{OUTPUT_COLUMN}_0"
        has_tuples = first_item in result_names
        result_names[result_rows.LONE_VALUE_COLUMN] = first_item if has_tuples else OUTPUT_COLUMN
    # Releases before format 5 stored kept columns without marks, under their output names. So an
    # unmarked column may be the kept column itself, and does not count as a clash.
    clashing = set()
    for stored_name, name in result_names.items():
        if any(marks.source != ValueSource.UNMARKED for marks in surveys[stored_name].marks):
            clashing.add(name)
    kept_names = {
        name: name.removeprefix(KEPT_PREFIX) for name in surveys if name.startswith(KEPT_PREFIX)
    }
    taken = clashing | set(kept_names.values())
    for stored_name, name in kept_names.items():
        if name in clashing:
            while name in taken:
                name = f"input_{name}"
            taken.add(name)
            kept_names[stored_name] = name
    return kept_names | result_names


def _columns_by_output_name(table: Table, output_names: Mapping[str, str]) -> dict[str, Array]:
    columns = zip(table.column_names, table.columns, strict=True)
    return {output_names[name]: column for name, column in columns}


def _choose_types(
    surveys: Mapping[str, ColumnSurvey],
    parts: Sequence[StoredTables],
    output_names: Mapping[str, str],
    policy: TypePolicy,
) -> dict[str, DataType]:
    """Return the first candidate type of each column that can hold all of the column's values.

    Each round reads the results again, and tries the next candidate of every undecided column.
    """
    candidates = {
        name: column_types.candidate_types(survey, policy) for name, survey in surveys.items()
    }
    chosen: dict[str, DataType] = {}
    undecided = list(surveys)
    while undecided:
        for name in undecided:
            data_type = next(candidates[name], None)
            if data_type is None:
                raise column_types.no_type_error(name, surveys[name], policy)
            chosen[name] = data_type
        to_try = {name: chosen[name] for name in undecided if _needs_conversion(surveys[name])}
        undecided = _failing_columns(to_try, parts, output_names) if to_try else []
    return chosen


def _needs_conversion(survey: ColumnSurvey) -> bool:
    return len(survey.types) > 1 or mixed_columns.is_mixed(survey.types[0])


def _failing_columns(
    types: Mapping[str, DataType], parts: Sequence[StoredTables], output_names: Mapping[str, str]
) -> list[str]:
    """Return the columns that have a value which cannot be converted to the type in `types`."""
    passing = dict(types)
    for table in _non_empty_tables(parts):
        present = _columns_by_output_name(table, output_names)
        for name in passing.keys() & present.keys():
            try:
                column_types.convert(present[name], passing[name])
            except column_types.CONVERSION_ERRORS:
                del passing[name]
    return [name for name in types if name not in passing]


def _schema_with_metadata(
    fields: Sequence[Field], table_metadata: Sequence[Schema], *, from_command: bool
) -> Schema:
    """Return the output's schema, with the metadata of the results.

    If a command wrote the results, each key takes its value from the first file with that key. A
    loaded worker's results carry the input's metadata, which is kept only if it is the same in all
    tables.
    """
    all_metadata = [result_tables.file_metadata(schema) for schema in table_metadata]
    if from_command:
        merged: dict[bytes, bytes] = {}
        for metadata in reversed(all_metadata):
            merged |= metadata
        schema = pandas_index.schema_for_parts(pa.schema(fields, merged), table_metadata)
    elif all_metadata and all(metadata == all_metadata[0] for metadata in all_metadata):
        schema = pa.schema(fields, all_metadata[0])
    else:
        schema = pa.schema(fields)
    if from_command or any(map(result_tables.wants_header, table_metadata)):
        return schema.with_metadata((schema.metadata or {}) | result_tables.HEADER_MARK)
    return schema
