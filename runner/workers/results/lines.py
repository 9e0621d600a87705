"""Handle a Python worker's results that are lines of text, or that repeat a line of the input."""

from collections.abc import Sequence
from typing import TypeGuard

from gpushard.interfaces.source import Source

_BYTE_ORDER_MARK = "\ufeff"


def plain_text(results: Sequence[object]) -> bytes | None:
    """Return the results as UTF-8 lines, or None if that would alter any result."""
    if not _are_strings(results):
        return None
    text = "\n".join([*results, ""])
    has_inner_newline = text.count("\n") != len(results)
    # The merge would drop a byte order mark at the start of the text.
    if has_inner_newline or text.startswith(_BYTE_ORDER_MARK):
        return None
    try:
        return text.encode()
    except UnicodeEncodeError:
        return None


def _are_strings(results: Sequence[object]) -> TypeGuard[Sequence[str]]:
    return all(type(result) is str for result in results)


def find_multiline_result(results: Sequence[object], source: Source) -> int | None:
    """Return the index of the first result that would become several records in a text output.

    Return None if there is no such result. A newline does not start another record if it is inside
    the quotes of CSV, or inside a record of FASTA or FASTQ.
    """
    for index, result in enumerate(results):
        if type(result) is str:
            result = result.encode(errors="replace")
        if type(result) is bytes and b"\n" in result.removesuffix(b"\n"):
            text = result.removesuffix(b"\n") + b"\n"
            framing = source.output_framing(0, text)
            if not framing.multiline or len(framing.split(text)) != 1:
                return index
    return None


def split_echoed_records(results: Sequence[object], records: Sequence[object]) -> Sequence[object]:
    """Where a result contains its own TSV record, replace that item with the record's cells.

    For example, the result `(line, score)` becomes the line's cells followed by the score.
    """
    from gpushard.formats.result_rows import VerbatimCell

    expanded = list(results)
    for index, (result, record) in enumerate(zip(results, records, strict=False)):
        if type(record) is not str or "\t" not in record or "\n" in record:
            continue
        if not (type(result) is tuple or type(result) is list):
            continue
        item_is_record = [type(item) is str and item == record for item in result]
        if not any(item_is_record):
            continue
        cells: list[object] = []
        for item, is_record in zip(result, item_is_record, strict=True):
            if is_record:
                cells += map(VerbatimCell, record.split("\t"))
            else:
                cells.append(item)
        expanded[index] = tuple(cells)
    return expanded
