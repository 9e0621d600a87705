"""Make a seekable copy of compressed or piped text, so that each shard can be read by itself.

The copy is a gzip file with one member for each MiB of text. An index file beside the copy holds
the offset of each member, followed by the copy's size.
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
from gpushard.splitter.input_names import NamedInput

#: The bytes of text in one member. This must equal the size of the blocks that `streams` reads,
#: and must never change, because existing copies depend on it.
_MEMBER_BYTES = 1 << 20
_OFFSET = struct.Struct("<Q")
#: The errors that reading a damaged or missing copy can raise.
_DAMAGE_ERRORS = (
    FileNotFoundError,
    EOFError,
    ValueError,
    struct.error,
    igzip.BadGzipFile,
    isal_zlib.error,
)


def write(
    named: NamedInput, path: Path, check_head: Callable[[bytes], object], max_bytes: int | None
) -> tuple[int, str]:
    """Copy an input to `path`, and return the size and the checksum of the text.

    If the text is a MiB or longer, `check_head` is called with the first MiB. That function can
    raise an error, to reject the input before all of it is copied. If the text has more than
    `max_bytes`, the copy ends at a line end near that size.
    """
    hasher = xxhash.xxh3_128()
    size = 0

    def checked_blocks() -> Iterator[bytes]:
        nonlocal size
        line_start = 0
        for block in streams.read_blocks(named.file):
            if size == 0 and len(block) == _MEMBER_BYTES:
                check_head(block)
            # Reject an overlong line. Only a line that continues from an earlier block can be one.
            block_start = size
            has_line_end = b"\n" in block
            line_end = block_start + (block.index(b"\n") if has_line_end else len(block))
            if line_end - line_start > framing.MAX_RECORD:
                raise InputError(f"{named}, byte {line_start:,}: {framing.TOO_LONG_MESSAGE}.")
            if has_line_end:
                line_start = block_start + block.rindex(b"\n") + 1
            is_last = has_line_end and max_bytes is not None and size + len(block) >= max_bytes
            if is_last:
                block = block[: line_start - block_start]
            hasher.update(block)
            size += len(block)
            yield block
            if is_last:
                return

    with open(path, "xb") as copy, open(_index_path(path), "xb") as index:
        for member in parallel.ordered(_compress, checked_blocks()):
            index.write(_OFFSET.pack(copy.tell()))
            copy.write(member)
            storage.start_writing(copy, len(member))
        index.write(_OFFSET.pack(copy.tell()))
    return size, hasher.hexdigest()


def checksum(named: NamedInput) -> str:
    """Read an input in full, and return the checksum that `write` would return."""
    hasher = xxhash.xxh3_128()
    for block in streams.read_blocks(named.file):
        hasher.update(block)
    return hasher.hexdigest()


def _index_path(path: Path) -> Path:
    return path.with_suffix(".index")


def _compress(block: bytes) -> bytes:
    member: bytes = igzip.compress(block, compresslevel=1, mtime=0)
    return member


class CopyReader(io.RawIOBase):
    """A seekable file that reads the uncompressed text of a copy."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0
        # The member that was decompressed last.
        self._cached_number = -1
        self._cached_text = b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        self._position = offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        pieces = []
        while self._position < stop:
            number, start_in_member = divmod(self._position, _MEMBER_BYTES)
            remaining = stop - self._position
            piece = self._member_text(number)[start_in_member : start_in_member + remaining]
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def _member_text(self, number: int) -> bytes:
        if self._cached_number != number:
            try:
                self._cached_text = self._decompress_member(number)
            except _DAMAGE_ERRORS as error:
                raise InputError(
                    f"The job's copy of its input, {self._path}, is damaged ({error}). "
                    "Split the input again, with a new --job folder."
                ) from error
            self._cached_number = number
        return self._cached_text

    def _decompress_member(self, number: int) -> bytes:
        with (
            open(_index_path(self._path), "rb", buffering=0) as index,
            open(self._path, "rb", buffering=0) as copy,
        ):
            index.seek(number * _OFFSET.size)
            (start,) = _OFFSET.unpack(index.read(_OFFSET.size))
            (stop,) = _OFFSET.unpack(index.read(_OFFSET.size))
            # The limit keeps a damaged index from causing a huge read.
            member = os.pread(copy.fileno(), min(stop - start, 2 * _MEMBER_BYTES), start)
        text: bytes = igzip.decompress(member)
        if len(text) != min(_MEMBER_BYTES, self._size - number * _MEMBER_BYTES):
            raise ValueError("a part has the wrong length")
        return text
