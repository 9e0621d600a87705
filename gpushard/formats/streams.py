"""Read a file or a pipe from start to end, decompressing it if need be."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gpushard.base import InputError
from gpushard.base.storage import CHUNK, PIPE
from gpushard.formats import format_table


def blocks(path: Path) -> Iterator[bytes]:
    """Each block but the last has `CHUNK` bytes."""
    with ExitStack() as stack:
        raw = _Watched(
            sys.stdin.buffer if path == Path(PIPE) else stack.enter_context(open(path, "rb"))
        )
        stream, format = io.BufferedReader(raw), format_table.of_bytes(raw.head)
        if format and format.is_opaque:
            raise format_table.unsupported_input_error(str(path), format)
        if format and not format.compression and not format.is_text:
            raise InputError(
                f"{path} is {format.name.upper()}, not text. Such an input must be a file."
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


def opened(path: Path) -> io.BufferedReader:
    """The same bytes as a file."""
    return io.BufferedReader(_Joined(blocks(path)))


class _Watched(io.RawIOBase):
    """A stream whose start can be looked at first, and whose end is remembered."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.head = self._unread = stream.read(4096)
        self.tail = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        data = self._unread or self._stream.read(len(buffer))
        self._unread = data[len(buffer) :]
        data = data[: len(buffer)]
        buffer[: len(data)] = data
        self.tail = (self.tail + data[-16:])[-16:]
        return len(data)


class _Joined(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
