"""The comments and header of a text output. No line is dropped unless it surely repeats."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from gpushard.base import Error, console
from gpushard.formats import format_table, header_guess, headers
from gpushard.formats.text import BOM, COMMENT, NUMBER
from gpushard.job import ResultKind
from gpushard.job.plan_details import PairDetails, TextDetails
from gpushard.merger import header_decision
from gpushard.merger.header_decision import Evidence, FirstLines, Verdict
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import Merge, Result, ResultStart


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
        if header or result.opening.lines_below:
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
    if len(results) < 3 or results[0].opening.lines_below < 2:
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
    """Gather what is known of the lines that may be headers, and act on the decision."""
    names: set[str] = set()
    if isinstance(merge.plan.details, TextDetails | PairDetails):
        names = {name.lower() for layout in merge.plan.details.layouts for name in layout.names}
    rows = [_cells(line) for line in islice(_lines(first), 20)]
    line = header.removeprefix(BOM).rstrip(b"\r\n")

    def recurs() -> bool:
        # A rehearsal has seen too few results to rule that out.
        return merge.is_trial or any(line in islice(_lines(one), 1, None) for one in results)

    evidence = max(result.opening.evidence for result in results)
    lines = FirstLines(
        evidence=Evidence.DECLARED if merge.header_declared else evidence,
        lines_below=[result.opening.lines_below for result in results],
        are_alike=alike,
        has_input_name=bool((names - {""}) & {cell.lower() for cell in rows[0]}),
        is_above_numbers=bool(header_guess.is_header(rows)),
        is_thin=header_guess.is_thin(rows),
        recurs=recurs,
    )
    verdict = header_decision.decide(lines, merge.options)
    if verdict is Verdict.UNKNOWN:
        raise Error(
            f"Every shard's result begins with {console.excerpt(line)}, and nothing shows whether "
            "that is a header. The results are kept: merge with --first-header to have it once, or "
            "with --keep-first-lines if it is a result."
        )
    if verdict is Verdict.PROBABLY_HEADER:
        advice = "If it is a result, merge with --keep-first-lines"
        if evidence is Evidence.GUESSED:
            advice += "; if the input has no header, split with --no-header"
        console.warn(
            f"every shard's result begins with {console.excerpt(line)}, which is taken for a "
            f"header and written once. {advice}."
        )
    return verdict is not Verdict.RESULT


def _top(result: Result) -> tuple[bytes, bytes]:
    """A result's comments, and the lines after them that were taken for a header."""
    if not result.opening.header_end:
        return b"", b""
    with open(result.path, "rb") as file:
        comments = file.read(result.opening.comments_end)
        return comments, file.read(result.opening.header_end - len(comments))


def _lines(result: Result) -> Iterator[bytes]:
    """The lines after the comments, and at least one."""
    with open(result.path, "rb") as file:
        file.seek(result.opening.comments_end)
        yield file.readline().removeprefix(BOM).rstrip(b"\r\n")
        yield from (line.rstrip(b"\r\n") for line in file)


def _cells(line: bytes) -> list[str]:
    text = line[:100_000].rstrip(b"\r\n").decode(errors="replace")
    return [cell.strip('"# ') for cell in re.split("\t" if "\t" in text else "[,; ]", text)]


def _name(result: Result) -> str:
    return f"shard {result.receipt.shard}"


def marked(files: list[Result], options: MergeOptions) -> list[Result]:
    """Mark the lines that may be a header, in results whose input does not tell."""
    filled = [file for file in files if file.receipt.size]
    are_plain = all(not file.format and file.receipt.kind == ResultKind.TEXT for file in filled)
    if options.keep_first_lines or not are_plain:
        return files
    tops = {file.label: _opening(file) for file in filled}
    heads = (b"".join(rows) for _, rows in tops.values())
    if any(format_table.of_text(head) or head.startswith(b"{") for head in heads):
        return files
    firsts = {b"".join(rows[:1]).removeprefix(BOM).rstrip() for _, rows in tops.values()}
    are_sure = all(
        len(rows) > 1 and header_guess.is_header(list(map(_cells, rows)))
        for _, rows in tops.values()
    )
    cells = [cell for line in firsts for cell in _cells(line)]
    if len(firsts) == 1:
        may_have_header = are_sure or not any(map(NUMBER.fullmatch, cells))
    else:  # the headers of tables conflict, but a title may differ
        may_have_header = are_sure and len(cells) > len(firsts)
    if not may_have_header and len({comments for comments, _ in tops.values()}) > 1:
        return files

    def mark(file: Result) -> Result:
        comments, rows = tops.get(file.label, (b"", []))
        header = b"".join(rows[:1]) * may_have_header
        opening = ResultStart(
            comments_end=len(comments),
            header_end=len(comments + header),
            evidence=Evidence.EVIDENT if are_sure else Evidence.REPEATED,
            lines_below=max(0, file.receipt.records_out - (comments + header).count(b"\n")),
        )
        return replace(file, found_opening=opening)

    return list(map(mark, files))


def _opening(file: Result) -> tuple[bytes, list[bytes]]:
    """Its leading comments, and the first lines after them."""
    comments: list[bytes] = []
    with open(file.path, "rb") as opened:
        for line in opened:
            if not COMMENT.match(line.removeprefix(BOM)):
                return b"".join(comments), [line, *islice(opened, 20)]
            comments.append(line)
    return b"".join(comments), []
