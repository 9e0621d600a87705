"""Hold a command's output against --expect. Its exit status is not believed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpushard.base import AttemptError, InputError, storage
from gpushard.base.console import count
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.interfaces.engine import take_tile
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Outcome, ResultKind
from gpushard.job.result_details import OrderDetails, ResultDetails
from gpushard.runner.workers.command import output_text
from gpushard.runner.workers.command.output_text import ADVICE
from gpushard.runner.workers.context import Context


def examine(
    output: Path, context: Context, index: int, tally: InputCounts, *, writes_folders: bool
) -> Outcome:
    """`writes_folders` says that the output is a folder."""
    expect = context.worker.common.expect or context.source.default_expect
    given = f"for {count(tally.records, 'record')}"
    if isinstance(context.source, Tiles):
        _take_tile(output, context, context.source, index)
        return Outcome(ResultKind.TILE, "rows", 1, 1)
    if not output.exists() and not output.is_symlink():
        if context.worker.common.expect != "any":
            raise AttemptError(
                f"the command exited 0 without writing {{output}}: 0 results {given}. "
                "If a shard may rightly give nothing, say --expect any"
            )
        output.touch()
    if writes_folders:
        return _counted(
            ResultKind.FOLDER, expect, tally, {"{output_dir}": _count_files(output)}, "file"
        )
    if output.is_symlink() or not output.is_file():
        raise AttemptError(
            "the command must make {output} a plain file, not a link or a folder. "
            "For several files, use {output_dir}"
        )
    format = format_table.of_file(output)
    if format and format.compression and _decompress(output, format, context, index, expect):
        format = format_table.of_file(output)
    if format and format.arrays:
        return _counted(format.name, expect, tally, _count_rows(output, format), "row")
    if format and format.table:
        with _usable(format):
            rows = sum(rows for rows, _ in format.table().describe(output)[1])
        return _counted(format.name, expect, tally, {"its table": rows}, "row")
    if format and format.headed:
        return _examine_headed(output, format, context, index, expect, tally)
    with open(output, "rb") as file:
        if not format and b"\0" not in file.read(4096):
            return output_text.examine(file, context, index, expect, tally)
    joins = not format or format.concatenates
    if expect == "rows":
        how = "To join such outputs as they are" if joins else "To keep them, with -o FOLDER/"
        raise AttemptError(
            f"the output is {format.name.upper() if format else 'binary'}, so its results {given} "
            f"cannot be counted. {how}, say --expect nonempty"
        )
    return Outcome(
        format.name if format and not joins else ResultKind.BYTES, expect, tally.records, 0
    )


def _examine_headed(
    output: Path, format: Format, context: Context, index: int, expect: str, tally: InputCounts
) -> Outcome:
    """Alignments are counted by read, so that mates and secondary alignments do no harm."""
    assert format.headed
    format.require()
    with _usable(format):
        found = format.headed().survey(output)
    if found.reads is None or expect != "rows":
        _counted(format.name, expect, tally, {"its output": found.records}, "record")
    elif found.reads != tally.records:
        reads = context.source.count_reads(index)
        if (found.records if reads is None else found.reads) != (reads or tally.records):
            given = count(reads, "read") if reads else count(tally.records, "record")
            raise AttemptError(
                f"the command exited 0 but wrote alignments of {count(found.reads, 'read')} for "
                f"{given}. {ADVICE}"
            )
    if not found.terminated and tally.terminated and expect == "rows":
        raise AttemptError("the command exited 0 but its last line is cut off, with no line end")
    details = OrderDetails(found.order) if found.order else ResultDetails()
    return Outcome(format.name, expect, tally.records, found.records, details=details)


@contextmanager
def _usable(format: Format) -> Iterator[None]:
    """A command's broken output is a failed attempt, not bad input."""
    try:
        yield
    except (OSError, EOFError, ValueError, InputError) as error:
        if getattr(error, "errno", None):
            raise
        raise AttemptError(
            f"the command's {format.name} output is cut off or unusable: {error}"
        ) from None


def _take_tile(output: Path, context: Context, tiles: Tiles, index: int) -> None:
    """Check a command's tile, and keep it as .npy, from which `merge` can read any box."""
    from gpushard.formats import npy, volume_files

    if not output.exists():
        raise AttemptError("the command exited 0 without writing its tile to {output}")
    try:
        with volume_files.opened(output) as found:
            axes = found.axes if "C" in found.axes[:-1] else ""
        # A library that is not told the axes guesses them, so the tile's own shape outranks them.
        fits = found.shape[: len(tiles.grid.shape)] == tiles.grid.padded(index % len(tiles.grid))
        with volume_files.opened(output, None, "" if fits else axes) as found:
            array = found.get(tuple(slice(0, length) for length in found.shape))
    except InputError as error:
        raise AttemptError(f"the command's output is not one whole tile: {error}") from None
    tile = take_tile(array, tiles.batch_of(index, None), context.worker.common.allow_nan)
    storage.remove(output)
    npy.save(output, tile.array)


def _counted(
    kind: str, expect: str, tally: InputCounts, counts: dict[str, int], noun: str
) -> Outcome:
    given, most = count(tally.records, "record"), max(counts.values(), default=0)
    for place, number in (counts or {"its output": 0}).items():
        if (expect == "rows" and number != tally.records) or (expect == "nonempty" and not most):
            raise AttemptError(
                f"the command exited 0 but wrote {count(number, noun)} in {place} for {given}. "
                + ADVICE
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
    with _usable(format), format.arrays().opened(output) as arrays:
        return {name: array.shape[0] for name, array in arrays.items() if array.shape}


def _decompress(output: Path, format: Format, context: Context, index: int, expect: str) -> bool:
    """Text is kept plain, to be counted and have its header taken off. `merge` compresses anew.

    Apart from gzip, an output that needs neither is left as the raw bytes that it is.
    """
    assert format.compression
    needed = format is format_table.GZIP or expect == "rows" or any(context.source.preamble(index))
    with storage.drafting(output.parent) as plain:
        with _usable(format), open(output, "rb") as compressed, open(plain, "xb") as file:
            for block in format.compression().decompressed(compressed, 1 << 16):
                if not file.tell() and (
                    b"\0" in block[:4096] or not (needed or block[:1] in b"@#")
                ):
                    return False
                file.write(block)
        plain.replace(output)
    return True
