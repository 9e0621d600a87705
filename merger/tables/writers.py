"""Choose how tables are written, by the results' form and the output's format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from gpushard.formats import arrow_batches, result_tables
from gpushard.formats.arrow import Table
from gpushard.formats.format_table import Format
from gpushard.formats.result_tables import ValueSource
from gpushard.job.result_details import TableForm
from gpushard.merger import row_numbers
from gpushard.merger.results import Merge, Result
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

# As text, a table takes up to twenty times as much memory.
_PIECE_BYTES = 1 << 20
_PIECE_BYTES_A_COLUMN = 1 << 12
_UNNAMED = (TableForm.NULLS, TableForm.LINES, TableForm.ROWS)


def prepare(
    merge: Merge, results: Sequence[Result], form: TableForm, format: Format
) -> Iterator[bytes] | Callable[[], None]:
    """Make the checks that can be made before writing, and return what will write."""
    has_no_empty_record = format.text_test or format.headed
    if format.is_text and (
        form is TableForm.LINES or (form is TableForm.NULLS and has_no_empty_record)
    ):
        _check_lines(merge, results)
        return row_numbers.on_lines(merge, lambda: _lines(results, format), format)
    parts = stored.all_opened(results, form)
    delimiter = format.delimiter.encode()
    if form in _UNNAMED and format.is_text and not format.json_rows:
        _check_lines(merge, results)
        return row_numbers.on_lines(merge, lambda: row_text.chunks(parts, delimiter), format)
    if form in _UNNAMED:
        parts = named_rows.named(parts, has_times=bool(format.table))
    unified = survey.unified(parts, _policy(format, is_command=merge.text_form is None))
    if format.table:
        return to_file.prepare(merge, unified, format)
    if format.arrays:
        from gpushard.merger.tables import to_arrays

        return to_arrays.prepare(merge, unified, format)
    schema, tables = row_numbers.on_tables(merge, unified.schema, unified.read())
    if format.json_rows:
        return map(_json_lines, _pieces(tables))
    return delimited.chunks(schema, _pieces(tables), delimiter)


def _policy(format: Format, *, is_command: bool) -> TypePolicy:
    if format.arrays:
        return TypePolicy(is_arrays=True, has_json=False)
    if format.table:
        return TypePolicy(needs_whole_axes=True, has_json=not is_command)
    as_given = [ValueSource.JSON] if format.json_rows else [ValueSource.JSON, ValueSource.CELLS]
    return TypePolicy(as_given, has_json=not is_command)


def _check_lines(merge: Merge, results: Sequence[Result]) -> None:
    if not merge.is_for_comparing:
        line_text.refuse_several_lines(results)


def _lines(results: Sequence[Result], format: Format) -> Iterator[bytes]:
    return chain.from_iterable(line_text.chunks(result, format) for result in results)


def _pieces(tables: Iterable[Table]) -> Iterator[Table]:
    for table in tables:
        most = max(_PIECE_BYTES, _PIECE_BYTES_A_COLUMN * table.num_columns)
        step = max(1, most * len(table) // (arrow_batches.decoded_bytes(table) or 1))
        yield from (table.slice(start, step) for start in range(0, len(table), step))


def _json_lines(table: Table) -> bytes:
    """What was read from JSON Lines is written as it was, even if that is NaN."""
    columns = [
        json_text.of_column(
            array, is_strict=result_tables.marks_of(field).source != ValueSource.JSON
        )
        for field, array in zip(table.schema, table.columns, strict=True)
    ]
    return byte_columns.as_lines(json_text.objects(table.column_names, columns, len(table)))
