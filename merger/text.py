"""Join results that are text, with their header once."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from gpushard.base import UsageError, console, storage
from gpushard.formats.format_table import Format
from gpushard.formats.text import BOM
from gpushard.merger import row_numbers, text_headers
from gpushard.merger.results import Merge, Result


def write_chunks(chunks: Iterable[bytes], path: Path) -> tuple[int, str]:
    """Returns the size and checksum, as `storage.measure` would."""
    hasher, size = xxhash.xxh3_128(), 0
    with open(path, "xb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            size += file.write(chunk)
            storage.start_writing(file, len(chunk))
    return size, hasher.hexdigest()


def joined(merge: Merge, format: Format) -> Iterator[bytes]:
    """The checks are made at once, and the bytes as they are read."""
    results = [result for result in merge.results if result.receipt.size]
    top, has_header = text_headers.united(merge, results)
    starts = [one.opening.header_end if has_header else one.opening.comments_end for one in results]
    if format.json_rows:
        _check_first_lines(top, results, starts)
    if not has_header and not merge.is_trial:
        text_headers.warn_if_unseen(results)
    return row_numbers.on_lines(
        merge, lambda: lines(top, map(Result.after, results, starts)), format
    )


def lines(top: bytes, bodies: Iterable[Iterator[bytes]]) -> Iterator[bytes]:
    """One text after another. Each begins on a line of its own, and only the first keeps a BOM."""
    last = top[-1:]
    yield top
    for body in bodies:
        for number, chunk in enumerate(body):
            if number == 0 and last:
                chunk = chunk.removeprefix(BOM)
                yield b"" if last == b"\n" else b"\n"
            last = chunk[-1:] or last
            yield chunk


def _check_first_lines(top: bytes, results: Sequence[Result], starts: Sequence[int]) -> None:
    for result, start in zip(results, starts, strict=True):
        with open(result.path, "rb") as file:
            file.seek(start if not top.strip() or top.lstrip(BOM).startswith(b"#") else 0)
            line = next((line for line in file if line.strip()), b"0")
        check_json(line)


def check_json(line: bytes) -> None:
    try:
        json.loads(line)
    except ValueError:
        raise UsageError(
            f"The results are lines such as {console.excerpt(line.strip())}, which are not "
            "JSON. They are kept: merge them into another kind of file, such as .tsv."
        ) from None
