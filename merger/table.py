"""Write results that are arrays as a text table, with a line for each row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gpushard.base import UsageError
from gpushard.formats import result_arrays
from gpushard.formats.arrays import row_bytes
from gpushard.merger import arrays
from gpushard.merger.results import Result

_BYTES_AT_ONCE = 1 << 18  # as text they take some twenty times as much


def joined(results: Sequence[Result], delimiter: bytes) -> Iterator[bytes]:
    columns = {name: column for name, column in arrays.survey(results).items() if column.shape}
    if not results[0].format and result_arrays.wants_header(results[0].path):
        names = (_names(name, math.prod(column.shape[1:])) for name, column in columns.items())
        yield delimiter.join(_quoted(one, delimiter) for group in names for one in group) + b"\n"
    step = max(1, _BYTES_AT_ONCE // (sum(map(row_bytes, columns.values())) or 1))
    for result in results:
        with result_arrays.opened(result.path, result.format) as found:
            lengths = {found[name].shape[0] for name in columns}
            if len(lengths) > 1:
                raise UsageError(
                    f"The datasets of shard {result.receipt.shard} differ in length, so they do "
                    "not form a table. Merge them into a .h5 file instead."
                )
            for start in range(0, max(lengths, default=0), step):
                cells = [_cells(found[name][start : start + step], delimiter) for name in columns]
                yield b"".join(delimiter.join(row) + b"\n" for row in zip(*cells, strict=True))


def _names(name: str, width: int) -> list[bytes]:
    names = [name] if width == 1 else [f"{name}_{number}" for number in range(width)]
    return [one.encode(errors="surrogateescape") for one in names]


def _cells(rows: Any, delimiter: bytes) -> list[bytes]:
    """Each row's values, joined. Floats take the shortest form that reads back the same."""
    if rows.dtype.names:
        fields = [_cells(rows[field], delimiter) for field in rows.dtype.names]
        return [delimiter.join(row) for row in zip(*fields, strict=True)]
    flat = rows.reshape(len(rows), -1)
    if rows.dtype.kind not in "SUO":
        return [delimiter.join(row) for row in flat.astype("S").tolist()]
    return [
        delimiter.join(_quoted(_text(value), delimiter) for value in row) for row in flat.tolist()
    ]


def _text(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return value if isinstance(value, bytes) else b",".join(value.astype("S").tolist())


def _quoted(cell: bytes, delimiter: bytes) -> bytes:
    special = (delimiter, b"\n", b"\r", b'"' if delimiter == b"," else b"\t")
    return b'"%b"' % cell.replace(b'"', b'""') if any(map(cell.__contains__, special)) else cell
