"""A Python worker's results that are lines of text, or that pass a line of the input on."""

from collections.abc import Sequence
from typing import Any

from gpushard.interfaces.source import Source


def plain_text(results: Sequence[Any]) -> bytes | None:
    """Return the results as a text, if each is a str that one line can hold exactly."""
    if not all(type(result) is str for result in results):
        return None
    text = "\n".join([*results, ""])
    # The merge takes a byte order mark at the start of a text for no part of its first line.
    if text.count("\n") != len(results) or text.startswith("\ufeff"):
        return None
    try:
        return text.encode()
    except UnicodeEncodeError:
        return None


def first_of_several_lines(results: Sequence[Any], source: Source) -> int | None:
    """Return the position of the first result that would be several records of a text output.

    A line end is right within the quotes of CSV, and within a record of FASTA or FASTQ.
    """
    for position, result in enumerate(results):
        if type(result) is str:
            result = result.encode(errors="replace")
        if type(result) is bytes and b"\n" in result.removesuffix(b"\n"):
            text = result.removesuffix(b"\n") + b"\n"
            framing = source.output_framing(0, text)
            if not framing.multiline or len(framing.split(text)) != 1:
                return position
    return None


def with_own_cells(results: Sequence[Any], records: Sequence[Any]) -> Sequence[Any]:
    """Where a tuple holds its own record of a TSV file, put that record's cells in its place."""
    from gpushard.formats.result_rows import VerbatimCell

    expanded = list(results)
    for position, (result, record) in enumerate(zip(results, records, strict=False)):
        is_row = type(record) is str and "\t" in record and "\n" not in record
        if not is_row or type(result) not in (tuple, list):
            continue
        is_own = [type(item) is str and item == record for item in result]
        if any(is_own):
            items: list[Any] = []
            for item, is_record in zip(result, is_own, strict=True):
                items += map(VerbatimCell, record.split("\t")) if is_record else [item]
            expanded[position] = tuple(items)
    return expanded
