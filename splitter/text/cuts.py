"""Find where to cut a text file into shards.

A target is an offset at which a cut would ideally fall. The cut is placed before the first record
that begins at or after the target. If that would split a group, the cut moves to the group's end.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from gpushard.formats.text import (
    BLOCK_BYTES,
    MAX_RECORD,
    TOO_LONG_MESSAGE,
    FramingError,
    Lines,
    record_blocks,
)
from gpushard.formats.text_layout import Layout
from gpushard.splitter.options import check_shard_limit

_FIRST_READ_BYTES = 1 << 13
_PROBE_COUNT = 64
_PROBE_BYTES = 1 << 16
#: A target this close to the previous cut is reached by reading on from that cut, without seeking.
_NEAR_BYTES = 1 << 16
#: The group key of a record that belongs to no group.
_NO_GROUP = object()


class Cutter:
    """An object that is fed a stream block by block, and finds the cuts in it.

    A cut is never placed before a blank line, so every shard has at least one record.
    """

    def __init__(self, layout: Layout, targets: Iterable[int], offset: int) -> None:
        """Prepare for a stream that begins at `offset`. The targets must be in ascending order."""
        self._layout = layout
        self._targets = iter(targets)
        self._target = next(self._targets, None)
        self._offset = offset
        # The latest record seen. Blank lines do not count.
        self._previous: bytes | None = None

    def feed(self, block: bytes) -> Iterator[int]:
        """Yield the cuts in the next block of whole records, as offsets within that block."""
        block_start = self._offset
        self._offset += len(block)
        if self._target is None:
            return
        if self._target >= self._offset:
            self._skip(block)
            return
        framing = self._layout.framing
        position = block_start
        for record in framing.split(block):
            if not framing.is_skipped(record):
                is_past_target = self._target is not None and position >= self._target
                if is_past_target and self._can_cut_before(record):
                    yield position - block_start
                    self._target = next(
                        (later for later in self._targets if later > position), None
                    )
                self._previous = record
            position += len(record)

    def _skip(self, block: bytes) -> None:
        """Skip a block that has no target, but remember its last record if records form groups."""
        if self._previous and _group_key(self._layout, self._previous) is _NO_GROUP:
            return
        framing = self._layout.framing
        for record in reversed(framing.split(block)):
            if not framing.is_skipped(record):
                self._previous = record
                return

    def _can_cut_before(self, record: bytes) -> bool:
        return self._previous is not None and _begins_group(self._layout, record, self._previous)


def _group_key(layout: Layout, record: bytes) -> object:
    """Return the key of a record's group. Consecutive records with one key stay in one shard."""
    if layout.group_column is not None:
        return layout.group_key(record)
    return layout.framing.group(record) or _NO_GROUP


def _begins_group(layout: Layout, record: bytes, previous: bytes) -> bool:
    """Return whether a record may be separated from the previous record."""
    key = _group_key(layout, record)
    return key is _NO_GROUP or key != _group_key(layout, previous)


def records_with_offsets(
    blocks: Iterable[bytes], framing: Lines, offset: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the bytes of each record. The first block begins at `offset`."""
    for block in blocks:
        for record in framing.split(block):
            if not framing.is_skipped(record):
                yield offset, record
            offset += len(record)


def bounds_by_records(
    file: BinaryIO, layout: Layout, size: int, records_per_shard: int
) -> list[int]:
    """Return the offset of each shard, followed by `size`.

    A shard gets more than `records_per_shard` records if that is needed to finish a group.
    """
    start = file.seek(layout.data_start)
    bounds = [start]
    records_in_shard = 0
    previous = b""
    records = records_with_offsets(record_blocks(file.read, layout.framing), layout.framing, start)
    try:
        for offset, record in records:
            if records_in_shard >= records_per_shard and _begins_group(layout, record, previous):
                bounds.append(offset)
                records_in_shard = 0
                check_shard_limit(len(bounds))
            records_in_shard += 1
            previous = record
    except FramingError as error:
        raise FramingError(layout.data_start + error.offset, str(error)) from None
    return [*bounds, size]


def bounds_by_size(
    file: BinaryIO, layout: Layout, size: int, shard_count: int, *, always_scan: bool
) -> list[int]:
    """Return the offsets of up to `shard_count` shards of about equal size, followed by `size`.

    A quoted CSV cell can contain line ends, so a CSV file that may have quotes is read in full.
    With `always_scan`, a CSV file is read in full even if probing finds no quotes.
    """
    start = layout.data_start
    shard_count = min(shard_count, size - start)
    targets = [start + (size - start) * step // shard_count for step in range(1, shard_count)]
    if layout.framing.marker:
        return [start, *_cuts_by_marker(file, layout, targets), size]
    if not layout.framing.quoted:
        return [start, *_cuts_by_seeking(file, layout, size, targets), size]
    if not always_scan and not _may_have_quotes(file, start, size):
        with suppress(FramingError):  # A seek landed inside a quoted cell after all.
            return [start, *_cuts_by_seeking(file, layout, size, targets), size]
    return [start, *_cuts_by_scanning(file, layout, start, targets), size]


def _may_have_quotes(file: BinaryIO, start: int, size: int) -> bool:
    """Return whether a CSV file should be read in full, because its rows may contain quotes.

    The file is only probed. If a cut then falls inside a quoted cell that the probes missed,
    the shard's reader reports the problem.
    """
    probe_offsets = (size * step // _PROBE_COUNT for step in range(_PROBE_COUNT))
    if not any(b'"' in _read_at(file, offset, _PROBE_BYTES) for offset in probe_offsets):
        return False
    # Often only the header is quoted. Searching the rows for one byte is far quicker than a scan.
    chunk_size = BLOCK_BYTES // 4
    chunk_offsets = range(start, size, chunk_size)
    return any(b'"' in _read_at(file, offset, chunk_size) for offset in chunk_offsets)


def _cuts_by_scanning(
    file: BinaryIO, layout: Layout, start: int, targets: list[int]
) -> Iterator[int]:
    """Yield the cuts, by reading every record from the record that begins at `start`."""
    cutter = Cutter(layout, targets, start)
    offset = file.seek(start)
    try:
        for block in record_blocks(file.read, layout.framing, _FIRST_READ_BYTES):
            for cut in cutter.feed(block):
                yield offset + cut
            offset += len(block)
    except FramingError as error:
        raise FramingError(start + error.offset, str(error)) from None


def _cuts_by_seeking(
    file: BinaryIO, layout: Layout, size: int, targets: list[int]
) -> Iterator[int]:
    """Yield the cuts, by reading only near each target. Every record must be a single line."""
    cut = layout.data_start
    for target in targets:
        if target <= cut:
            continue
        # Start at the line before the target, so that the cut can fall on the target itself.
        start = _line_start(file, target - 1, cut)
        # This search rejects a line that is too long, without holding the line in memory.
        _find(file, b"\n", target - 1, start)
        cut = next(_cuts_by_scanning(file, layout, start, [target]), size)
        if cut == size:
            return
        yield cut


def _line_start(file: BinaryIO, offset: int, lower_limit: int) -> int:
    """Search backwards from `offset` for the start of a line that is not blank.

    Return `lower_limit` if the search reaches that offset first.
    """
    chunk_end = offset + 1
    chunk_size = _FIRST_READ_BYTES
    has_seen_text = False
    while chunk_end > lower_limit:
        chunk_start = max(lower_limit, chunk_end - chunk_size)
        chunk = _read_at(file, chunk_start, chunk_end - chunk_start)
        if not has_seen_text:
            chunk = chunk.rstrip(b" \r\n")
            has_seen_text = bool(chunk)
        if b"\n" in chunk:
            return chunk_start + chunk.rindex(b"\n") + 1
        if offset - chunk_start > MAX_RECORD:
            raise FramingError(chunk_start, TOO_LONG_MESSAGE)
        chunk_end = chunk_start
        chunk_size = min(2 * chunk_size, BLOCK_BYTES)
    return lower_limit


def _cuts_by_marker(file: BinaryIO, layout: Layout, targets: list[int]) -> Iterator[int]:
    """Yield the cuts in a format such as FASTA, where a marker begins every record."""
    previous_cut = layout.data_start
    for target in targets:
        if target <= previous_cut:
            continue
        if target - previous_cut <= _NEAR_BYTES:
            cut = next(_cuts_by_scanning(file, layout, previous_cut, [target]), None)
        else:
            cut = _next_record_start(file, layout.framing, target)
            if cut is not None and layout.framing.third_line:
                # This FASTQ record could be the previous record's mate, so scan on to a safe cut.
                cut = next(_cuts_by_scanning(file, layout, cut, [target]), None)
        if cut is None:
            return
        yield cut
        previous_cut = cut


def _next_record_start(file: BinaryIO, framing: Lines, target: int) -> int | None:
    """Return where the first record at or after `target` begins, or None if there is no record."""
    pattern = b"\n" + framing.marker
    line_end = _find(file, pattern, target - 1, target)
    while line_end is not None:
        if _begins_record(file, framing, line_end + 1):
            return line_end + 1
        line_end = _find(file, pattern, line_end + 1, line_end)
    return None


def _begins_record(file: BinaryIO, framing: Lines, offset: int) -> bool:
    """Return whether the line at `offset`, which begins with the marker, really begins a record.

    In FASTQ, a line of qualities can also begin with @. Only a real record has + two lines later.
    """
    if not framing.third_line:
        return True
    first_end = _find(file, b"\n", offset, offset)
    if first_end is None:
        return False
    second_end = _find(file, b"\n", first_end + 1, offset)
    return second_end is not None and _read_at(file, second_end + 1, 1) == framing.third_line


def _find(file: BinaryIO, pattern: bytes, offset: int, record_start: int) -> int | None:
    """Return where `pattern` first occurs at or after `offset`, or None at the end of the file.

    Raise FramingError if the search gets more than `MAX_RECORD` bytes beyond `record_start`.
    """
    size = _FIRST_READ_BYTES
    while offset - record_start <= MAX_RECORD:
        # The windows overlap, so that a pattern across their border is found.
        window = _read_at(file, offset, size + len(pattern) - 1)
        position = window.find(pattern)
        if position >= 0:
            return offset + position
        if len(window) < size:
            return None
        offset += size
        size = min(2 * size, BLOCK_BYTES)
    raise FramingError(record_start, TOO_LONG_MESSAGE)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
