"""Write named columns into a format that holds typed tables, such as Parquet."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow, categories, column_metadata, mixed_columns, result_tables
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.format_table import Format
from gpushard.formats.result_tables import ValueSource
from gpushard.merger import row_numbers
from gpushard.merger.results import MergeRequest
from gpushard.merger.tables import json_text, to_folder
from gpushard.merger.tables.survey import UnifiedTables


def prepare(request: MergeRequest, unified: UnifiedTables, format: Format) -> Callable[[], None]:
    """Check that the format can hold each column, and return a function that writes them."""
    assert format.table
    schema, tables = row_numbers.add_to_tables(request, unified.schema, unified.read())
    narrow_names = [] if request.is_early_check else categories.narrow_columns(unified.schema)
    overflowing = categories.overflowing_columns(narrow_names, unified.read())
    fields = [
        _file_field(
            field.with_type(categories.widened(field.type)) if field.name in overflowing else field
        )
        for field in schema
    ]
    for field in fields:
        is_loadable = not format.part_format or to_folder.is_loadable(field.type)
        can_hold = is_loadable and format.table().can_hold(field)
        if _contains_numpy_only_type(field.type) or not can_hold:
            shown_type = arrow.numpy_only_dtype(arrow.leaf_type(field.type)) or field.type
            raise UsageError(
                f"The result {field.name} is {shown_type}, which {format.name.title()} cannot "
                "hold. The results are kept: merge them into .h5 or .tsv."
            )
    file_schema = column_metadata.detach(pa.schema(fields, result_tables.file_metadata(schema)))
    file_tables = (_file_table(table, file_schema) for table in tables)
    if request.in_parts:
        return partial(to_folder.write, request, file_schema, file_tables, format)
    return partial(format.table().write, request.temp_path, file_schema, file_tables)


def _file_field(field: Field) -> Field:
    """Return a field without gpushard's marks, and with the JSON type for a mixed column."""
    data_type = pa.json_() if mixed_columns.is_mixed(field.type) else field.type
    return pa.field(
        field.name, data_type, field.nullable, result_tables.metadata_without_marks(field)
    )


def _file_table(table: Table, file_schema: Schema) -> Table:
    columns = list(map(_file_column, table.schema, table.columns))
    return pa.Table.from_arrays(columns, schema=file_schema)


def _file_column(field: Field, column: Array) -> Array:
    """Convert a mixed column to JSON, and return any other column unchanged."""
    if not mixed_columns.is_mixed(column.type):
        return column
    is_from_json = result_tables.marks_of(field).source == ValueSource.JSON
    try:
        texts = json_text.format_column(column, is_strict=not is_from_json)
    except UsageError:
        raise UsageError(
            f"The values of the result {field.name} have several types, so they must be stored as "
            "JSON. But they include infinity, which JSON cannot hold. The results are kept: merge "
            "them into .tsv."
        ) from None
    return pa.ExtensionArray.from_storage(pa.json_(), texts.cast(pa.string()))


def _contains_numpy_only_type(data_type: DataType) -> bool:
    if arrow.numpy_only_dtype(data_type):
        return True
    nested_types = (data_type.field(number).type for number in range(data_type.num_fields))
    return any(map(_contains_numpy_only_type, nested_types))
