"""Read the float32 variables of a TensorFlow checkpoint, without TensorFlow.

The only other reader of this format is TensorFlow, whose import takes more time and memory than
everything else that a deepsignal worker loads.

A checkpoint's index file is an uncompressed LevelDB table. The table maps the name of each variable
to a message that tensor_bundle.proto defines. Any damage to the checkpoint raises ValueError.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from gpushard.formats import protobuf

# Fields of the header message, which the table stores under the empty name.
_HEADER_FILE_COUNT = 1
_HEADER_BIG_ENDIAN = 2
# Fields of a variable's message.
_ENTRY_DTYPE = 1
_ENTRY_SHAPE = 2
_ENTRY_FILE_NUMBER = 3
_ENTRY_OFFSET = 4
_ENTRY_SIZE = 5
_ENTRY_CHECKSUM = 6
# The field of a shape that lists the axes, and the field of an axis that holds its length.
_SHAPE_AXIS = 2
_AXIS_LENGTH = 1
#: The value of `_ENTRY_DTYPE` for float32.
_DTYPE_FLOAT32 = 1

_FLOAT32_BYTES = 4
_UINT32_BYTES = 4
_FOOTER_BYTES = 48
_CHECKSUM_MASK_DELTA = 0xA282EAD8


class Checkpoint:
    """A checkpoint, which consists of the files PREFIX.index and PREFIX.data-*."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        index = memoryview(Path(f"{prefix}.index").read_bytes())
        self._entries = dict(_table_entries(index))
        self._header = self._entries.pop("", memoryview(b""))
        #: The shape of each variable, by its name.
        self.shapes = {name: _parse_shape(entry) for name, entry in self._entries.items()}

    def read(self, name: str) -> NDArray[np.float32]:
        """Read a variable, and verify its checksum."""
        entry = self._entries.get(name)
        if entry is None:
            raise ValueError(f"it has no variable {name}")
        dtype = protobuf.integer(entry, _ENTRY_DTYPE)
        size = protobuf.integer(entry, _ENTRY_SIZE)
        if dtype != _DTYPE_FLOAT32 or size != _FLOAT32_BYTES * math.prod(self.shapes[name]):
            raise ValueError(f"{name} is not one array of float32")
        file_number = protobuf.integer(entry, _ENTRY_FILE_NUMBER)
        file_count = protobuf.integer(self._header, _HEADER_FILE_COUNT)
        with open(f"{self._prefix}.data-{file_number:05}-of-{file_count:05}", "rb") as file:
            file.seek(protobuf.integer(entry, _ENTRY_OFFSET))
            data = file.read(size)
        if len(data) < size or _checksum(data) != protobuf.integer(entry, _ENTRY_CHECKSUM):
            raise ValueError(f"{name} does not match its checksum")
        byte_order = ">" if protobuf.integer(self._header, _HEADER_BIG_ENDIAN) else "<"
        return np.frombuffer(data, f"{byte_order}f4").reshape(self.shapes[name])


def _parse_shape(entry: memoryview) -> tuple[int, ...]:
    lengths = []
    for shape in protobuf.submessages(entry, _ENTRY_SHAPE):
        for axis in protobuf.submessages(shape, _SHAPE_AXIS):
            lengths.append(protobuf.integer(axis, _AXIS_LENGTH))
    return tuple(lengths)


def _table_entries(table: memoryview) -> Iterator[tuple[str, memoryview]]:
    """Yield the keys and values of a LevelDB table."""
    # The footer holds two block handles. A handle is the offset and the size of a block.
    footer = table[-_FOOTER_BYTES:]
    # Skip the first handle, whose block is empty in a checkpoint.
    _, position = protobuf.varint(footer, 0)
    _, position = protobuf.varint(footer, position)
    # The second handle locates the index block, whose values are the handles of the data blocks.
    for _, handle in _block_entries(_read_block(table, footer[position:])):
        yield from _block_entries(_read_block(table, handle))


def _read_block(table: memoryview, handle: memoryview) -> memoryview:
    """Return the block that a handle locates, after verifying the block's checksum."""
    start, position = protobuf.varint(handle, 0)
    size, _ = protobuf.varint(handle, position)
    stop = start + size
    # The block is followed by one byte for the type of compression, and a checksum of both.
    checksum_start = stop + 1
    compression = table[stop:checksum_start]
    checksum = int.from_bytes(table[checksum_start : checksum_start + _UINT32_BYTES], "little")
    if _checksum(bytes(table[start:checksum_start])) != checksum:
        raise ValueError("its index does not match its checksum")
    if any(compression):
        raise ValueError("its index is compressed, which TensorFlow does not do")
    return table[start:stop]


def _block_entries(block: memoryview) -> Iterator[tuple[str, memoryview]]:
    """Yield the keys and values of a block."""
    # The entries are followed by a list of offsets, and then by the length of that list.
    offset_count = int.from_bytes(block[-_UINT32_BYTES:], "little")
    entries_end = len(block) - _UINT32_BYTES * (offset_count + 1)
    position = 0
    key = b""
    while position < entries_end:
        # A key is stored as the length of the prefix shared with the previous key, and a suffix.
        prefix_size, position = protobuf.varint(block, position)
        suffix_size, position = protobuf.varint(block, position)
        value_size, position = protobuf.varint(block, position)
        value_start = position + suffix_size
        key = key[:prefix_size] + block[position:value_start]
        position = value_start + value_size
        yield key.decode(errors="replace"), block[value_start:position]


def _checksum(data: bytes) -> int:
    """Return the CRC-32C of the data, masked as LevelDB stores it."""
    crc: int = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + _CHECKSUM_MASK_DELTA) & 0xFFFFFFFF
