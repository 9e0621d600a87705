"""--join: take the files of one name in each {output_dir} for results, and merge them."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gpushard.base import DamagedError, Error, UsageError, storage
from gpushard.formats import header_guess, kinds as formats, streams
from gpushard.formats.text import BOM, COMMENT
from gpushard.job import ResultKind
from gpushard.merger import kinds, text, text_headers
from gpushard.merger.results import Merge, Result

_DOCUMENT = re.compile(r"(?i)\.(?:json|xml|html?|svg|ya?ml|toml)(?:\.\w+)?\Z")
_ROWS = 20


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
) -> Iterator["kinds.Writer"]:
    try:
        with storage.drafting(scratch) as plain:
            files = [_as_result(one, one.path / name, plain / one.label) for one in results]
            if _DOCUMENT.search(name.name) or not all(map(_can_be_joined, files)):
                raise UsageError("Files of this kind would be broken by joining them.")
            own = replace(merge, results=_with_headers(files, name), draft=merge.draft / name)
            yield kinds.prepare(replace(own, name=name.name, in_parts=False, header_declared=False))
    except DamagedError:
        raise
    except Error as error:
        raise type(error)(
            f"--join cannot join {name}. {error} Without it, each shard's is kept under by-shard/."
        ) from None


def _as_result(result: Result, path: Path, plain: Path) -> Result:
    """Compressed text is unpacked into `plain`, so that its header can be taken off."""
    if (format := formats.of_file(path)) and format.compression:
        plain.parent.mkdir(exist_ok=True)
        text.write_chunks(streams.blocks(path), plain)
        path, format = plain, formats.of_file(plain)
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


def _with_headers(files: list[Result], name: Path) -> list[Result]:
    """Mark the lines that may be a header. `text_headers` then decides, as for any output."""
    filled = [file for file in files if file.receipt.size]
    format = kinds.formats_of(name.name)[0]
    if format.json_rows or format.text_test or any(file.format for file in filled):
        return files
    tops = {file.label: _top(file) for file in filled}
    if any(formats.of_text(b"".join(rows)) for _, rows in tops.values()):
        return files
    firsts = {b"".join(rows[:1]).removeprefix(BOM).rstrip() for _, rows in tops.values()}
    are_sure = all(
        len(rows) > 1 and header_guess.is_header(list(map(text_headers.cells, rows)))
        for _, rows in tops.values()
    )
    may_have_header = are_sure or len(firsts) == 1
    if not may_have_header and len({comments for comments, _ in tops.values()}) > 1:
        return files

    def marked(file: Result) -> Result:
        comments, rows = tops.get(file.label, (b"", []))
        header = b"".join(rows[:1]) * may_have_header
        receipt = replace(
            file.receipt,
            expect="rows" if are_sure else "any",
            preamble_bytes=len(comments),
            header_bytes=len(comments + header),
            records_out=max(0, file.receipt.records_out - (comments + header).count(b"\n")),
        )
        return replace(file, receipt=receipt)

    return list(map(marked, files))


def _top(file: Result) -> tuple[bytes, list[bytes]]:
    """Its leading comments, and the first lines after them."""
    comments: list[bytes] = []
    with open(file.path, "rb") as opened:
        for line in opened:
            if not COMMENT.match(line.removeprefix(BOM)):
                return b"".join(comments), [line, *islice(opened, _ROWS)]
            comments.append(line)
    return b"".join(comments), []
