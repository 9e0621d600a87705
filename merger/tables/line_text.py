"""Write a Python worker's lines as they are, with something in place of each None."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import Error
from gpushard.formats import arrow, mixed_columns, result_rows
from gpushard.formats.arrow import Array
from gpushard.formats.format_table import Format
from gpushard.formats.text import Lines, blocks
from gpushard.job import ResultKind
from gpushard.job.result_details import ArrowDetails, TableForm
from gpushard.merger import text
from gpushard.merger.results import Result
from gpushard.merger.tables import byte_columns, scalar_text, stored


def refuse_several_lines(results: Sequence[Result]) -> None:
    for result in results:
        details = result.receipt.details
        if isinstance(details, ArrowDetails) and details.several_lines:
            raise Error(
                f"The result for {details.several_lines} is several lines. The results are kept: "
                "merge them into .parquet. For a text output, return it in a tuple, to have it "
                "quoted; or if it is meant to be several results, say --expect nonempty or any."
            )


def chunks(result: Result, format: Format) -> Iterator[bytes]:
    """Yield one result as text. For JSON Lines, each line is checked."""
    if result.receipt.kind == ResultKind.TEXT:
        raw = result.chunks()
        lines = blocks(lambda _: next(raw, b""), Lines())
    else:
        lines = _of_tables(result, _in_place_of_none(format))
    for block in lines:
        if format.json_rows:
            _check_json(block)
        yield block


def without_ends(column: Array) -> Array:
    """Return a column of lines as binary, each without the one line end that it may have."""
    if mixed_columns.is_mixed(column.type):
        values = mixed_columns.given_values(column)
        lines = byte_columns.of_values(
            [None if value is None else scalar_text.encoded(value) for value in values]
        )
    else:
        lines = byte_columns.of_text(column)
    return byte_columns.where(pc.ends_with(lines, "\n"), _without_last_byte(lines), lines)


def _without_last_byte(lines: Array) -> Array:
    return pc.binary_replace_slice(lines, -1, 2**31, b"")


def _in_place_of_none(format: Format) -> bytes | None:
    """Sequences, alignments and variants have no empty record, so there a None is left out."""
    if format.text_test or format.headed:
        return None
    if format.json_rows:
        return b"null"
    return b"" if format.delimiter == "\t" else b'""'


def _of_tables(result: Result, none: bytes | None) -> Iterator[bytes]:
    for table in stored.opened(result, TableForm.LINES).read():
        columns = result_rows.items(table)
        if columns:
            lines = without_ends(arrow.combined(columns[0].array))
        else:
            lines = pa.nulls(len(table), pa.binary())
        lines = lines.drop_null() if none is None else byte_columns.filled(lines, none)
        yield byte_columns.as_lines(lines)


def _check_json(block: bytes) -> None:
    for line in block.split(b"\n"):
        if line.strip():
            text.check_json(line)
