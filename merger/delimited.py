"""Write columns as CSV or TSV. Floats take the shortest form that reads back the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpushard.formats.cells import quoted

BYTES_AT_ONCE = 1 << 18  # as text they take some twenty times as much


def header(widths: Mapping[str, int], delimiter: bytes) -> bytes:
    """A column that takes several cells has a numbered name for each."""
    names = (
        name if width == 1 else f"{name}_{n}"
        for name, width in widths.items()
        for n in range(width)
    )
    return delimiter.join(quoted(_text(name), delimiter) for name in names) + b"\n"


def lines(columns: Sequence[Sequence[bytes]], delimiter: bytes) -> bytes:
    """A row whose only cell is empty is quoted, as a reader would skip a blank line."""
    return b"".join((delimiter.join(row) or b'""') + b"\n" for row in zip(*columns, strict=True))


def of_array(rows: Any, delimiter: bytes) -> list[bytes]:
    """Each row's values, joined. A masked value is an empty cell."""
    if rows.dtype.names:
        fields = [of_array(rows[field], delimiter) for field in rows.dtype.names]
        return [delimiter.join(row) for row in zip(*fields, strict=True)]
    flat = rows.reshape(len(rows), -1)
    if rows.dtype.kind in "SUO":
        return [
            delimiter.join(quoted(_text(value), delimiter) for value in row)
            for row in flat.tolist()
        ]
    words = flat.astype("S")
    return [
        delimiter.join(row)
        for row in (words.filled(b"") if hasattr(words, "mask") else words).tolist()
    ]


def _text(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if value is None or isinstance(value, bytes):
        return value or b""
    return b",".join(value.astype("S").tolist())
