"""Check a command's output against --expect. An exit status of 0 does not prove success."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpushard.base import AttemptError, InputError, storage
from gpushard.base.console import count
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.interfaces.engine import make_tile_result
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Outcome, ResultKind
from gpushard.job.result_details import OrderDetails, ResultDetails
from gpushard.runner.workers.command import output_text
from gpushard.runner.workers.command.output_text import ADVICE, BLOCK_BYTES
from gpushard.runner.workers.context import Context

#: An output is binary if it has a zero byte within this many bytes of its start.
_PROBE_BYTES = 4096


def examine(
    output: Path, context: Context, shard: int, input_counts: InputCounts, *, writes_folders: bool
) -> Outcome:
    """Count the results in a command's output, and return the outcome.

    Raise AttemptError if the output is unusable or does not meet --expect. A tile or a compressed
    output may be rewritten in place, in the form that the merge reads.
    """
    expect = context.worker.common.expect or context.source.default_expect
    if isinstance(context.source, Tiles):
        _convert_tile(output, context, context.source, shard)
        return Outcome(ResultKind.TILE, "rows", records_in=1, records_out=1)
    if not output.exists() and not output.is_symlink():
        if context.worker.common.expect != "any":
            raise AttemptError(
                "the command exited 0 without writing {output}: 0 results for "
                f"{count(input_counts.records, 'record')}. If it is normal for a shard to have no "
                "results, use --expect any"
            )
        output.touch()
    if writes_folders:
        file_counts = {"{output_dir}": _count_files(output)}
        return _check_counts(ResultKind.FOLDER, expect, input_counts, file_counts, "file")
    if output.is_symlink() or not output.is_file():
        raise AttemptError(
            "the command must make {output} a plain file, not a link or a folder. "
            "For several files, use {output_dir}"
        )
    return _examine_file(output, context, shard, expect, input_counts)


def _examine_file(
    output: Path, context: Context, shard: int, expect: str, input_counts: InputCounts
) -> Outcome:
    """Check an output that is one file, in the way that suits the file's format."""
    format = format_table.detect_file(output)
    if format and format.compression:
        was_decompressed = _decompress(output, format, context, shard, expect)
        if was_decompressed:
            format = format_table.detect_file(output)
    if format is None:
        with open(output, "rb") as file:
            if b"\0" not in file.read(_PROBE_BYTES):
                return output_text.examine(file, context, shard, expect, input_counts)
    elif format.arrays:
        return _check_counts(format.name, expect, input_counts, _count_rows(output, format), "row")
    elif format.table:
        with _blaming_the_command(format):
            _, row_groups = format.table().describe(output)
            rows = sum(group_rows for group_rows, _ in row_groups)
        return _check_counts(format.name, expect, input_counts, {"its table": rows}, "row")
    elif format.headed:
        return _examine_headed(output, format, context, shard, expect, input_counts)
    return _examine_uncountable(format, expect, input_counts)


def _examine_uncountable(format: Format | None, expect: str, input_counts: InputCounts) -> Outcome:
    """Accept a binary output whose results cannot be counted, unless --expect needs a count."""
    if format is None or format.concatenates:
        kind: str = ResultKind.BYTES
        purpose = "To concatenate the outputs unchanged"
    else:
        kind = format.name
        purpose = "To keep the outputs as separate files with -o FOLDER/"
    if expect == "rows":
        format_name = format.name.upper() if format else "binary"
        raise AttemptError(
            f"the output is {format_name}, so its results for "
            f"{count(input_counts.records, 'record')} cannot be counted. {purpose}, use --expect "
            "nonempty"
        )
    return Outcome(kind, expect, input_counts.records, records_out=0)


def _examine_headed(
    output: Path,
    format: Format,
    context: Context,
    shard: int,
    expect: str,
    input_counts: InputCounts,
) -> Outcome:
    """Check an output in a format with a header of its own, such as VCF or BAM.

    Alignments are counted by read, so that mates and secondary alignments do not spoil the count.
    """
    assert format.headed
    format.require()
    with _blaming_the_command(format):
        survey = format.headed().survey(output)
    if survey.reads is None or expect != "rows":
        _check_counts(format.name, expect, input_counts, {"its output": survey.records}, "record")
    elif survey.reads != input_counts.records:
        # The input may have several records for each read too. If the input has no read names,
        # compare the numbers of records instead.
        input_reads = context.source.count_reads(shard)
        output_count = survey.records if input_reads is None else survey.reads
        input_count = input_reads or input_counts.records
        if output_count != input_count:
            noun = "read" if input_reads else "record"
            raise AttemptError(
                f"the command exited 0 but wrote alignments of {count(survey.reads, 'read')} for "
                f"{count(input_count, noun)}. {ADVICE}"
            )
    if not survey.terminated and input_counts.terminated and expect == "rows":
        raise AttemptError("the command exited 0 but its last line is cut off, with no line end")
    details = OrderDetails(survey.order) if survey.order else ResultDetails()
    return Outcome(format.name, expect, input_counts.records, survey.records, details=details)


@contextmanager
def _blaming_the_command(format: Format) -> Iterator[None]:
    """Report an output that cannot be parsed as a failed attempt, rather than as bad input."""
    try:
        yield
    except (OSError, EOFError, ValueError, InputError) as error:
        if getattr(error, "errno", None):  # The file system failed, not the command.
            raise
        raise AttemptError(
            f"the command's {format.name} output is cut off or unusable: {error}"
        ) from None


def _convert_tile(output: Path, context: Context, tiles: Tiles, shard: int) -> None:
    """Check the command's tile, and rewrite it as .npy, from which the merge can read any box."""
    from gpushard.formats import npy, volume_files

    if not output.exists():
        raise AttemptError("the command exited 0 without writing its tile to {output}")
    try:
        with volume_files.open_volume(output) as volume:
            # The file's axes matter only if its channels are not last.
            axes = volume.axes if "C" in volume.axes[:-1] else ""
        # Some libraries guess the axes when they write a file. So the file's axes are ignored if
        # the array already has the tile's shape.
        tile_shape = tiles.grid.padded_shape(shard % len(tiles.grid))
        if volume.shape[: len(tiles.grid.shape)] == tile_shape:
            axes = ""
        with volume_files.open_volume(output, None, axes) as volume:
            array = volume.get(tuple(slice(0, length) for length in volume.shape))
    except InputError as error:
        raise AttemptError(f"the command's output is not one whole tile: {error}") from None
    batch = tiles.make_batch(shard, None)
    tile = make_tile_result(array, batch, allow_nan=context.worker.common.allow_nan)
    storage.remove(output)
    npy.save(output, tile.array)


def _check_counts(
    kind: str, expect: str, input_counts: InputCounts, counts: dict[str, int], noun: str
) -> Outcome:
    """Check the numbers of results against --expect, and return the outcome.

    `counts` has the number of results in each part of the output, such as each dataset of an HDF5
    file. Its keys and `noun` ("row", "file" or "record") are used in the error message.
    """
    if not counts:
        counts = {"its output": 0}
    largest = max(counts.values())
    is_wrongly_empty = expect == "nonempty" and largest == 0
    for place, number in counts.items():
        if is_wrongly_empty or (expect == "rows" and number != input_counts.records):
            raise AttemptError(
                f"the command exited 0 but wrote {count(number, noun)} in {place} for "
                f"{count(input_counts.records, 'record')}. {ADVICE}"
            )
    return Outcome(kind, expect, input_counts.records, largest)


def _count_files(folder: Path) -> int:
    """Return the number of files under {output_dir}. Reject links and special files."""
    files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    for path in [folder, *files]:
        if path.is_symlink() or (path != folder and not path.is_file()):
            raise AttemptError(
                f"the command left a link, {path.name}, in {{output_dir}}. Make the command copy "
                "the file instead"
            )
    return len(files)


def _count_rows(output: Path, format: Format) -> dict[str, int]:
    """Return the number of rows of each array in the output, leaving out scalars."""
    assert format.arrays
    with _blaming_the_command(format), format.arrays().opened(output) as arrays:
        return {name: array.shape[0] for name, array in arrays.items() if array.shape}


def _decompress(output: Path, format: Format, context: Context, shard: int, expect: str) -> bool:
    """Decompress a text output in place, and return whether that was done.

    Text is stored uncompressed so that its results can be counted and its header removed. The merge
    compresses it again. Text that needs no counting and has no header stays compressed, except that
    gzip text is always decompressed. A binary output always stays compressed.
    """
    assert format.compression
    must_be_plain = format is format_table.GZIP or expect == "rows"
    if not must_be_plain:
        preamble, has_header = context.source.preamble(shard)
        must_be_plain = bool(preamble) or has_header
    with storage.drafting(output.parent) as plain:
        with (
            _blaming_the_command(format),
            open(output, "rb") as compressed_file,
            open(plain, "xb") as plain_file,
        ):
            for block in format.compression().decompressed(compressed_file, BLOCK_BYTES):
                is_first_block = plain_file.tell() == 0
                if is_first_block and _stays_compressed(block, must_be_plain=must_be_plain):
                    return False
                plain_file.write(block)
        plain.replace(output)
    return True


def _stays_compressed(first_block: bytes, *, must_be_plain: bool) -> bool:
    """Decide from the first decompressed block whether to keep the output as it was written."""
    if b"\0" in first_block[:_PROBE_BYTES]:
        return True
    may_have_header = first_block[:1] in b"@#"  # As in SAM and VCF.
    return not must_be_plain and not may_have_header
