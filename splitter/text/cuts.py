"""Find the record boundaries nearest to wanted offsets in a text file."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from gpushard.formats.text import BLOCK, MAX_RECORD, TOO_LONG, FramingError, Lines, blocks
from gpushard.formats.text_layout import Layout
from gpushard.splitter.options import within_limit

_FIRST_READ = 1 << 13
_ALWAYS_SCANNED = 256_000_000
_PROBES = 64
_NEAR = 1 << 16
_ALONE = object()  # the key of a record that belongs to no group


class Cutter:
    """Shown a stream block by block, it says where shards begin.

    A shard never begins with a blank line, so none is without a record.
    """

    def __init__(self, layout: Layout, targets: Iterable[int], offset: int) -> None:
        self._layout = layout
        self._targets = iter(targets)
        self._target = next(self._targets, None)
        self._offset = offset
        self._last: bytes | None = None  # the latest record that is not blank

    def feed(self, block: bytes) -> Iterator[int]:
        """The offsets within `block` at which a shard begins."""
        start, self._offset = self._offset, self._offset + len(block)
        if self._target is None:
            return
        framing = self._layout.framing
        if self._target >= self._offset and self._last and self._key(self._last) is _ALONE:
            return
        records = framing.split(block)
        if self._target >= self._offset:
            self._last = next(
                (r for r in reversed(records) if not framing.is_skipped(r)), self._last
            )
            return
        position = start
        for record in records:
            if not framing.is_skipped(record):
                if self._target is not None and position >= self._target and self._differs(record):
                    yield position - start
                    self._target = next((at for at in self._targets if at > position), None)
                self._last = record
            position += len(record)

    def _differs(self, record: bytes) -> bool:
        if self._last is None:
            return False
        return (key := self._key(record)) is _ALONE or key != self._key(self._last)

    def _key(self, record: bytes) -> object:
        return _key(self._layout, record)


def _key(layout: Layout, record: bytes) -> object:
    """Consecutive records with one key stay in one shard."""
    if layout.group_column is not None:
        return layout.key(record)
    return layout.framing.group(record) or _ALONE


def records(blocks: Iterable[bytes], framing: Lines, offset: int) -> Iterator[tuple[int, bytes]]:
    """Each record with its offset, in blocks that begin at `offset`."""
    for block in blocks:
        for record in framing.split(block):
            if not framing.is_skipped(record):
                yield offset, record
            offset += len(record)


def every(file: BinaryIO, layout: Layout, size: int, each: int) -> list[int]:
    """The offsets that bound shards of `each` records, or of more where a group goes on."""
    bounds, held, last = [file.seek(layout.data_start)], 0, b""
    try:
        for offset, record in records(blocks(file.read, layout.framing), layout.framing, bounds[0]):
            if held >= each and (
                (key := _key(layout, record)) is _ALONE or key != _key(layout, last)
            ):
                bounds.append(offset)
                held = 0
                within_limit(len(bounds))
            held, last = held + 1, record
    except FramingError as error:
        raise FramingError(layout.data_start + error.offset, str(error)) from None
    return [*bounds, size]


def find(file: BinaryIO, layout: Layout, size: int, count: int, *, read_through: bool) -> list[int]:
    """The offsets that bound up to `count` shards of about equal size."""
    start = layout.data_start
    count = min(count, size - start)
    targets = [start + (size - start) * step // count for step in range(1, count)]
    if layout.framing.marker:
        return [start, *_search(file, layout, start, targets), size]
    if not layout.framing.quoted:
        return [start, *_seek(file, layout, size, targets), size]
    if not read_through and not _may_quote(file, start, size):
        with suppress(FramingError):  # it landed inside a quoted cell after all
            return [start, *_seek(file, layout, size, targets), size]
    return [start, *_scan(file, layout, start, targets), size]


def _may_quote(file: BinaryIO, start: int, size: int) -> bool:
    """A large CSV is probed. If a quote hides between the probes, the shard's reader notices."""
    if size <= _ALWAYS_SCANNED:
        return True
    probes = (_read_at(file, size * step // _PROBES, 1 << 16) for step in range(_PROBES))
    # Often only the header is quoted, and a search for one byte is far quicker than a scan.
    rows = (_read_at(file, offset, BLOCK // 4) for offset in range(start, size, BLOCK // 4))
    return any(b'"' in probe for probe in probes) and any(b'"' in block for block in rows)


def _scan(file: BinaryIO, layout: Layout, start: int, targets: list[int]) -> Iterator[int]:
    cutter = Cutter(layout, targets, start)
    offset = file.seek(start)
    try:
        for block in blocks(file.read, layout.framing, _FIRST_READ):
            yield from (offset + cut for cut in cutter.feed(block))
            offset += len(block)
    except FramingError as error:
        raise FramingError(start + error.offset, str(error)) from None


def _seek(file: BinaryIO, layout: Layout, size: int, targets: list[int]) -> Iterator[int]:
    previous = layout.data_start
    for target in targets:
        if target > previous:
            # From the line that holds the byte before, so that a cut can fall on the target.
            start = line_start(file, target - 1, previous)
            _find(file, b"\n", target - 1, start)  # refuses an endless line without holding it
            previous = next(_scan(file, layout, start, [target]), size)
            if previous == size:
                return
            yield previous


def line_start(file: BinaryIO, offset: int, floor: int) -> int:
    """Where the last line that is not blank, and begins at or before `offset`, begins."""
    end, step, seen_text = offset + 1, _FIRST_READ, False
    while end > floor:
        begin = max(floor, end - step)
        chunk = _read_at(file, begin, end - begin)
        if not seen_text:
            chunk = chunk.rstrip(b" \r\n")
            seen_text = bool(chunk)
        if b"\n" in chunk:
            return begin + Lines().boundary(chunk)
        if offset - begin > MAX_RECORD:
            raise FramingError(begin, TOO_LONG)
        end, step = begin, min(2 * step, BLOCK)
    return floor


def _search(file: BinaryIO, layout: Layout, previous: int, targets: list[int]) -> Iterator[int]:
    """The next cut from each target, in a format whose records can be told from anywhere."""
    framing = layout.framing
    for target in targets:
        if target <= previous:
            continue
        found: int | None = previous - 1
        if target - previous > _NEAR:
            found = _find(file, b"\n" + framing.marker, target - 1, target)
            while found is not None and not _begins_record(file, framing, found + 1):
                found = _find(file, b"\n" + framing.marker, found + 1, found)
        if found is None:
            return
        cut: int | None = found + 1
        if target - previous <= _NEAR or framing.third_line:  # so that mates are not parted
            cut = next(_scan(file, layout, found + 1, [target]), None)
        if cut is None:
            return
        previous = cut
        yield cut


def _begins_record(file: BinaryIO, framing: Lines, offset: int) -> bool:
    """In FASTQ a line of qualities can begin with @ too, but then no + comes two lines later."""
    if not framing.third_line:
        return True
    first = _find(file, b"\n", offset, offset)
    second = None if first is None else _find(file, b"\n", first + 1, offset)
    return second is not None and _read_at(file, second + 1, 1) == framing.third_line


def _find(file: BinaryIO, wanted: bytes, offset: int, record: int) -> int | None:
    """Where `wanted` next occurs from `offset`, which lies in a record that began at `record`."""
    size = _FIRST_READ
    while offset - record <= MAX_RECORD:
        window = _read_at(file, offset, size + len(wanted) - 1)
        if (found := window.find(wanted)) >= 0:
            return offset + found
        if len(window) <= size - 1:
            return None
        offset, size = offset + size, min(2 * size, BLOCK)
    raise FramingError(record, TOO_LONG)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
