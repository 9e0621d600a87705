"""--join: take the files of one name in each {output_dir} for results, and merge them."""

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
from gpushard.merger.results import Merge, Result

_DOCUMENT = re.compile(r"(?i)\.(?:json|xml|html?|svg|ya?ml|toml)(?:\.\w+)?\Z")


def check(merge: Merge, name: Path, results: Sequence[Result]) -> None:
    with _prepared(merge, name, results, results[0].folder):
        pass


def write(merge: Merge, name: Path, results: Sequence[Result]) -> None:
    (merge.draft / name).parent.mkdir(parents=True, exist_ok=True)
    if len(results) == 1:
        shutil.copy(results[0].path / name, merge.draft / name)
        return
    with _prepared(merge, name, results, merge.draft.parent) as writer:
        if callable(writer):
            writer()
        else:
            text.write_chunks(writer, merge.draft / name)


@contextmanager
def _prepared(
    merge: Merge, name: Path, results: Sequence[Result], scratch: Path
) -> Iterator["writer_table.Writer"]:
    try:
        with storage.drafting(scratch) as plain:
            files = [_as_result(one, one.path / name, plain / one.label) for one in results]
            if _DOCUMENT.search(name.name) or not all(map(_can_be_joined, files)):
                raise UsageError("Files of this kind would be broken by joining them.")
            files = (
                files
                if writer_table.formats_of(name.name)[0].json_rows
                else text_headers.marked(files, merge.options)
            )
            own = replace(merge, results=files, draft=merge.draft / name)
            yield writer_table.prepare(
                replace(own, name=name.name, in_parts=False, header_declared=False)
            )
    except DamagedError:
        raise
    except Error as error:
        raise type(error)(
            f"--join cannot join {name}. {error} Without it, each shard's is kept under by-shard/."
        ) from None


def _as_result(result: Result, path: Path, plain: Path) -> Result:
    """Compressed text is unpacked into `plain`, so that its header can be taken off."""
    if (format := format_table.of_file(path)) and format.compression:
        plain.parent.mkdir(exist_ok=True)
        text.write_chunks(streams.blocks(path), plain)
        path, format = plain, format_table.of_file(plain)
    size, checksum = storage.measure(path)
    is_text = format.is_text if format else not any(b"\0" in one for one in storage.chunks(path))
    lines = sum(chunk.count(b"\n") for chunk in storage.chunks(path)) if is_text else 0
    receipt = replace(
        result.receipt,
        kind=ResultKind.TEXT if is_text else ResultKind.BYTES,
        expect="any",
        records_out=lines or int(size > 0),
        file=path.name,
        size=size,
        checksum=checksum,
    )
    return Result(receipt, path.parent, result.record)


def _can_be_joined(file: Result) -> bool:
    return file.receipt.kind == ResultKind.TEXT or bool(file.format and not file.format.is_opaque)
