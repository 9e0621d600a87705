"""Add the input's row numbers to the output, if --skip-bad has left out some records.

Without the numbers, every row after a skipped record would silently line up with the wrong input
record. The numbers start at 0, and continue from one input file to the next.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import TYPE_CHECKING

from gpushard.base import UsageError, console
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.formats.text import Csv, Lines, record_blocks
from gpushard.job import skipped
from gpushard.merger.results import MergeRequest

if TYPE_CHECKING:
    from gpushard.formats.arrow import Schema, Table

_COLUMN_NAME = "input_row"


def check_name(output: str) -> None:
    """Reject an output that has no room for row numbers: a folder or a .npy file."""
    if (
        output.endswith("/")
        or format_table.for_file_name(PurePath(output).name) is format_table.NPY
    ):
        raise UsageError(
            f"{output} has no place for the input's row numbers, so its rows would shift after "
            "each record that --skip-bad leaves out. Merge into a .h5, .parquet or .tsv file. For "
            "a folder of Parquet files, add --part-size."
        )


def are_needed(request: MergeRequest) -> bool:
    """Return whether the output needs row numbers.

    The numbers are needed if records were skipped, and only a result's position shows which record
    it belongs to. That is the case if each remaining record has exactly one result, and the results
    do not name their records. An early check or a partial output never gets numbers.
    """
    receipts = [result.receipt for result in request.results]
    has_all_shards = sum(receipt.shards for receipt in receipts) == len(request.plan.shards)
    if request.is_early_check or not has_all_shards:
        return False
    has_one_result_per_record = all(
        receipt.records_in - len(receipt.skipped) == receipt.records_out for receipt in receipts
    )
    return has_one_result_per_record and any(
        receipt.skipped and not receipt.names_records for receipt in receipts
    )


def add_to_tables(
    request: MergeRequest, schema: Schema, tables: Iterable[Table]
) -> tuple[Schema, Iterable[Table]]:
    """Return the schema and the tables, with a first column of row numbers if that is needed."""
    import pyarrow as pa

    if not are_needed(request):
        return schema, tables
    field = pa.field(_choose_and_announce_name(schema.names), pa.int64())
    numbers = _input_row_numbers(request)

    def with_numbers(table: Table) -> Table:
        return table.add_column(0, field, pa.array(islice(numbers, len(table)), pa.int64()))

    return schema.insert(0, field), map(with_numbers, tables)


def add_to_text(
    request: MergeRequest, read_text: Callable[[], Iterator[bytes]], format: Format
) -> Iterator[bytes]:
    """Return the text, with a number in each row if that is needed.

    `read_text` may be called twice. Sequences, alignments and variants are never numbered, because
    their records have names or positions.
    """
    if format.text_test or format.headed or not are_needed(request):
        return read_text()
    row_count = sum(result.receipt.records_out for result in request.results)
    line_count = sum(chunk.count(b"\n") for chunk in read_text())
    # Each line is a row, whatever quotes it has, unless there are more lines than rows.
    framing = Csv(format.delimiter) if line_count > row_count and not format.json_rows else Lines()
    chunks = (chunk for chunk in read_text() if chunk)
    name = _choose_and_announce_name(taken=())
    return _numbered_text(chunks, framing, _input_row_numbers(request), name, format)


def _choose_and_announce_name(taken: Container[str]) -> str:
    """Return a free name for the column of row numbers, and tell the user about the column."""
    name = _COLUMN_NAME
    while name in taken:
        name += "_"
    console.notice(
        "Some records were left out, so the output has the input's row numbers in the column "
        f"{name}."
    )
    return name


def _input_row_numbers(request: MergeRequest) -> Iterator[int]:
    """Yield the number of each input record that was not skipped."""
    records_before = 0
    for result in request.results:
        skipped_positions = {skip.position for skip in skipped.list_skips([result.receipt])}
        for position in range(result.receipt.records_in):
            if position not in skipped_positions:
                yield records_before + position
        records_before += result.receipt.records_in


def _numbered_text(
    chunks: Iterator[bytes], framing: Lines, numbers: Iterator[int], name: str, format: Format
) -> Iterator[bytes]:
    """Yield the text with numbered rows. Raise an error if rows and numbers differ in count."""
    delimiter = format.delimiter.encode()
    for block in record_blocks(lambda _: next(chunks, b""), framing):
        rows = framing.split(block)
        block_numbers = list(islice(numbers, len(rows)))
        if len(block_numbers) < len(rows):
            raise _wrong_count_error()
        numbered = zip(block_numbers, rows, strict=True)
        if format.json_rows:
            yield b"".join(_numbered_json_row(name, number, row) for number, row in numbered)
        else:
            yield b"".join(b"%d%b%b" % (number, delimiter, row) for number, row in numbered)
    if next(numbers, None) is not None:
        raise _wrong_count_error()


def _numbered_json_row(name: str, number: int, row: bytes) -> bytes:
    """Add the number as an object's first key. Wrap any other value in an object, as "output"."""
    key = json.dumps(name).encode()
    value = row.strip() or b"null"
    after_brace = value[1:]
    is_non_empty_object = value.startswith(b"{") and after_brace.strip() != b"}"
    if is_non_empty_object and key not in value:
        return b"{%b: %d, %b\n" % (key, number, after_brace)
    return b'{%b: %d, "output": %b}\n' % (key, number, value)


def _wrong_count_error() -> UsageError:
    return UsageError(
        "Some records were left out, but the output's rows cannot be numbered, because there is "
        "not exactly one row for each remaining record. The results are kept: merge them into "
        ".parquet."
    )
