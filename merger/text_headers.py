"""Work out the comments and the header of a text output, which together are its preamble.

A line of a result is dropped only if it is certain to repeat a line of the preamble.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from gpushard.base import Error, console
from gpushard.formats import format_table, header_guess, headers
from gpushard.formats.text import BOM, COMMENT, NUMBER
from gpushard.job import ResultKind
from gpushard.job.plan_details import PairDetails, TextDetails
from gpushard.merger import header_decision
from gpushard.merger.header_decision import Evidence, FirstLines, Verdict
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import MergeRequest, Result, ResultStart

#: How many lines of a result are examined to judge whether the first line is a header.
_PROBED_LINES = 20
#: Only this much of a line is split into cells.
_MAX_LINE_BYTES = 100_000


class _FileHead(NamedTuple):
    """The start of a text result."""

    comments: bytes
    #: The first lines after the comments, with their line ends.
    rows: list[bytes]

    @property
    def first_row(self) -> bytes:
        return self.rows[0] if self.rows else b""


def merged_preamble(request: MergeRequest, results: Sequence[Result]) -> tuple[bytes, bool]:
    """Return the output's preamble, and whether the results' possible headers really are headers.

    The preamble has the first result's comments, then any new comments of the later results, then
    the header. Raise an error if the headers conflict, unless --first-header was given.
    """
    if not results:
        return b"", False
    first_comments, _ = _read_preamble(results[0])
    first_comment_lines = set(first_comments.removeprefix(BOM).splitlines())
    later_comment_lines: dict[bytes, None] = {}  # This is used as an ordered set.
    # Maps the lines of each distinct header to the first result with that header, and to the
    # header's bytes.
    examples: dict[tuple[bytes, ...], tuple[Result, bytes]] = {}
    for result in results:
        comments, header = _read_preamble(result)
        for line in comments.removeprefix(BOM).splitlines():
            if line.strip() and line not in first_comment_lines:
                later_comment_lines[line] = None
        if header or result.start.lines_below:
            examples.setdefault(tuple(header.removeprefix(BOM).splitlines()), (result, header))
    comments = first_comments + b"".join(line + b"\n" for line in later_comment_lines)
    if not any(header_lines for header_lines in examples):
        return comments, False
    (first, header), *conflicting = examples.values()
    if not _are_headers(request, results, first, header, are_alike=not conflicting):
        return comments, False
    if conflicting and not request.options.first_header:
        other, other_header = conflicting[0]
        raise headers.conflict_error(
            _shard_name(first), header.rstrip(), _shard_name(other), other_header.rstrip()
        )
    if header.startswith(BOM):  # A byte order mark must come first, before any comments.
        return BOM + comments.removeprefix(BOM) + header.removeprefix(BOM), True
    return comments + header, True


def warn_of_repeated_first_line(results: Sequence[Result]) -> None:
    """Warn if every result begins with the same line, although no header was expected.

    There is no warning if there are very few results or lines, or if a result's second line equals
    its first.
    """
    if len(results) < 3 or results[0].start.lines_below < 2:
        return
    common_line = None
    for result in results:
        first_line, *following = islice(_lines_after_comments(result), 2)
        if common_line is None:
            common_line = first_line
        if not first_line or first_line != common_line or first_line in following:
            return
    assert common_line is not None
    console.warn(
        f"every shard's result begins with {console.excerpt(common_line)}. If that line is a "
        "header, the command may have treated each shard's first record as a header and skipped "
        "it. In that case, split with --header, or use --output-header."
    )


def with_detected_headers(files: list[Result], options: MergeOptions) -> list[Result]:
    """Look for comments and a possible header in results, using only the results themselves.

    Return the results with `detected_start` set. Return them unchanged if they are not plain
    tables, or if they have neither a possible header nor identical comments.
    """
    non_empty = [file for file in files if file.receipt.size]
    are_plain = all(not file.format and file.receipt.kind == ResultKind.TEXT for file in non_empty)
    if options.keep_first_lines or not are_plain:
        return files
    head_by_label = {file.label: _read_head(file) for file in non_empty}
    heads = list(head_by_label.values())
    if any(map(_is_sequences_or_json, heads)):
        return files
    are_evident = all(
        len(head.rows) > 1 and header_guess.is_header(list(map(_split_cells, head.rows)))
        for head in heads
    )
    distinct_first_rows = {head.first_row.removeprefix(BOM).rstrip() for head in heads}
    cells = [cell for row in distinct_first_rows for cell in _split_cells(row)]
    if len(distinct_first_rows) == 1:
        may_have_header = are_evident or not any(map(NUMBER.fullmatch, cells))
    else:
        # First rows with several cells are table headers, so their difference is a conflict. First
        # rows with one cell may be titles, which are allowed to differ.
        may_have_header = are_evident and len(cells) > len(distinct_first_rows)
    if not may_have_header and len({head.comments for head in heads}) > 1:
        return files

    def with_start(file: Result) -> Result:
        head = head_by_label.get(file.label, _FileHead(b"", []))
        preamble = head.comments + head.first_row if may_have_header else head.comments
        start = ResultStart(
            comments_end=len(head.comments),
            header_end=len(preamble),
            evidence=Evidence.EVIDENT if are_evident else Evidence.REPEATED,
            lines_below=max(0, file.receipt.records_out - preamble.count(b"\n")),
        )
        return replace(file, detected_start=start)

    return [with_start(file) for file in files]


def _are_headers(
    request: MergeRequest,
    results: Sequence[Result],
    first: Result,
    header: bytes,
    *,
    are_alike: bool,
) -> bool:
    """Return whether the possible headers are headers. Warn or raise an error if that is unclear.

    Args:
        request: The merge.
        results: All non-empty results.
        first: The first result that has any lines after its comments.
        header: The possible header of `first`.
        are_alike: Whether all results have the same possible header.
    """
    input_names: set[str] = set()
    if isinstance(request.plan.details, TextDetails | PairDetails):
        for layout in request.plan.details.layouts:
            input_names.update(name.lower() for name in layout.names if name)
    rows = [_split_cells(line) for line in islice(_lines_after_comments(first), _PROBED_LINES)]
    line = header.removeprefix(BOM).rstrip(b"\r\n")

    def recurs() -> bool:
        if request.is_early_check:  # The line may recur in results that do not exist yet.
            return True
        return any(line in islice(_lines_after_comments(result), 1, None) for result in results)

    evidence = max(result.start.evidence for result in results)
    first_lines = FirstLines(
        evidence=Evidence.DECLARED if request.header_declared else evidence,
        lines_below=[result.start.lines_below for result in results],
        are_alike=are_alike,
        has_input_name=any(cell.lower() in input_names for cell in rows[0]),
        is_above_numbers=bool(header_guess.is_header(rows)),
        has_few_names=header_guess.has_weak_evidence(rows),
        recurs=recurs,
    )
    verdict = header_decision.decide(first_lines, request.options)
    if verdict is Verdict.UNKNOWN:
        raise Error(
            f"Every shard's result begins with {console.excerpt(line)}, and it is unclear whether "
            "that line is a header. The results are kept: merge with --first-header to write the "
            "line once, or with --keep-first-lines if the line is a result."
        )
    if verdict is Verdict.PROBABLY_HEADER:
        advice = "If the line is a result, merge with --keep-first-lines."
        if evidence is Evidence.GUESSED:
            advice += " If the input has no header, split with --no-header."
        console.warn(
            f"every shard's result begins with {console.excerpt(line)}, which is treated as a "
            f"header and written once. {advice}"
        )
    return verdict is not Verdict.DATA


def _read_preamble(result: Result) -> tuple[bytes, bytes]:
    """Return a result's comments and its possible header."""
    if not result.start.header_end:
        return b"", b""
    with open(result.path, "rb") as file:
        comments = file.read(result.start.comments_end)
        return comments, file.read(result.start.header_end - len(comments))


def _read_head(result: Result) -> _FileHead:
    comments: list[bytes] = []
    with open(result.path, "rb") as file:
        for line in file:
            if not COMMENT.match(line.removeprefix(BOM)):
                return _FileHead(b"".join(comments), [line, *islice(file, _PROBED_LINES)])
            comments.append(line)
    return _FileHead(b"".join(comments), [])


def _is_sequences_or_json(head: _FileHead) -> bool:
    text = b"".join(head.rows)
    return bool(format_table.detect_in_text(text)) or text.startswith(b"{")


def _lines_after_comments(result: Result) -> Iterator[bytes]:
    """Yield the lines after the comments, without line ends. There is always at least one."""
    with open(result.path, "rb") as file:
        file.seek(result.start.comments_end)
        yield file.readline().removeprefix(BOM).rstrip(b"\r\n")
        for line in file:
            yield line.rstrip(b"\r\n")


def _split_cells(line: bytes) -> list[str]:
    """Split a line at tabs if it has any, and otherwise at commas, semicolons and spaces."""
    text = line[:_MAX_LINE_BYTES].rstrip(b"\r\n").decode(errors="replace")
    delimiter = "\t" if "\t" in text else "[,; ]"
    return [cell.strip('"# ') for cell in re.split(delimiter, text)]


def _shard_name(result: Result) -> str:
    return f"shard {result.receipt.shard}"
