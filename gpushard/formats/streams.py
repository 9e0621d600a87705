"""Read a file or a pipe from start to end, decompressing it if necessary."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gpushard.base import InputError
from gpushard.base.block_stream import BlockStream
from gpushard.base.remote.files import File, open_whole
from gpushard.base.storage import CHUNK, PIPE
from gpushard.formats import format_table

_HEAD_BYTES = 4096
_TAIL_BYTES = 16


def read_blocks(path: File) -> Iterator[bytes]:
    """Yield the decompressed bytes of a text file, or of standard input if `path` is "-".

    Every block except the last has `CHUNK` bytes. Raise InputError if the data are in a binary
    format, or if compressed data are truncated or damaged.
    """
    with ExitStack() as stack:
        file = sys.stdin.buffer if path == Path(PIPE) else stack.enter_context(open_whole(path))
        raw = _HeadAndTailStream(file)
        stream = io.BufferedReader(raw)
        format = format_table.detect_in_bytes(raw.head)
        if format and format.is_opaque:
            raise format_table.unsupported_input_error(str(path), format)
        if format and not format.compression and not format.is_text:
            raise InputError(
                f"{path} is {format.name.upper()}, not text. An input in this format must be a "
                "file."
            )
        if not format or not format.compression:
            yield from iter(partial(stream.read, CHUNK), b"")
            return
        format.require()
        compression = format.compression()
        try:
            yield from compression.decompressed(stream, CHUNK)
            if compression.lacks_end(raw.head, raw.tail):
                raise EOFError
        except EOFError:
            raise InputError(
                f"{path} is cut off: its {format.name} data end early. Copy or download it again."
            ) from None
        except ValueError as error:
            raise InputError(
                f"{path} is a damaged {format.name} file ({error}). Copy it again."
            ) from None


def open_decompressed(path: File) -> io.BufferedReader:
    """Return a file object that reads the bytes of `read_blocks(path)`."""
    return io.BufferedReader(BlockStream(read_blocks(path)))


class _HeadAndTailStream(io.RawIOBase):
    """A wrapper that exposes the first and last bytes of a stream that may not be seekable.

    `head` is available before any read. `tail` holds the last bytes that have been read so far.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.head = stream.read(_HEAD_BYTES)
        self.tail = b""
        self._unread = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self._unread or self._stream.read(len(buffer))
        self._unread = data[len(buffer) :]
        data = data[: len(buffer)]
        buffer[: len(data)] = data
        self.tail = (self.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return len(data)
