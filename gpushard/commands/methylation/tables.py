"""Check the inputs and outputs of the methylation commands, and write their tables."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from gpushard.base import UsageError
from gpushard.formats import database
from gpushard.merger import destination, text, writer_table
from gpushard.splitter import input_names
from gpushard.splitter.input_names import NamedInput


def resolve_files(names: Sequence[str]) -> list[NamedInput]:
    """Resolve the names of files or pipes. Reject a folder, and a file that is named twice."""
    files = input_names.resolve_inputs(names)
    for named in files:
        if named.kind == "folder":
            raise UsageError(f"{named} is a folder. Name its files, as in {named.path.name}/*.tsv.")
    return files


def check_name(command: str, output: str) -> None:
    """Reject an output whose name promises anything but tab-separated text."""
    format, _ = writer_table.format_and_compression(Path(output).name)
    is_plain = format.framing and not format.json_rows and not format.text_test
    if not is_plain or format.delimiter != "\t" or output.endswith("/"):
        raise UsageError(
            f"{output}: `{command}` writes tab-separated text. Name it .tsv or .tsv.gz."
        )


def open_database(output: str, scratch: str | None) -> AbstractContextManager[database.Database]:
    """Open a database that spills into --scratch, or else beside the output."""
    if scratch:
        folder = Path(scratch)
    elif output == destination.STDOUT:
        folder = Path.cwd()
    else:
        folder = destination.resolve(output).parent
    return database.temporary(folder, "(use --scratch to spill into another folder)")


def write(output: str, chunks: Iterator[bytes]) -> None:
    """Write text to standard output, or atomically to a file, compressed as its name says."""
    if output == destination.STDOUT:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
        return
    _, compression = writer_table.format_and_compression(Path(output).name)
    if compression and compression.compression:
        chunks = compression.compression().compressed(chunks)
    with destination.writing_output(destination.resolve(output)) as draft:
        text.write_chunks(chunks, draft)
