"""Choose how to write tables, from the form of the results and the format of the output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from gpushard.formats import arrow_batches, result_tables
from gpushard.formats.arrow import Table
from gpushard.formats.format_table import Format
from gpushard.formats.result_tables import ValueSource
from gpushard.job.result_details import TableForm
from gpushard.merger import row_numbers
from gpushard.merger.results import MergeRequest, Result
from gpushard.merger.tables import (
    byte_columns,
    delimited,
    json_text,
    line_text,
    named_rows,
    row_text,
    stored,
    survey,
    to_file,
)
from gpushard.merger.tables.column_types import TypePolicy

# A table is formatted in slices, because its text takes up to twenty times as much memory. A wide
# table gets larger slices.
_SLICE_BYTES = 1 << 20
_SLICE_BYTES_PER_COLUMN = 1 << 12
#: The forms whose values have no column names.
_UNNAMED_FORMS = (TableForm.NULLS, TableForm.LINES, TableForm.ROWS)


def prepare(
    request: MergeRequest, results: Sequence[Result], form: TableForm, format: Format
) -> Iterator[bytes] | Callable[[], None]:
    """Run the checks that are possible before writing, and return a `writer_table.Writer`."""
    # Sequences, alignments and variants have no empty record to write for None.
    omits_none = bool(format.text_test or format.headed)
    are_lines = form is TableForm.LINES or (form is TableForm.NULLS and omits_none)
    if format.is_text and are_lines:
        _check_single_lines(request, results)
        return row_numbers.add_to_text(request, lambda: _line_chunks(results, format), format)
    parts = stored.open_all(results, form)
    delimiter = format.delimiter.encode()
    if form in _UNNAMED_FORMS:
        if format.is_text and not format.json_rows:
            _check_single_lines(request, results)
            return row_numbers.add_to_text(
                request, lambda: row_text.chunks(parts, delimiter), format
            )
        parts = named_rows.with_column_names(parts, keep_times=bool(format.table))
    unified = survey.unify(parts, _type_policy(format, is_command=request.text_form is None))
    if format.table:
        return to_file.prepare(request, unified, format)
    if format.arrays:
        from gpushard.merger.tables import to_arrays

        return to_arrays.prepare(request, unified, format)
    schema, tables = row_numbers.add_to_tables(request, unified.schema, unified.read())
    if format.json_rows:
        return map(_format_json_lines, _slices(tables))
    return delimited.chunks(schema, _slices(tables), delimiter)


def _type_policy(format: Format, *, is_command: bool) -> TypePolicy:
    if format.arrays:
        return TypePolicy(is_arrays=True, allows_json=False)
    if format.table:
        return TypePolicy(needs_complete_fixed_lists=True, allows_json=not is_command)
    never_widened = [ValueSource.JSON]
    if not format.json_rows:
        never_widened.append(ValueSource.CELLS)
    return TypePolicy(never_widened, allows_json=not is_command)


def _check_single_lines(request: MergeRequest, results: Sequence[Result]) -> None:
    if not request.is_for_comparing:
        line_text.reject_multiline_results(results)


def _line_chunks(results: Sequence[Result], format: Format) -> Iterator[bytes]:
    return chain.from_iterable(line_text.chunks(result, format) for result in results)


def _slices(tables: Iterable[Table]) -> Iterator[Table]:
    """Cut the tables into slices that are small enough to format at once."""
    for table in tables:
        max_bytes = max(_SLICE_BYTES, _SLICE_BYTES_PER_COLUMN * table.num_columns)
        table_bytes = arrow_batches.decoded_bytes(table) or 1
        rows_per_slice = max(1, max_bytes * len(table) // table_bytes)
        for start in range(0, len(table), rows_per_slice):
            yield table.slice(start, rows_per_slice)


def _format_json_lines(table: Table) -> bytes:
    """Format a table as JSON Lines. Values from a JSON input, including NaN, are unchanged."""
    columns = []
    for field, array in zip(table.schema, table.columns, strict=True):
        is_from_json = result_tables.marks_of(field).source == ValueSource.JSON
        columns.append(json_text.format_column(array, is_strict=not is_from_json))
    objects = json_text.format_objects(table.column_names, columns, len(table))
    return byte_columns.to_lines(objects)
