"""Join results that are text, with their header once."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from gpushard import console, storage
from gpushard.errors import Error
from gpushard.framing import BOM
from gpushard.merger.parts import Part


def write_chunks(chunks: Iterable[bytes], path: Path) -> tuple[int, str]:
    """Returns the size and checksum, as `storage.measure` would."""
    hasher, size = xxhash.xxh3_128(), 0
    with open(path, "xb") as file:
        for chunk in chunks:
            hasher.update(chunk)
            size += file.write(chunk)
            storage.start_writing(file, len(chunk))
    return size, hasher.hexdigest()


def joined(parts: Sequence[Part]) -> Iterator[bytes]:
    first: tuple[Part, bytes] | None = None  # the first part that is not empty, and its header
    last = b""
    for part in parts:
        record = part.record
        top, chunks = _take(part.chunks(), record.header_bytes)
        header = top[record.preamble_bytes :]
        at_start = first is None
        if first is None and record.size:
            first = part, header
            last = top[-1:]
            yield top
        elif first and record.size and _plain(header) != _plain(first[1]):
            raise Error(
                f"The header of shard {record.shard} ({console.excerpt(header)}) differs from that "
                f"of shard {first[0].record.shard} ({console.excerpt(first[1])}). If the command "
                "writes no header, run it again with --output-header 0 --restart."
            )
        for number, chunk in enumerate(chunks):
            if number == 0 and not at_start and record.kind == "text":
                chunk = chunk.removeprefix(BOM)
                if last not in (b"", b"\n"):  # or two records would become one
                    yield b"\n"
            last = chunk[-1:] or last
            yield chunk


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
