"""Read and write Zstandard."""

import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from gpushard.base import parallel, storage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_FRAME_BYTES = 1 << 22
_READING: dict[int, int] = {
    zstd.DecompressionParameter.window_log_max: 31
}  # as `zstd --long` needs
_WRITING: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


def decompressed(stream: BinaryIO, size: int) -> Iterator[bytes]:
    try:
        with zstd.ZstdFile(stream, options=_READING) as file:
            while block := file.read(size):
                yield block
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None


def lacks_end(head: bytes, tail: bytes) -> bool:
    return False  # a frame that is cut off shows when it is read, and nothing follows the last


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    frames = storage.rechunked(chunks, _FRAME_BYTES)
    return parallel.ordered(lambda text: zstd.compress(text, options=_WRITING), frames)
