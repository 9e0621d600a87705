"""Find the record batches of an Arrow IPC file or stream, without reading their data.

pyarrow tells neither where a batch lies nor how many rows it has, unless it reads the batch. Both
facts are in the FlatBuffers tables that Arrow's Message.fbs and File.fbs define.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

FILE_MAGIC = b"ARROW1"
#: The bytes before each message's length.
CONTINUATION = b"\xff\xff\xff\xff"

# The values of a message's header type.
SCHEMA = 1
DICTIONARY = 2
BATCH = 3

# The numbers of the fields that are read from the tables Message, RecordBatch and Footer.
_HEADER_TYPE_FIELD = 1
_HEADER_FIELD = 2
_BODY_LENGTH_FIELD = 3
_ROWS_FIELD = 0
_BATCH_BLOCKS_FIELD = 3
#: A block of a file's footer: the offset, the metadata's length, padding and the body's length.
_BLOCK = struct.Struct("<qi4xq")
_PREFIX_BYTES = 8


class IpcMessage(NamedTuple):
    """One message of a file or stream."""

    #: SCHEMA, DICTIONARY or BATCH.
    kind: int
    start: int
    stop: int
    #: The number of rows of a batch, and otherwise 0.
    rows: int


def is_stream(file: BinaryIO) -> bool:
    """Return whether a file begins with the schema of an Arrow stream."""
    file.seek(0)
    if file.read(len(CONTINUATION)) != CONTINUATION:
        return False
    try:
        first = read_message(file, 0)
    except (ValueError, struct.error):
        return False
    return first is not None and first.kind == SCHEMA


def stream_messages(file: BinaryIO, size: int) -> Iterator[IpcMessage]:
    """Yield the messages of a stream. Raise ValueError unless the stream is complete."""
    offset = 0
    while offset < size:
        message = read_message(file, offset)
        if message is None:
            if offset + _PREFIX_BYTES < size:
                raise ValueError("further data follow the end of the stream")
            return
        if message.stop > size:
            raise ValueError("its last batch is incomplete")
        yield message
        offset = message.stop
    raise ValueError("it has no end marker, which its writer adds when it is closed")


def batch_offsets(file: BinaryIO, size: int) -> list[int]:
    """Return the offset of each record batch that a file's footer lists."""
    tail_start = max(0, size - 4 - len(FILE_MAGIC))
    file.seek(tail_start)
    tail = file.read(size - tail_start)
    if not tail.endswith(FILE_MAGIC):
        raise ValueError("it has no footer")
    footer_length = _unpack("<i", tail, 0)
    file.seek(tail_start - footer_length)
    footer = file.read(footer_length)
    field = _find_field(footer, _follow(footer, 0), _BATCH_BLOCKS_FIELD)
    if field is None:
        return []
    vector = _follow(footer, field)
    blocks = footer[vector + 4 : vector + 4 + _unpack("<I", footer, vector) * _BLOCK.size]
    return [offset for offset, _, _ in _BLOCK.iter_unpack(blocks)]


def read_message(file: BinaryIO, offset: int) -> IpcMessage | None:
    """Describe the message at an offset. Return None for the end marker of a stream."""
    file.seek(offset)
    prefix = file.read(_PREFIX_BYTES)
    # Before Arrow 0.15, a message began directly with its length.
    length_offset = len(CONTINUATION) if prefix.startswith(CONTINUATION) else 0
    length = _unpack("<i", prefix, length_offset)
    if length == 0:
        return None
    if length < 0:
        raise ValueError(f"the message at byte {offset:,} has no valid length")
    metadata_start = file.seek(offset + length_offset + 4)
    metadata = file.read(length)
    table = _follow(metadata, 0)
    kind = _read_field("<B", metadata, table, _HEADER_TYPE_FIELD)
    header_field = _find_field(metadata, table, _HEADER_FIELD)
    body_length = _read_field("<q", metadata, table, _BODY_LENGTH_FIELD)
    if kind not in (SCHEMA, DICTIONARY, BATCH) or header_field is None or body_length < 0:
        raise ValueError(f"the message at byte {offset:,} is not part of a table")
    rows = 0
    if kind == BATCH:
        rows = _read_field("<q", metadata, _follow(metadata, header_field), _ROWS_FIELD)
    return IpcMessage(kind, offset, metadata_start + length + body_length, rows)


def _unpack(layout: str, data: bytes, offset: int) -> int:
    return int(struct.unpack_from(layout, data, offset)[0])


def _follow(data: bytes, position: int) -> int:
    """Return the position that the offset at `position` points to."""
    return position + _unpack("<I", data, position)


def _find_field(data: bytes, table: int, number: int) -> int | None:
    """Return the position of a table's field, or None if the field has its default value."""
    vtable = table - _unpack("<i", data, table)
    slot = 4 + 2 * number
    if slot >= _unpack("<H", data, vtable):
        return None
    offset = _unpack("<H", data, vtable + slot)
    return table + offset if offset else None


def _read_field(layout: str, data: bytes, table: int, number: int) -> int:
    position = _find_field(data, table, number)
    return 0 if position is None else _unpack(layout, data, position)
