"""Read any gzip, and write BGZF, which gzip, bgzip and tabix all read (SAM specification, 4.1)."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from isal import igzip, isal_zlib

from gpushard.base import parallel, storage

_TEXT_BYTES = 0xFF00  # so that a block fits in 64 KiB even if it does not compress
_BLOCKS_AT_ONCE = 16
_HEADER = bytes.fromhex("1f8b08040000000000ff060042430200")
_TRAILER = struct.Struct("<II")
END = _HEADER + bytes.fromhex("1b000300") + bytes(_TRAILER.size)


def decompressed(stream: BinaryIO, size: int) -> Iterator[bytes]:
    try:
        with igzip.IGzipFile(fileobj=stream, mode="rb") as file:
            while block := file.read(size):
                yield block
    except (igzip.BadGzipFile, isal_zlib.error) as error:
        raise ValueError(str(error)) from None


def lacks_end(head: bytes, tail: bytes) -> bool:
    """BGZF ends with an empty block. Plain gzip has no such mark."""
    is_bgzf = head[:4] == _HEADER[:4] and head[12:14] == b"BC"
    return is_bgzf and not tail.endswith(END[len(_HEADER) :])


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    yield from blocks(chunks)
    yield END


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Compressed blocks, without the empty one that ends a file."""
    return parallel.ordered(_blocks, storage.rechunked(chunks, _TEXT_BYTES * _BLOCKS_AT_ONCE))


def read_block(file: BinaryIO) -> bytes:
    """The data of the block at which the file stands. Raises EOFError if there is none."""
    head = file.read(len(_HEADER) + 2)
    if len(head) < len(_HEADER) + 2:
        raise EOFError("it ends early")
    if head[:4] != _HEADER[:4] or head[10:16] != _HEADER[10:16]:
        raise ValueError("it is not in bgzip's blocks")
    rest = file.read(max(0, int.from_bytes(head[-2:], "little") + 1 - len(head)))
    unpacker = zlib.decompressobj(31)
    try:
        data = unpacker.decompress(head + rest)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not unpacker.eof or unpacker.unused_data:
        raise ValueError("a block does not have the size that it states")
    return data


def _blocks(text: bytes) -> bytes:
    pieces = []
    for at in range(0, len(text), _TEXT_BYTES):
        piece = text[at : at + _TEXT_BYTES]
        body = isal_zlib.compress(piece, 2, wbits=-15)
        if len(body) > len(piece):
            body = zlib.compress(piece, 0, wbits=-15)
        size = len(_HEADER) + 2 + len(body) + _TRAILER.size
        trailer = _TRAILER.pack(isal_zlib.crc32(piece), len(piece))
        pieces += [_HEADER, (size - 1).to_bytes(2, "little"), body, trailer]
    return b"".join(pieces)
