"""Hold a command's output against --expect. Its exit status is not believed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from gpushard.console import count
from gpushard.errors import AttemptError
from gpushard.framing import BOM, FramingError, Lines, blocks
from gpushard.runner.attempt import Context, Outcome
from gpushard.splitter.source import Tally

_ADVICE = "If the command does not give one result for each record, say --expect nonempty or any"


@dataclass
class _Text:
    preamble_bytes: int = 0
    header_bytes: int = 0  # the preamble included
    header_lines: int = 0
    records: int = 0
    blank_lines: int = 0
    terminated: bool = True


def examine(output: Path, context: Context, index: int, tally: Tally) -> Outcome:
    expect = context.worker.expect or context.source.default_expect
    given = f"for {count(tally.records, 'record')}"
    if not output.exists() and not output.is_symlink():
        if expect != "any":
            raise AttemptError(
                f"the command exited 0 without writing {{output}}: 0 results {given}. "
                "If a shard may rightly give nothing, say --expect any"
            )
        output.touch()
    if output.is_symlink() or not output.is_file():
        raise AttemptError("the command must make {output} a plain file, not a link or a folder")
    with open(output, "rb") as file:
        head = file.read(4096)
        file.seek(0)
        if b"\0" in head:
            if expect == "rows":
                raise AttemptError(
                    f"the output is binary, so its results {given} cannot be counted. "
                    "To join such outputs as they are, say --expect nonempty"
                )
            return Outcome("bytes", expect, tally.records, 0)
        try:
            text = _read_text(file, context, index, head)
        except FramingError as error:
            raise AttemptError(
                f"the output is cut off or malformed at byte {error.offset:,}: {error}. {_ADVICE}"
            ) from None
    results = _check_text(text, tally, expect)
    return Outcome("text", expect, tally.records, results, text.preamble_bytes, text.header_bytes)


def _read_text(file: BinaryIO, context: Context, index: int, head: bytes) -> _Text:
    text = _Text()
    preamble, has_header = context.source.preamble(index)
    lines = context.worker.output_header
    if lines is None:
        lines = int(has_header)
        text.preamble_bytes = _echoed(file, preamble)
    framing = context.source.output_framing(index, head[text.preamble_bytes :])
    text.header_bytes = file.seek(text.preamble_bytes)
    for block in _after_header(blocks(file.read, framing, 1 << 16), framing, lines, text):
        if b"\0" in block:
            raise FramingError(file.tell(), "there are zero bytes shortly before")
        records, blank = framing.count(block)
        text.records += records
        text.blank_lines += blank
        text.terminated = block.endswith(b"\n")
    return text


def _echoed(file: BinaryIO, preamble: bytes) -> int:
    """How many bytes at the start repeat the input's comment and title lines."""
    lines = Lines().split(preamble.removeprefix(BOM))
    for line in lines:
        if file.readline(len(line) + 8).removeprefix(BOM).rstrip() != line.rstrip():
            return 0
    return file.tell()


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


def _check_text(text: _Text, tally: Tally, expect: str) -> int:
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
    if 0 <= extra <= 50:
        hint = f"If each output begins with {count(extra, 'header line')}, "
        hint += f"say --output-header {extra}. "
    raise AttemptError(f"the command exited 0 but wrote {counts}. {hint}{_ADVICE}")
