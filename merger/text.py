"""Concatenate results that are text, and write their header only once."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from gpushard.base import UsageError, console, storage
from gpushard.formats.format_table import Format
from gpushard.formats.text import BOM
from gpushard.merger import row_numbers, text_headers
from gpushard.merger.results import MergeRequest, Result


def write_chunks(chunks: Iterable[bytes], path: Path) -> tuple[int, str]:
    """Write a new file, and return its size and checksum as `storage.measure` would."""
    hasher = xxhash.xxh3_128()
    size = 0
    with open(path, "xb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            size += file.write(chunk)
            storage.start_writing(file, len(chunk))
    return size, hasher.hexdigest()


def prepare(request: MergeRequest, format: Format) -> Iterator[bytes]:
    """Check the results' headers now, and return an iterator that produces the output lazily."""
    results = [result for result in request.results if result.receipt.size]
    preamble, has_header = text_headers.merged_preamble(request, results)
    body_starts = [
        result.start.header_end if has_header else result.start.comments_end for result in results
    ]
    if format.json_rows:
        _check_first_lines_are_json(preamble, results, body_starts)
    if not has_header and not request.is_early_check:
        text_headers.warn_of_repeated_first_line(results)

    def read_text() -> Iterator[bytes]:
        return concatenate(preamble, map(Result.chunks_from, results, body_starts))

    return row_numbers.add_to_text(request, read_text, format)


def concatenate(preamble: bytes, bodies: Iterable[Iterator[bytes]]) -> Iterator[bytes]:
    """Yield the preamble and then each body, starting each body on a new line.

    A byte order mark is kept only at the very start of the output.
    """
    yield preamble
    last_byte = preamble[-1:]
    for body in bodies:
        for number, chunk in enumerate(body):
            if number == 0 and last_byte:
                chunk = chunk.removeprefix(BOM)
                yield b"" if last_byte == b"\n" else b"\n"
            if chunk:
                last_byte = chunk[-1:]
            yield chunk


def check_json(line: bytes) -> None:
    """Raise UsageError if a line that is meant for a JSON Lines output is not valid JSON."""
    try:
        json.loads(line)
    except ValueError:
        raise UsageError(
            f"The results are lines such as {console.excerpt(line.strip())}, which are not "
            "JSON. They are kept: merge them into another kind of file, such as .tsv."
        ) from None


def _check_first_lines_are_json(
    preamble: bytes, results: Sequence[Result], body_starts: Sequence[int]
) -> None:
    """Check the first non-blank line of each result. A preamble of # comments is skipped."""
    skips_preamble = not preamble.strip() or preamble.lstrip(BOM).startswith(b"#")
    for result, body_start in zip(results, body_starts, strict=True):
        with open(result.path, "rb") as file:
            if skips_preamble:
                file.seek(body_start)
            first_line = next((line for line in file if line.strip()), None)
        if first_line is not None:
            check_json(first_line)
