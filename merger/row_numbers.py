"""Number the rows of an output that lacks skipped records, so that none shifts silently.

The numbers are those of the input's records, from 0 and through all inputs.
"""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

from gpushard.base import UsageError, console
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.formats.text import Csv, Lines, blocks
from gpushard.job import skipped
from gpushard.merger.results import Merge

_NAME = "input_row"


def check_name(output: str) -> None:
    if output.endswith("/") or format_table.for_name(PurePath(output).name) is format_table.NPY:
        raise UsageError(
            f"{output} has no place for the input's row numbers, so its rows would shift after "
            "each record that --skip-bad leaves out. Merge into a .h5, .parquet or .tsv file."
        )


def are_needed(merge: Merge) -> bool:
    """Not where results name their records, and not where they are matched to none anyway."""
    receipts = [result.receipt for result in merge.results]
    is_whole = sum(receipt.shards for receipt in receipts) == len(merge.plan.shards)
    one_each = all(one.records_in - len(one.skipped) == one.records_out for one in receipts)
    is_whole = is_whole and not merge.is_trial
    return is_whole and one_each and any(one.skipped and not one.names_records for one in receipts)


def column_name(taken: Container[str] = ()) -> str:
    name = _NAME
    while name in taken:
        name += "_"
    console.info(f"As records were left out, the output has the input's row numbers, as {name}.")
    return name


def numbers(merge: Merge) -> Iterator[int]:
    first = 0
    for receipt in (result.receipt for result in merge.results):
        missing = {skip.position for skip in skipped.among([receipt])}
        yield from (first + at for at in range(receipt.records_in) if at not in missing)
        first += receipt.records_in


def on_tables(merge: Merge, schema: Any, tables: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    import pyarrow as pa

    if not are_needed(merge):
        return schema, tables
    field, rest = pa.field(column_name(schema.names), pa.int64()), numbers(merge)
    return schema.insert(0, field), (
        table.add_column(0, field, pa.array(islice(rest, len(table)), pa.int64()))
        for table in tables
    )


def on_lines(merge: Merge, text: Callable[[], Iterator[bytes]], format: Format) -> Iterator[bytes]:
    """Sequences, alignments and variants have names or places of their own."""
    if format.text_test or format.headed or not are_needed(merge):
        return text()
    rows = sum(result.receipt.records_out for result in merge.results)
    lines = sum(chunk.count(b"\n") for chunk in text())
    return _numbered(filter(None, text()), numbers(merge), column_name(), format, lines > rows)


def _numbered(
    chunks: Iterator[bytes], rest: Iterator[int], name: str, format: Format, has_long_rows: bool
) -> Iterator[bytes]:
    # A line is a row, whatever its quotes, unless there are more lines than rows.
    framing = Csv(format.delimiter) if has_long_rows and not format.json_rows else Lines()
    for block in blocks(lambda _: next(chunks, b""), framing):
        rows = framing.split(block)
        found = list(islice(rest, len(rows)))
        if len(found) < len(rows):
            raise _uncountable()
        pairs = zip(found, rows, strict=True)
        if format.json_rows:
            yield b"".join(_json_row(name, number, row) for number, row in pairs)
        else:
            yield b"".join(b"%d%b%b" % (n, format.delimiter.encode(), row) for n, row in pairs)
    if next(rest, None) is not None:
        raise _uncountable()


def _json_row(name: str, number: int, row: bytes) -> bytes:
    key, value = json.dumps(name).encode(), row.strip() or b"null"
    if value.startswith(b"{") and value[1:].strip() != b"}" and key not in value:
        return b"{%b: %d, %b\n" % (key, number, value[1:])
    return b'{%b: %d, "output": %b}\n' % (key, number, value)


def _uncountable() -> UsageError:
    return UsageError(
        "Records were left out, and the results are not one row for each of the others, so they "
        "cannot be numbered. They are kept: merge them into .parquet."
    )
