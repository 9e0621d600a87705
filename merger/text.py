"""Join results that are text, with their header once."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from gpushard.base import Error, console, storage
from gpushard.formats.text import BOM
from gpushard.job import ResultKind
from gpushard.merger.results import Result


def write_chunks(chunks: Iterable[bytes], path: Path) -> tuple[int, str]:
    """Returns the size and checksum, as `storage.measure` would."""
    hasher, size = xxhash.xxh3_128(), 0
    with open(path, "xb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            size += file.write(chunk)
            storage.start_writing(file, len(chunk))
    return size, hasher.hexdigest()


def joined(results: Sequence[Result]) -> Iterator[bytes]:
    first: tuple[Result, bytes] | None = None  # the first result that is not empty, and its header
    last = b""
    openings: list[bytes] = []  # the first line of each result that has no header
    for result in results:
        receipt = result.receipt
        top, chunks = _take(result.chunks(), receipt.header_bytes)
        header = top[receipt.preamble_bytes :]
        at_start = first is None
        if first is None and receipt.size:
            first = result, header
            last = top[-1:]
            yield top
        elif first and receipt.size and _plain(header) != _plain(first[1]):
            raise Error(
                f"The header of shard {receipt.shard} ({console.excerpt(header)}) differs from "
                f"that of shard {first[0].receipt.shard} ({console.excerpt(first[1])}). If the "
                "command writes no header, run it again with --output-header 0 --restart."
            )
        for number, chunk in enumerate(chunks):
            if number == 0 and receipt.header_bytes == receipt.preamble_bytes:
                opening, *others = chunk[:4096].split(b"\n", 2)
                openings.append(b"" if others[:1] == [opening] else opening[:200])
            if number == 0 and not at_start and receipt.kind == ResultKind.TEXT:
                chunk = chunk.removeprefix(BOM)
                if last not in (b"", b"\n"):  # or two records would become one
                    yield b"\n"
            last = chunk[-1:] or last
            yield chunk
    if (
        len(openings) > 2
        and len(set(openings)) == 1
        and openings[0]
        and results[0].receipt.records_out > 1
    ):
        console.warn(
            f"every shard's result begins with {console.excerpt(openings[0])}. If that is a "
            "header, the command may have skipped a record for it: split with --header, or use "
            "--output-header."
        )


def _take(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and the rest."""
    top = b""
    while len(top) < size and (chunk := next(chunks, b"")):
        top += chunk

    def rest() -> Iterator[bytes]:
        if len(top) > size:
            yield top[size:]
        yield from chunks

    return top[:size], rest()


def _plain(header: bytes) -> list[bytes]:
    return header.removeprefix(BOM).splitlines()
