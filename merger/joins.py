"""Implement --join: merge the files that have the same name in every {output_dir}.

Each such file is treated as a shard's result, and goes through the usual writers. In this module,
`name` is the file's path within an {output_dir}, and `results` are the folders that have the file.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gpushard.base import DamagedError, Error, UsageError, storage
from gpushard.formats import format_table, streams
from gpushard.job import ResultKind
from gpushard.merger import text, text_headers, writer_table
from gpushard.merger.results import MergeRequest, Result

#: The suffix of a text file that is one structured document, such as .html or .json.gz.
_DOCUMENT_SUFFIX = re.compile(r"(?i)\.(?:json|xml|html?|svg|ya?ml|toml)(?:\.\w+)?\Z")


def check(request: MergeRequest, name: Path, results: Sequence[Result]) -> None:
    """Raise an error if the files cannot be joined. No output is written."""
    with _prepared_writer(request, name, results, results[0].folder):
        pass


def write(request: MergeRequest, name: Path, results: Sequence[Result]) -> None:
    """Join the files into one file with the same name in the output folder."""
    target = request.temp_path / name
    target.parent.mkdir(parents=True, exist_ok=True)
    if len(results) == 1:
        shutil.copy(results[0].path / name, target)
        return
    with _prepared_writer(request, name, results, request.temp_path.parent) as writer:
        if callable(writer):
            writer()
        else:
            text.write_chunks(writer, target)


@contextmanager
def _prepared_writer(
    request: MergeRequest, name: Path, results: Sequence[Result], scratch_parent: Path
) -> Iterator[writer_table.Writer]:
    """Provide the writer that joins the files. Temporary files are kept in `scratch_parent`."""
    try:
        with storage.drafting(scratch_parent) as scratch:
            files = [
                _file_as_result(result, result.path / name, scratch / result.label)
                for result in results
            ]
            if _DOCUMENT_SUFFIX.search(name.name) or not all(map(_can_be_joined, files)):
                raise UsageError("Files of this kind would be broken by joining them.")
            format, _ = writer_table.format_and_compression(name.name)
            if not format.json_rows:
                files = text_headers.with_detected_headers(files, request.options)
            file_request = replace(
                request,
                results=files,
                temp_path=request.temp_path / name,
                name=name.name,
                in_parts=False,
                header_declared=False,
            )
            yield writer_table.prepare(file_request)
    except DamagedError:
        raise
    except Error as error:
        raise type(error)(
            f"--join cannot join {name}. {error} Without --join, each shard's copy is kept under "
            "by-shard/."
        ) from None


def _file_as_result(result: Result, path: Path, decompressed_path: Path) -> Result:
    """Describe one file of a folder result as a result of its own.

    A compressed file is first decompressed to `decompressed_path`, so its header can be removed.
    """
    format = format_table.detect_file(path)
    if format and format.compression:
        decompressed_path.parent.mkdir(exist_ok=True)
        text.write_chunks(streams.read_blocks(path), decompressed_path)
        path = decompressed_path
        format = format_table.detect_file(path)
    size, checksum = storage.measure(path)
    is_text = format.is_text if format else not _has_zero_byte(path)
    record_count = 0
    if is_text:
        record_count = sum(chunk.count(b"\n") for chunk in storage.chunks(path))
    if record_count == 0 and size > 0:
        record_count = 1
    receipt = replace(
        result.receipt,
        kind=ResultKind.TEXT if is_text else ResultKind.BYTES,
        expect="any",
        records_out=record_count,
        file=path.name,
        size=size,
        checksum=checksum,
    )
    return Result(receipt, path.parent, result.record)


def _has_zero_byte(path: Path) -> bool:
    return any(b"\0" in chunk for chunk in storage.chunks(path))


def _can_be_joined(file: Result) -> bool:
    return file.receipt.kind == ResultKind.TEXT or bool(file.format and not file.format.is_opaque)
