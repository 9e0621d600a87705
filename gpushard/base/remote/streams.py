"""Read a remote file as a seekable stream, and fetch ahead what the reader has said it needs."""

import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from gpushard.base.remote import stores

#: The ranges of bytes that a reader will need, in steps. The steps are read one after another. The
#: ranges of one step are read side by side, as the columns of a Parquet row group are.
ReadingOrder = Sequence[Sequence[range]]

#: A reader often wants only its first few records, so the first pieces are small.
_FIRST_PIECE_BYTES = 1 << 18
_MAX_PIECE_BYTES = 1 << 21
#: The most bytes that are fetched ahead of the reader.
_MAX_AHEAD_BYTES = 1 << 25
#: A reader may measure its first records and then begin again, so this much of a start is kept.
_REREAD_BYTES = 1 << 23
#: Small ranges are fetched with one request if they are at most this far apart.
_MAX_GAP_BYTES = 1 << 12
#: An unannounced read fetches at least this much. It covers the detection of any format.
_MIN_BLOCK_BYTES = 68 << 10
_MAX_BLOCK_BYTES = 1 << 23
_KEPT_BLOCKS = 2


@dataclass(frozen=True)
class _RangePiece:
    """The bytes of one request."""

    start: int
    stop: int
    first_step: int
    last_step: int
    #: The start of the range that the piece was cut from.
    range_start: int
    #: The fraction of that range that precedes the piece.
    progress: float


class RangeStream(io.RawIOBase):
    """A stream over a function that fetches the bytes from a start to a stop."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, order: ReadingOrder) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        # The pieces in the order in which they will be needed. A piece's number is its index here.
        self._pieces = _plan_pieces(order)
        self._numbers_by_offset = sorted(range(len(self._pieces)), key=self._start_of)
        self._held: dict[int, Future[bytes]] = {}
        self._next_to_request = 0
        self._furthest_used = -1
        self._used_bytes = 0
        self._ahead_bytes = 0
        # The offset and the bytes of the latest blocks that were fetched without announcement.
        self._blocks: list[tuple[int, bytes]] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise ValueError("an offset lies before the start of the file")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        """Return `size` bytes, or fewer only at the end of the file."""
        stop = self._size
        if size is not None and size >= 0:
            stop = min(stop, self._position + size)
        parts = []
        while self._position < stop:
            parts.append(self._read_some(stop - self._position))
        return b"".join(parts)

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        if self._position >= self._size or not len(buffer):
            return 0
        data = self._read_some(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        for future in self._held.values():
            future.cancel()
        self._held.clear()
        self._blocks.clear()
        super().close()

    def _read_some(self, size: int) -> memoryview:
        """Return up to `size` bytes from the piece or block that holds the current position."""
        start, data = self._announced_piece() or self._unannounced_block(size)
        part = memoryview(data)[self._position - start :][:size]
        self._position += len(part)
        return part

    def _start_of(self, number: int) -> int:
        return self._pieces[number].start

    def _announced_piece(self) -> tuple[int, bytes] | None:
        """Return the offset and bytes of the piece at the current position, if there is one."""
        index = bisect_right(self._numbers_by_offset, self._position, key=self._start_of) - 1
        if index < 0:
            return None
        number = self._numbers_by_offset[index]
        piece = self._pieces[number]
        if self._position >= piece.stop:
            return None
        if number not in self._held:
            self._request(number)
        if number > self._furthest_used:
            self._advance_to(number)
        return piece.start, self._held[number].result()

    def _advance_to(self, number: int) -> None:
        """Note that the reader has reached a piece. Drop what it has left, and fetch further."""
        current = self._pieces[number]
        for passed in range(self._furthest_used + 1, number + 1):
            if passed < self._next_to_request:
                self._ahead_bytes -= self._pieces[passed].stop - self._pieces[passed].start
        self._furthest_used = number
        self._next_to_request = max(self._next_to_request, number + 1)
        self._used_bytes += current.stop - current.start
        for held in list(self._held):
            if _is_left_behind(self._pieces[held], current):
                self._held.pop(held).cancel()
        # The look-ahead grows with the reading, so a reader that stops early wastes little.
        limit = min(_MAX_AHEAD_BYTES, 2 * self._used_bytes)
        while self._next_to_request < len(self._pieces) and self._ahead_bytes < limit:
            piece = self._pieces[self._next_to_request]
            self._request(self._next_to_request)
            self._ahead_bytes += piece.stop - piece.start
            self._next_to_request += 1

    def _request(self, number: int) -> None:
        piece = self._pieces[number]
        self._held[number] = stores.in_background(self._fetch, piece.start, piece.stop)

    def _unannounced_block(self, size: int) -> tuple[int, bytes]:
        """Return a block that holds the current position. Blocks grow while reading goes on."""
        length = max(size, _MIN_BLOCK_BYTES)
        for start, data in self._blocks:
            if start <= self._position < start + len(data):
                return start, data
            if self._position == start + len(data):
                length = max(length, 2 * len(data))
        stop = min(self._size, self._position + min(length, _MAX_BLOCK_BYTES))
        block = (self._position, self._fetch(self._position, stop))
        self._blocks = [*self._blocks, block][-_KEPT_BLOCKS:]
        return block


def _is_left_behind(piece: _RangePiece, current: _RangePiece) -> bool:
    """Return whether a reader that has reached `current` has no more use for `piece`.

    The piece just before `current` in the same range is kept, because readers step back a little.
    """
    if piece.last_step < current.first_step:
        return True
    if current.first_step == 0 and piece.stop - piece.range_start <= _REREAD_BYTES:
        return False
    return piece.range_start == current.range_start and piece.stop < current.start


def _plan_pieces(order: ReadingOrder) -> list[_RangePiece]:
    """Cut large ranges and join small ones. Return the pieces in the order of their use."""
    pieces: list[_RangePiece] = []
    for step, ranges in enumerate(order):
        for byte_range in sorted(ranges, key=lambda byte_range: byte_range.start):
            first_size = _MAX_PIECE_BYTES if step else _FIRST_PIECE_BYTES
            cut = list(_cut(byte_range, step, first_size))
            if len(cut) == 1 and pieces and _can_join(pieces[-1], cut[0]):
                pieces[-1] = replace(pieces[-1], stop=cut[0].stop, last_step=step)
            else:
                pieces += cut
    return sorted(pieces, key=lambda piece: (piece.first_step, piece.progress))


def _cut(byte_range: range, step: int, size: int) -> Iterator[_RangePiece]:
    start = byte_range.start
    while start < byte_range.stop:
        stop = min(start + size, byte_range.stop)
        progress = (start - byte_range.start) / len(byte_range)
        yield _RangePiece(start, stop, step, step, byte_range.start, progress)
        start = stop
        size = min(2 * size, _MAX_PIECE_BYTES)


def _can_join(earlier: _RangePiece, later: _RangePiece) -> bool:
    """Return whether a small range can be added to the request for the small range before it."""
    is_near = 0 <= later.start - earlier.stop <= _MAX_GAP_BYTES
    is_small = later.stop - earlier.start <= _MAX_PIECE_BYTES
    return is_near and is_small and earlier.start == earlier.range_start
