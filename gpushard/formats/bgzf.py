"""Read any gzip file, and write BGZF. This module implements `protocols.Compression`.

BGZF is gzip in small independent blocks, which gzip, bgzip and tabix can all read. Section 4.1 of
the SAM specification defines the format.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from isal import igzip, isal_zlib

from gpushard.base import parallel, storage

#: The uncompressed size of a block. A block then fits in 64 KiB even if its data do not compress.
_BLOCK_DATA_BYTES = 0xFF00
_BLOCKS_PER_TASK = 16
_COMPRESSION_LEVEL = 2
# The values of zlib's `wbits` that select gzip framing, and no framing.
_GZIP_WBITS = 31
_RAW_WBITS = -15

# A block consists of the header, the block's size minus 1, the compressed data and the trailer.
_HEADER = bytes.fromhex("1f8b08040000000000ff060042430200")
_SIZE_BYTES = 2
_TRAILER = struct.Struct("<II")  # the checksum and the size of the uncompressed data
# The parts of the header that identify BGZF. The bytes between these parts may vary.
_MAGIC_AND_FLAGS = slice(0, 4)
_EXTRA_FIELD = slice(10, 16)
_EXTRA_FIELD_ID = slice(12, 14)
#: The empty block that ends a BGZF file.
END = _HEADER + bytes.fromhex("1b000300") + bytes(_TRAILER.size)


def decompressed(stream: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield the data of a gzip stream in blocks of `size` bytes."""
    try:
        with igzip.IGzipFile(fileobj=stream, mode="rb") as file:
            while block := file.read(size):
                yield block
    except (igzip.BadGzipFile, isal_zlib.error) as error:
        raise ValueError(str(error)) from None


def lacks_end(head: bytes, tail: bytes) -> bool:
    """Return whether a file is BGZF and lacks the final empty block, which plain gzip omits."""
    is_bgzf = head.startswith(_HEADER[_MAGIC_AND_FLAGS]) and head[_EXTRA_FIELD_ID] == b"BC"
    return is_bgzf and not tail.endswith(END[len(_HEADER) :])


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield a complete BGZF file that holds the chunks."""
    yield from blocks(chunks)
    yield END


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Compress the chunks into BGZF blocks in parallel, without the block that ends a file."""
    tasks = storage.rechunked(chunks, _BLOCK_DATA_BYTES * _BLOCKS_PER_TASK)
    return parallel.ordered(_compress_blocks, tasks)


def read_block(file: BinaryIO) -> bytes:
    """Read and decompress the block at the file's current position.

    Raise EOFError if there is no further block, and ValueError if the block is damaged.
    """
    head = file.read(len(_HEADER) + _SIZE_BYTES)
    if len(head) < len(_HEADER) + _SIZE_BYTES:
        raise EOFError("it ends early")
    if (
        not head.startswith(_HEADER[_MAGIC_AND_FLAGS])
        or head[_EXTRA_FIELD] != _HEADER[_EXTRA_FIELD]
    ):
        raise ValueError("it is not in bgzip's blocks")
    block_size = int.from_bytes(head[-_SIZE_BYTES:], "little") + 1
    rest = file.read(max(0, block_size - len(head)))
    decompressor = zlib.decompressobj(_GZIP_WBITS)
    try:
        data = decompressor.decompress(head + rest)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not decompressor.eof or decompressor.unused_data:
        raise ValueError("a block does not have the size that it states")
    return data


def _compress_blocks(data: bytes) -> bytes:
    """Return `data` as consecutive BGZF blocks."""
    output = []
    for start in range(0, len(data), _BLOCK_DATA_BYTES):
        piece = data[start : start + _BLOCK_DATA_BYTES]
        body = isal_zlib.compress(piece, _COMPRESSION_LEVEL, wbits=_RAW_WBITS)
        if len(body) > len(piece):
            # Store the piece uncompressed, so that the block stays within 64 KiB.
            body = zlib.compress(piece, level=0, wbits=_RAW_WBITS)
        block_size = len(_HEADER) + _SIZE_BYTES + len(body) + _TRAILER.size
        trailer = _TRAILER.pack(isal_zlib.crc32(piece), len(piece))
        output += [_HEADER, (block_size - 1).to_bytes(_SIZE_BYTES, "little"), body, trailer]
    return b"".join(output)
