"""Read the fields of a protocol buffer without its schema, and without copying their content."""

from collections.abc import Iterator

# The wire types, which say how a field's value is encoded.
_VARINT = 0
_FIXED64 = 1
_LENGTH_DELIMITED = 2
_FIXED32 = 5

_MAX_VARINT_BYTES = 10


def varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Decode the variable-length integer at `offset`. Return its value and the offset after it."""
    # Each byte holds seven bits of the value, lowest first. The top bit says that more follow.
    value = 0
    for index, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("a number is cut off")


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield the number and the value of each field. Raise ValueError for a malformed message."""
    offset = 0
    while offset < len(message):
        tag, offset = varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        if not field_number or wire_type not in (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32):
            raise ValueError("a field has no known type")
        if wire_type == _VARINT:
            value, offset = varint(message, offset)
            yield field_number, value
            continue
        if wire_type == _LENGTH_DELIMITED:
            size, offset = varint(message, offset)
        else:
            size = 8 if wire_type == _FIXED64 else 4
        content = message[offset : offset + size]
        offset += size
        if offset > len(message):
            raise ValueError("a field is cut off")
        if wire_type == _LENGTH_DELIMITED:
            yield field_number, content
        else:
            yield field_number, int.from_bytes(content, "little")


def submessages(message: memoryview, field_number: int) -> list[memoryview]:
    """Return every value of a field that holds messages or strings."""
    return [
        value
        for number, value in fields(message)
        if number == field_number and isinstance(value, memoryview)
    ]


def integer(message: memoryview, field_number: int) -> int:
    """Return the value of an integer field, or 0 if the field is absent."""
    for number, value in fields(message):
        if number == field_number and isinstance(value, int):
            return value
    return 0
