"""Write named columns into a format that holds typed tables, such as Parquet."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow, column_metadata, mixed_columns, result_tables
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.kinds import Format
from gpushard.merger import row_numbers
from gpushard.merger.results import Merge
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
    return pa.Table.from_arrays(list(map(_file_column, table.columns)), schema=schema)


def _file_column(column: Array) -> Array:
    if not mixed_columns.is_mixed(column.type):
        return column
    return pa.ExtensionArray.from_storage(pa.json_(), mixed_columns.json_texts(column))


def _holds_numpy_only(kind: DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return bool(arrow.numpy_only_dtype(kind)) or any(map(_holds_numpy_only, inner))
