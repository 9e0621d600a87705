"""The comments and header of a text output. No line is dropped unless it surely repeats."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from gpushard.base import Error, console
from gpushard.formats import header_guess, headers
from gpushard.formats.text import BOM
from gpushard.merger.results import Merge, Result

_CHANCE = 1e-4  # below which a line's place is no accident


def united(merge: Merge, results: Sequence[Result]) -> tuple[bytes, bool]:
    """What begins the output, and whether the lines that were taken for headers are such."""
    if not results:
        return b"", False
    comments, later = _top(results[0])[0], dict[bytes, None]()
    known = set(comments.removeprefix(BOM).splitlines())
    # Each different header, and the first result that has it.
    found: dict[tuple[bytes, ...], tuple[Result, bytes]] = {}
    for result in results:
        own, header = _top(result)
        later |= dict.fromkeys(
            line
            for line in own.removeprefix(BOM).splitlines()
            if line.strip() and line not in known
        )
        if header or result.receipt.records_out:
            found.setdefault(tuple(header.removeprefix(BOM).splitlines()), (result, header))
    first, header = next(iter(found.values()), (results[0], b""))
    is_header = any(found) and _are_headers(merge, results, first, header, len(found) == 1)
    if is_header and len(found) > 1 and not merge.options.first_header:
        other, different = list(found.values())[1]
        raise headers.conflict(_name(first), header.rstrip(), _name(other), different.rstrip())
    header = header if is_header else b""
    mark = BOM if header.startswith(BOM) and (later or comments) else b""
    added = b"".join(line + b"\n" for line in later)
    top = comments + added + header.removeprefix(mark)
    return top if top.startswith(BOM) else mark + top, is_header


def warn_if_unseen(results: Sequence[Result]) -> None:
    """Say so if every result begins with the same line, which none was expected to."""
    if len(results) < 3 or results[0].receipt.records_out < 2:
        return
    openings = set()
    for result in results:
        opening, *others = islice(_lines(result), 2)
        openings.add(b"" if others == [opening] else opening)
        if len(openings) > 1:
            return
    if opening := openings.pop():
        console.warn(
            f"every shard's result begins with {console.excerpt(opening)}. If that is a header, "
            "the command may have skipped a record for it: split with --header, or use "
            "--output-header."
        )


def _are_headers(
    merge: Merge, results: Sequence[Result], first: Result, header: bytes, alike: bool
) -> bool:
    """A first line was taken for a header because the input has one. Only a count proves that."""
    options = merge.options
    if merge.header_declared or any(result.receipt.expect == "rows" for result in results):
        return True
    if options.first_header or options.keep_first_lines:
        return options.first_header
    names = {
        name.lower() for layout in merge.plan.details.get("layouts", ()) for name in layout["names"]
    }
    rows = [cells(line) for line in islice(_lines(first), 20)]
    if len(results) == 1 or (names - {""}) & {cell.lower() for cell in rows[0]}:
        return True
    if not alike:
        return False
    if header_guess.is_header(rows):
        return True
    line = header.removeprefix(BOM).rstrip(b"\r\n")
    if merge.is_trial or any(line in islice(_lines(result), 1, None) for result in results):
        return False
    if -sum(math.log(result.receipt.records_out + 1) for result in results) < math.log(_CHANCE):
        return True
    raise Error(
        f"Every shard's result begins with {console.excerpt(line)}, and nothing shows whether that "
        "is a header. The results are kept: merge with --first-header to have it once, or with "
        "--keep-first-lines if it is a result."
    )


def _top(result: Result) -> tuple[bytes, bytes]:
    """A result's comments, and the lines after them that were taken for a header."""
    if not result.receipt.header_bytes:
        return b"", b""
    with open(result.path, "rb") as file:
        comments = file.read(result.receipt.preamble_bytes)
        return comments, file.read(result.receipt.header_bytes - len(comments))


def _lines(result: Result) -> Iterator[bytes]:
    """The lines after the comments, and at least one."""
    with open(result.path, "rb") as file:
        file.seek(result.receipt.preamble_bytes)
        yield file.readline().removeprefix(BOM).rstrip(b"\r\n")
        yield from (line.rstrip(b"\r\n") for line in file)


def cells(line: bytes) -> list[str]:
    text = line[:100_000].rstrip(b"\r\n").decode(errors="replace")
    return [cell.strip('"# ') for cell in re.split("\t" if "\t" in text else "[,; ]", text)]


def _name(result: Result) -> str:
    return f"shard {result.receipt.shard}"
