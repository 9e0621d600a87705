"""Text that cannot be seeked, being compressed or piped, is read once into a copy that can.

The copy is a gzip file with one member for each MiB of text. Its index holds the members' offsets.
"""

import io
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash
from isal import igzip, isal_zlib

from gpushard.base import InputError, parallel, storage
from gpushard.formats import streams, text as framing
from gpushard.splitter.input_names import Named

_MEMBER = 1 << 20  # the size of the blocks that `streams` reads; copies on disk depend on it
_OFFSET = struct.Struct("<Q")


def write(named: Named, path: Path, look: Callable[[bytes], object]) -> tuple[int, str]:
    """Returns the text's size and checksum. `look` can refuse a long one by its first MiB."""
    hasher, size = xxhash.xxh3_128(), 0

    def checked() -> Iterator[bytes]:
        nonlocal size
        line_start = 0
        for block in streams.blocks(named.path):
            if not size and len(block) == _MEMBER:
                look(block)
            if size + block.find(b"\n") % (len(block) + 1) - line_start > framing.MAX_RECORD:
                raise InputError(f"{named}, byte {line_start:,}: {framing.TOO_LONG}.")
            if last := block.rfind(b"\n") + 1:
                line_start = size + last
            hasher.update(block)
            size += len(block)
            yield block

    with open(path, "xb") as copy, open(index_of(path), "xb") as index:
        for member in parallel.ordered(_compress, checked()):
            index.write(_OFFSET.pack(copy.tell()))
            copy.write(member)
            storage.start_writing(copy, len(member))
        index.write(_OFFSET.pack(copy.tell()))
    return size, hasher.hexdigest()


def checksum(named: Named) -> str:
    hasher = xxhash.xxh3_128()
    for block in streams.blocks(named.path):
        hasher.update(block)
    return hasher.hexdigest()


def index_of(path: Path) -> Path:
    return path.with_suffix(".index")


def _compress(block: bytes) -> bytes:
    member: bytes = igzip.compress(block, 1, mtime=0)
    return member


class CopyReader(io.RawIOBase):
    """The copy's text as a file that can be seeked."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0
        self._cached = -1, b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        pieces = []
        while self._position < stop:
            number, skip = divmod(self._position, _MEMBER)
            pieces.append(self._member(number)[skip : skip + stop - self._position])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def _member(self, number: int) -> bytes:
        if self._cached[0] != number:
            try:
                with (
                    open(index_of(self._path), "rb", 0) as index,
                    open(self._path, "rb", 0) as copy,
                ):
                    index.seek(number * _OFFSET.size)
                    (start,), (stop,) = _OFFSET.iter_unpack(index.read(2 * _OFFSET.size))
                    text = igzip.decompress(
                        os.pread(copy.fileno(), min(stop - start, 2 * _MEMBER), start)
                    )
                if len(text) != min(_MEMBER, self._size - number * _MEMBER):
                    raise ValueError("a part has the wrong length")
            except (
                FileNotFoundError,
                EOFError,
                ValueError,
                struct.error,
                igzip.BadGzipFile,
                isal_zlib.error,
            ) as error:
                raise InputError(
                    f"The job's copy of its input, {self._path}, is damaged ({error}). "
                    "Split into a new --job."
                ) from error
            self._cached = number, text
        return self._cached[1]
