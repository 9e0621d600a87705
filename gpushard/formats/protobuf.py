"""Walk a protocol buffer's fields without its schema, and without copying their content."""

from collections.abc import Iterator

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number that begins at `at`, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut off")


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number and value. Raises ValueError if this is not a whole message."""
    at = 0
    while at < len(message):
        key, at = varint(message, at)
        number, wire_type = divmod(key, 8)
        if not number or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise ValueError("a field has no known type")
        if wire_type == _VARINT:
            value, at = varint(message, at)
            yield number, value
            continue
        if wire_type == _DELIMITED:
            size, at = varint(message, at)
        else:
            size = 8 if wire_type == _FIXED64 else 4
        content, at = message[at : at + size], at + size
        if at > len(message):
            raise ValueError("a field is cut off")
        yield number, content if wire_type == _DELIMITED else int.from_bytes(content, "little")


def parts(message: memoryview, number: int) -> list[memoryview]:
    """The messages or strings in one field."""
    return [v for n, v in fields(message) if n == number and isinstance(v, memoryview)]


def integer(message: memoryview, number: int) -> int:
    """A field that is left out has the value 0."""
    return next((v for n, v in fields(message) if n == number and isinstance(v, int)), 0)
