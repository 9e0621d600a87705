"""Read and write Zstandard. This module implements `protocols.Compression`."""

import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from gpushard.base import parallel, storage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FRAME_BYTES = 1 << 22
# Files that were written with `zstd --long` need a larger window than the default.
_READ_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_WRITE_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


def decompressed(stream: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield the data of a Zstandard stream in blocks of `size` bytes."""
    try:
        with zstd.ZstdFile(stream, options=_READ_OPTIONS) as file:
            while block := file.read(size):
                yield block
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None


def lacks_end(head: bytes, tail: bytes) -> bool:
    """Return False: Zstandard has no end marker, and a truncated frame fails when it is read."""
    return False


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Compress the chunks into independent frames, in parallel."""
    frames = storage.rechunked(chunks, _FRAME_BYTES)
    return parallel.ordered(lambda data: zstd.compress(data, options=_WRITE_OPTIONS), frames)
