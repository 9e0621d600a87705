"""Read the float32 variables of a TensorFlow checkpoint, without TensorFlow.

Its only other reader comes with TensorFlow, whose import costs more time and memory than all else
that a deepsignal worker loads. The index is an uncompressed LevelDB table, from each variable's
name to a message that tensor_bundle.proto describes. Whatever is damaged raises ValueError.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from gpushard.formats import protobuf

_FOOTER_BYTES = 48
_FILES, _BIG_ENDIAN = 1, 2  # the fields of the header, which has the empty name
_TYPE, _SHAPE, _FILE, _OFFSET, _SIZE, _CHECKSUM = range(1, 7)  # and those of a variable
_AXIS, _LENGTH = 2, 1
_FLOAT32 = 1


class Checkpoint:
    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self._entries = dict(_table(memoryview(Path(f"{prefix}.index").read_bytes())))
        self._header = self._entries.pop("", memoryview(b""))
        self.shapes = {name: _shape(entry) for name, entry in self._entries.items()}

    def read(self, name: str) -> NDArray[np.float32]:
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"it has no variable {name}")
        kind, number, offset, size, checksum = (
            protobuf.integer(entry, field) for field in (_TYPE, _FILE, _OFFSET, _SIZE, _CHECKSUM)
        )
        if kind != _FLOAT32 or size != 4 * math.prod(self.shapes[name]):
            raise ValueError(f"{name} is not one array of float32")
        files = protobuf.integer(self._header, _FILES)
        with open(f"{self._prefix}.data-{number:05}-of-{files:05}", "rb") as file:
            file.seek(offset)
            data = file.read(size)
        if len(data) < size or _checksum(data) != checksum:
            raise ValueError(f"{name} does not match its checksum")
        order = ">" if protobuf.integer(self._header, _BIG_ENDIAN) else "<"
        return np.frombuffer(data, f"{order}f4").reshape(self.shapes[name])


def _shape(entry: memoryview) -> tuple[int, ...]:
    shapes = protobuf.parts(entry, _SHAPE)
    axes = (axis for shape in shapes for axis in protobuf.parts(shape, _AXIS))
    return tuple(protobuf.integer(axis, _LENGTH) for axis in axes)


def _table(table: memoryview) -> Iterator[tuple[str, memoryview]]:
    footer, at = table[-_FOOTER_BYTES:], 0
    for _ in range(2):  # past the offset and size of a block that checkpoints leave empty
        _, at = protobuf.varint(footer, at)
    for _, place in _block(table, footer[at:]):
        yield from _block(table, place)


def _block(table: memoryview, place: memoryview) -> Iterator[tuple[str, memoryview]]:
    """A block's keys and values. Each key says how much it shares with the one before it."""
    start, at = protobuf.varint(place, 0)
    stop = start + protobuf.varint(place, at)[0]
    block, compression, checksum = table[start:stop], table[stop : stop + 1], table[stop + 1 :][:4]
    if _checksum(bytes(table[start : stop + 1])) != int.from_bytes(checksum, "little"):
        raise ValueError("its index does not match its checksum")
    if any(compression):
        raise ValueError("its index is compressed, which TensorFlow does not do")
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")  # a list of offsets follows
    at, key = 0, b""
    while at < end:
        shared, at = protobuf.varint(block, at)
        own, at = protobuf.varint(block, at)
        size, at = protobuf.varint(block, at)
        key = key[:shared] + block[at : at + own]
        yield key.decode(errors="replace"), block[at + own : at + own + size]
        at += own + size


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as LevelDB stores it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
