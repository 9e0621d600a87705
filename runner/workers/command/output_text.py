"""Count the results in a command's text output, and find its leading comments and its header."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

from gpushard.base import AttemptError
from gpushard.base.console import count
from gpushard.formats.text import BOM, COMMENT, FramingError, Lines, record_blocks
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Outcome, ResultKind
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.context import Context

ADVICE = (
    "If the command does not give one result for each record, use --expect nonempty or --expect any"
)
#: How much of an output is read at a time.
BLOCK_BYTES = 1 << 16
#: The number of leading lines from which the output's kind of record is recognised.
_PROBE_LINES = 3
#: The most bytes that are read as one leading line.
_MAX_LINE_BYTES = 1 << 24
#: An error message suggests --output-header only for up to this many surplus lines.
_MAX_SUGGESTED_HEADER_LINES = 50


@dataclass
class _OutputCounts:
    """The measurements of a text output."""

    #: The size of the comments above the header.
    preamble_bytes: int = 0
    #: The size of the comments and the header together.
    header_bytes: int = 0
    header_lines: int = 0
    records: int = 0
    blank_lines: int = 0
    #: Whether the last line has a line end.
    terminated: bool = True


def examine(
    file: BinaryIO, context: Context, shard: int, expect: str, input_counts: InputCounts
) -> Outcome:
    """Count the results in a text output, check them against --expect, and return the outcome.

    Leading lines count as comments only if they repeat the input's comments, or if the number of
    results is right without those lines.
    """
    preamble, has_header = context.source.preamble(shard)
    header_lines = context.worker.options(CommandOptions).output_header
    certain_end = 0
    possible_end = 0
    # Unless --output-header says otherwise, the output is assumed to begin like the input.
    if header_lines is None or (header_lines == 1 and has_header):
        header_lines = 1 if has_header else 0
        if preamble:
            certain_end, possible_end = _find_end_of_comments(file, preamble)
    counts = _count(file, context, shard, certain_end, header_lines)
    if expect == "rows" and possible_end > certain_end and counts.records > input_counts.records:
        recount = _count(file, context, shard, possible_end, header_lines)
        if recount.records == input_counts.records:
            counts = recount
    if expect == "rows" and _has_one_result_per_read(counts, input_counts, context, shard):
        results = counts.records
    else:
        results = _check_counts(counts, input_counts, expect)
    return Outcome(
        ResultKind.TEXT,
        expect,
        input_counts.records,
        results,
        counts.preamble_bytes,
        counts.header_bytes,
    )


def _has_one_result_per_read(
    counts: _OutputCounts, input_counts: InputCounts, context: Context, shard: int
) -> bool:
    """Return whether the input is alignments, and the output has one result for each read.

    A read may have several alignments, so such an output meets --expect rows too.
    """
    return (
        counts.terminated
        and counts.records < input_counts.records
        and context.source.holds_alignments(shard)
        and context.source.count_reads(shard) == counts.records
    )


def _count(
    file: BinaryIO, context: Context, shard: int, comments_end: int, header_lines: int
) -> _OutputCounts:
    """Count the records of an output whose header follows the byte offset `comments_end`."""
    counts = _OutputCounts(preamble_bytes=comments_end, header_bytes=comments_end)
    file.seek(comments_end)
    first_lines = b"".join(file.readline(_MAX_LINE_BYTES) for _ in range(_PROBE_LINES))
    framing = context.source.output_framing(shard, first_lines)
    file.seek(comments_end)
    try:
        all_blocks = record_blocks(file.read, framing, BLOCK_BYTES)
        for block in _skip_header(all_blocks, framing, header_lines, counts):
            if b"\0" in block:
                raise FramingError(file.tell(), "there are zero bytes shortly before that position")
            records, blank_lines = framing.count(block)
            counts.records += records
            counts.blank_lines += blank_lines
            counts.terminated = block.endswith(b"\n")
    except FramingError as error:
        raise AttemptError(
            f"the output is cut off or malformed at byte {error.offset:,}: {error}. {ADVICE}"
        ) from None
    return counts


def _find_end_of_comments(file: BinaryIO, preamble: bytes) -> tuple[int, int]:
    """Return the earliest and the latest byte offset at which the leading comments can end.

    The comments certainly include the last line that repeats a line of the input's `preamble`. The
    command may have added comments of its own between the repeated lines, or after them.
    """
    unmatched = [line.rstrip() for line in Lines().split(preamble.removeprefix(BOM))]
    certain_end = 0
    possible_end = 0
    file.seek(0)
    while raw_line := file.readline(_MAX_LINE_BYTES).removeprefix(BOM):
        line = raw_line.rstrip()
        # A blank line matches only if the preamble's next line is blank too.
        if line in unmatched and (line != b"" or unmatched[0] == b""):
            del unmatched[: unmatched.index(line) + 1]
            certain_end = file.tell()
        elif not COMMENT.match(raw_line):
            break
        possible_end = file.tell()
    return certain_end, possible_end


def _skip_header(
    stream: Iterator[bytes], framing: Lines, header_lines: int, counts: _OutputCounts
) -> Iterator[bytes]:
    """Consume the header and add its size to `counts`. Return the remaining non-empty blocks."""
    rest_of_block = b""
    while counts.header_lines < header_lines:
        block = next(stream, b"")
        if not block:
            break
        header = framing.split(block)[: header_lines - counts.header_lines]
        size = sum(map(len, header))
        counts.header_lines += len(header)
        counts.header_bytes += size
        rest_of_block = block[size:]
    return filter(None, chain([rest_of_block], stream))


def _check_counts(counts: _OutputCounts, input_counts: InputCounts, expect: str) -> int:
    """Return the number of results, or raise AttemptError if the output does not meet --expect."""
    summary = f"{count(counts.records, 'result')} for {count(input_counts.records, 'record')}"
    if expect == "nonempty" and not counts.records:
        raise AttemptError(
            f"the command exited 0 but wrote {summary}. If it is normal for a shard to have no "
            "results, use --expect any"
        )
    if expect != "rows":
        return counts.records
    if not counts.terminated and input_counts.terminated:
        raise AttemptError(
            f"the command exited 0 but its last line is cut off, with no line end ({summary}). If "
            "the command never ends its last line, use --expect nonempty"
        )
    # The command may either keep or drop the input's blank lines.
    if counts.records == input_counts.records:
        return input_counts.records
    # A result may itself be a blank line. The total numbers of lines must then agree.
    output_lines = counts.records + counts.blank_lines
    input_lines = input_counts.records + input_counts.blank_lines
    if counts.records < input_counts.records and output_lines == input_lines:
        return input_counts.records
    surplus = counts.records + counts.header_lines - input_counts.records
    hint = ""
    if 0 <= surplus <= min(_MAX_SUGGESTED_HEADER_LINES, input_counts.records):
        hint = (
            f"If each output begins with {count(surplus, 'header line')}, use --output-header "
            f"{surplus}. "
        )
    raise AttemptError(f"the command exited 0 but wrote {summary}. {hint}{ADVICE}")
