"""Write a Python worker's lines unchanged, with a placeholder for each None."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import Error
from gpushard.formats import arrow, mixed_columns, result_rows
from gpushard.formats.arrow import Array
from gpushard.formats.format_table import Format
from gpushard.formats.text import Lines, record_blocks
from gpushard.job import ResultKind
from gpushard.job.result_details import ArrowDetails, TableForm
from gpushard.merger import text
from gpushard.merger.results import Result
from gpushard.merger.tables import byte_columns, scalar_text, stored

#: An offset beyond the end of any value in a binary column.
_PAST_THE_END = 2**31


def reject_multiline_results(results: Sequence[Result]) -> None:
    """Raise an error if some record's result would become several records in a text output."""
    for result in results:
        details = result.receipt.details
        if isinstance(details, ArrowDetails) and details.several_lines:
            raise Error(
                f"The result for {details.several_lines} has several lines. The results are kept: "
                "merge them into .parquet. For a text output, return the value in a tuple, so "
                "that it is quoted. If the lines are meant to be separate results, use --expect "
                "nonempty or --expect any."
            )


def chunks(result: Result, format: Format) -> Iterator[bytes]:
    """Yield one result as text. For a JSON Lines output, check that each line is valid JSON."""
    if result.receipt.kind == ResultKind.TEXT:
        stored_chunks = result.chunks()
        line_blocks = record_blocks(lambda _: next(stored_chunks, b""), Lines())
    else:
        line_blocks = _format_tables(result, _placeholder_for_none(format))
    for block in line_blocks:
        if format.json_rows:
            _check_json(block)
        yield block


def strip_line_ends(column: Array) -> Array:
    """Return a column of lines as binary, with one trailing line end removed from each line."""
    if mixed_columns.is_mixed(column.type):
        values = mixed_columns.original_values(column)
        lines = byte_columns.from_values(
            [None if value is None else scalar_text.encode(value) for value in values]
        )
    else:
        lines = byte_columns.from_text(column)
    without_last_byte = pc.binary_replace_slice(lines, -1, _PAST_THE_END, b"")
    return byte_columns.where(pc.ends_with(lines, "\n"), without_last_byte, lines)


def _placeholder_for_none(format: Format) -> bytes | None:
    """Return the line that is written for a result that is None.

    Return None for sequences, alignments and variants. Those formats have no empty record, so
    nothing is written.
    """
    if format.text_test or format.headed:
        return None
    if format.json_rows:
        return b"null"
    return b"" if format.delimiter == "\t" else b'""'


def _format_tables(result: Result, placeholder: bytes | None) -> Iterator[bytes]:
    """Yield the lines of a result that is stored as tables."""
    for table in stored.open_result(result, TableForm.LINES).read():
        if columns := result_rows.value_columns(table):
            lines = strip_line_ends(arrow.combine_chunks(columns[0].array))
        else:
            lines = pa.nulls(len(table), pa.binary())
        if placeholder is None:
            lines = lines.drop_null()
        else:
            lines = byte_columns.fill_nulls(lines, placeholder)
        yield byte_columns.to_lines(lines)


def _check_json(block: bytes) -> None:
    for line in block.split(b"\n"):
        if line.strip():
            text.check_json(line)
