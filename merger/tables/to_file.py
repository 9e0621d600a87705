"""Write named columns into a format that holds typed tables, such as Parquet."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow, column_metadata, mixed_columns, result_tables
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.format_table import Format
from gpushard.formats.result_tables import ValueSource
from gpushard.merger import row_numbers
from gpushard.merger.results import Merge
from gpushard.merger.tables import json_text
from gpushard.merger.tables.survey import UnifiedTables


def prepare(merge: Merge, unified: UnifiedTables, format: Format) -> Callable[[], None]:
    assert format.table
    schema, tables = row_numbers.on_tables(merge, unified.schema, unified.read())
    fields = list(map(_file_field, schema))
    for field in fields:
        if _holds_numpy_only(field.type) or not format.table().can_hold(field):
            kind = arrow.numpy_only_dtype(arrow.leaf_type(field.type)) or field.type
            raise UsageError(
                f"The result {field.name} is {kind}, which {format.name.title()} cannot hold. The "
                "results are kept: merge them into .h5 or .tsv."
            )
    schema = column_metadata.detach(pa.schema(fields, result_tables.file_metadata(schema)))
    return partial(format.table().write, merge.draft, schema, map(partial(_as, schema), tables))


def _file_field(field: Field) -> Field:
    kind = pa.json_() if mixed_columns.is_mixed(field.type) else field.type
    return pa.field(field.name, kind, field.nullable, result_tables.own_metadata(field))


def _as(schema: Schema, table: Table) -> Table:
    columns = list(map(_file_column, table.schema, table.columns))
    return pa.Table.from_arrays(columns, schema=schema)


def _file_column(field: Field, column: Array) -> Array:
    if not mixed_columns.is_mixed(column.type):
        return column
    is_strict = result_tables.marks_of(field).source != ValueSource.JSON
    try:
        texts = json_text.of_column(column, is_strict=is_strict)
    except UsageError:
        raise UsageError(
            f"The values of the result {field.name} have no one type, so they must be JSON, which "
            "cannot hold their infinity. The results are kept: merge them into .tsv."
        ) from None
    return pa.ExtensionArray.from_storage(pa.json_(), texts.cast(pa.string()))


def _holds_numpy_only(kind: DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return bool(arrow.numpy_only_dtype(kind)) or any(map(_holds_numpy_only, inner))
