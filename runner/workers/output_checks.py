"""Hold a command's output against --expect. Its exit status is not believed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from gpushard.base import AttemptError, InputError, storage
from gpushard.base.console import count
from gpushard.formats import kinds as formats
from gpushard.formats.kinds import Format
from gpushard.formats.text import BOM, COMMENT, FramingError, Lines, blocks
from gpushard.interfaces.engine import take_tile
from gpushard.interfaces.source import Batch, Tally, Tiles
from gpushard.job import Outcome, ResultKind
from gpushard.runner.workers.attempt import Context
from gpushard.runner.workers.kinds import CommandOptions

_HEAD_LINE_BYTES = 1 << 24
_ADVICE = "If the command does not give one result for each record, say --expect nonempty or any"


@dataclass
class _Text:
    preamble_bytes: int = 0
    header_bytes: int = 0  # the preamble included
    header_lines: int = 0
    records: int = 0
    blank_lines: int = 0
    terminated: bool = True


def examine(output: Path, context: Context, index: int, tally: Tally, *, gathers: bool) -> Outcome:
    """`gathers` says that the output is a folder."""
    expect = context.worker.common.expect or context.source.default_expect
    given = f"for {count(tally.records, 'record')}"
    if isinstance(context.source, Tiles):
        _take_tile(output, context, context.source, index)
        return Outcome(ResultKind.TILE, "rows", 1, 1)
    if not output.exists() and not output.is_symlink():
        if expect != "any":
            raise AttemptError(
                f"the command exited 0 without writing {{output}}: 0 results {given}. "
                "If a shard may rightly give nothing, say --expect any"
            )
        output.touch()
    if gathers:
        return _counted(
            ResultKind.FOLDER, expect, tally, {"{output_dir}": _count_files(output)}, "file"
        )
    if output.is_symlink() or not output.is_file():
        raise AttemptError(
            "the command must make {output} a plain file, not a link or a folder. "
            "For several files, use {output_dir}"
        )
    format = formats.of_file(output)
    if format and format.arrays:
        return _counted(format.name, expect, tally, _count_rows(output, format), "row")
    if format and format.compression:
        _decompress(output, format)
    with open(output, "rb") as file:
        head = file.read(4096)
        file.seek(0)
        if b"\0" in head:
            if expect == "rows":
                raise AttemptError(
                    f"the output is binary, so its results {given} cannot be counted. "
                    "To join such outputs as they are, say --expect nonempty"
                )
            return Outcome(ResultKind.BYTES, expect, tally.records, 0)
        try:
            text = _read_text(file, context, index)
        except FramingError as error:
            raise AttemptError(
                f"the output is cut off or malformed at byte {error.offset:,}: {error}. {_ADVICE}"
            ) from None
    results = _check_text(text, tally, expect)
    return Outcome(
        ResultKind.TEXT, expect, tally.records, results, text.preamble_bytes, text.header_bytes
    )


def _take_tile(output: Path, context: Context, tiles: Tiles, index: int) -> None:
    """Check a command's tile, and keep it as .npy, from which `merge` can read any box."""
    from gpushard.formats import npy
    from gpushard.formats.volumes import files

    if not output.exists():
        raise AttemptError("the command exited 0 without writing its tile to {output}")
    try:
        with files.opened(output) as found:
            array = found.get(tuple(slice(0, length) for length in found.shape))
    except InputError as error:
        raise AttemptError(f"the command's output is not one whole tile: {error}") from None
    place = context.source.plan.place(index)
    batch = Batch(None, 1, 1, lambda _: place, fit=partial(tiles.fit, index))
    tile = take_tile(array, batch, context.worker.common.allow_nan)
    storage.remove(output)
    npy.save(output, tile.array)


def _counted(kind: str, expect: str, tally: Tally, counts: dict[str, int], noun: str) -> Outcome:
    given, most = count(tally.records, "record"), max(counts.values(), default=0)
    for place, number in (counts or {"its output": 0}).items():
        if (expect == "rows" and number != tally.records) or (expect == "nonempty" and not most):
            raise AttemptError(
                f"the command exited 0 but wrote {count(number, noun)} in {place} for {given}. "
                + _ADVICE
            )
    return Outcome(kind, expect, tally.records, most)


def _count_files(folder: Path) -> int:
    found = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    for path in [folder, *found]:
        if path.is_symlink() or (path != folder and not path.is_file()):
            raise AttemptError(f"the command left {path.name}, a link, in {{output_dir}}; copy it")
    return len(found)


def _count_rows(output: Path, format: Format) -> dict[str, int]:
    assert format.arrays
    try:
        with format.arrays().opened(output) as arrays:
            return {name: array.shape[0] for name, array in arrays.items() if array.shape}
    except (OSError, InputError) as error:
        raise AttemptError(f"the command's {format.name} output is unusable: {error}") from None


def _decompress(output: Path, format: Format) -> None:
    """Text is kept plain, to be counted and have its header taken off. `merge` compresses anew."""
    assert format.compression
    plain = storage.temporary(output.parent)
    try:
        with open(output, "rb") as compressed, open(plain, "xb") as file:
            for block in format.compression().decompressed(compressed, 1 << 16):
                if not file.tell() and b"\0" in block[:4096]:
                    return
                file.write(block)
    except (EOFError, ValueError) as error:
        raise AttemptError(
            f"the command's {format.name} output is cut off or damaged: {error}"
        ) from None
    plain.replace(output)


def _read_text(file: BinaryIO, context: Context, index: int) -> _Text:
    text = _Text()
    preamble, has_header = context.source.preamble(index)
    lines = context.worker.options(CommandOptions).output_header
    if lines is None or (lines == 1 and has_header):
        lines = int(has_header)
        text.preamble_bytes = _echoed(file, preamble)
        # Tools for VCF and SAM add comments of their own.
        exact = text.preamble_bytes and context.worker.common.expect in (None, "rows")
        if preamble and not has_header and not exact:
            text.preamble_bytes = max(text.preamble_bytes, _comments(file))
    file.seek(text.preamble_bytes)
    head = b"".join(file.readline(_HEAD_LINE_BYTES) for _ in range(3))
    framing = context.source.output_framing(index, head)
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


def _comments(file: BinaryIO) -> int:
    """How many bytes at the start are comment lines."""
    end = file.seek(0)
    while COMMENT.match(file.readline(_HEAD_LINE_BYTES).removeprefix(BOM)):
        end = file.tell()
    return end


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
