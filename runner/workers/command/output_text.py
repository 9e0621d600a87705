"""Count the results in a command's output that is text, and find its comments and header."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

from gpushard.base import AttemptError
from gpushard.base.console import count
from gpushard.formats.text import BOM, COMMENT, FramingError, Lines, blocks
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Outcome, ResultKind
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.context import Context

ADVICE = "If the command does not give one result for each record, say --expect nonempty or any"
_HEAD_LINE_BYTES = 1 << 24


@dataclass
class _Text:
    preamble_bytes: int = 0
    header_bytes: int = 0  # the preamble included
    header_lines: int = 0
    records: int = 0
    blank_lines: int = 0
    terminated: bool = True


def examine(
    file: BinaryIO, context: Context, index: int, expect: str, tally: InputCounts
) -> Outcome:
    """Lines are taken for comments only if they repeat the input's, or the count proves it."""
    preamble, has_header = context.source.preamble(index)
    lines = context.worker.options(CommandOptions).output_header
    sure = possible = 0
    if lines is None or (lines == 1 and has_header):
        lines = int(has_header)
        sure, possible = _comments(file, preamble) if preamble else (0, 0)
    text = _read_text(file, context, index, sure, lines)
    if expect == "rows" and possible > sure and text.records > tally.records:
        other = _read_text(file, context, index, possible, lines)
        text = other if other.records == tally.records else text
    # For alignments, one result for each read is as good as one for each record.
    by_read = expect == "rows" and text.terminated and text.records < tally.records
    if (
        by_read
        and context.source.holds_alignments(index)
        and context.source.count_reads(index) == text.records
    ):
        results = text.records
    else:
        results = _check_text(text, tally, expect)
    return Outcome(
        ResultKind.TEXT, expect, tally.records, results, text.preamble_bytes, text.header_bytes
    )


def _read_text(file: BinaryIO, context: Context, index: int, start: int, lines: int) -> _Text:
    """`start` is the end of the comments, and `lines` the number of header lines after them."""
    text = _Text(preamble_bytes=file.seek(start))
    head = b"".join(file.readline(_HEAD_LINE_BYTES) for _ in range(3))
    framing = context.source.output_framing(index, head)
    text.header_bytes = file.seek(start)
    try:
        for block in _after_header(blocks(file.read, framing, 1 << 16), framing, lines, text):
            if b"\0" in block:
                raise FramingError(file.tell(), "there are zero bytes shortly before")
            records, blank = framing.count(block)
            text.records += records
            text.blank_lines += blank
            text.terminated = block.endswith(b"\n")
    except FramingError as error:
        raise AttemptError(
            f"the output is cut off or malformed at byte {error.offset:,}: {error}. {ADVICE}"
        ) from None
    return text


def _comments(file: BinaryIO, preamble: bytes) -> tuple[int, int]:
    """Where the leading comments surely end, and where they may.

    They surely run to the last line that repeats one of the input's comments or titles. A tool may
    have put comments of its own among those, or after them.
    """
    waiting = [line.rstrip() for line in Lines().split(preamble.removeprefix(BOM))]
    sure = possible = file.seek(0)
    while line := file.readline(_HEAD_LINE_BYTES).removeprefix(BOM):
        if line.rstrip() in waiting and (line.strip() or not waiting[0]):
            del waiting[: waiting.index(line.rstrip()) + 1]
            sure = file.tell()
        elif not COMMENT.match(line):
            break
        possible = file.tell()
    return sure, possible


def _after_header(
    stream: Iterator[bytes], framing: Lines, lines: int, text: _Text
) -> Iterator[bytes]:
    rest = b""
    while text.header_lines < lines and (block := next(stream, b"")):
        header = framing.split(block)[: lines - text.header_lines]
        size = sum(map(len, header))
        text.header_lines += len(header)
        text.header_bytes += size
        rest = block[size:]
    return filter(None, chain([rest], stream))


def _check_text(text: _Text, tally: InputCounts, expect: str) -> int:
    """Returns the number of results."""
    counts = f"{count(text.records, 'result')} for {count(tally.records, 'record')}"
    if expect == "nonempty" and not text.records:
        raise AttemptError(
            f"the command exited 0 but wrote {counts}. "
            "If a shard may rightly give nothing, say --expect any"
        )
    if expect != "rows":
        return text.records
    if not text.terminated and tally.terminated:
        raise AttemptError(
            f"the command exited 0 but its last line is cut off, with no line end ({counts}). "
            "If it always ends so, say --expect nonempty"
        )
    # A result may be an empty line, and the input's blank lines may be passed on or dropped.
    lines = text.records + text.blank_lines
    if text.records == tally.records or (
        text.records < tally.records and lines == tally.records + tally.blank_lines
    ):
        return tally.records
    extra = text.records + text.header_lines - tally.records
    hint = ""
    if 0 <= extra <= min(50, tally.records):
        hint = f"If each output begins with {count(extra, 'header line')}, "
        hint += f"say --output-header {extra}. "
    raise AttemptError(f"the command exited 0 but wrote {counts}. {hint}{ADVICE}")
