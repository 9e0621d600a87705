"""Parse deepsignal's feature rows into arrays, in bulk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.models.deepsignal.weights import BASES
from gpushard.models.runtimes.operations import Floats

_COLUMNS = 12
_KMER = 6
_LISTS = {7: "means", 8: "deviations", 9: "lengths", 10: "signals"}
_CODES = np.full(256, -1, np.int32)
_CODES[list(BASES.encode())] = range(len(BASES))


@dataclass(frozen=True)
class Shape:
    bases: int  # k
    signals: int  # S


def shape_of(row: bytes, place: str) -> Shape:
    cells = _clean(row).split(b"\t")
    if len(cells) != _COLUMNS:
        raise _miscount(place, len(cells))
    shape = Shape(len(cells[_KMER]), cells[10].count(b",") + 1)
    parse([row], shape, lambda _: place, allow_nan=True)
    return shape


def parse(
    rows: list[bytes], shape: Shape, locate: Callable[[int], str], *, allow_nan: bool
) -> dict[str, Any]:
    """The network's inputs, and under `site` and `kmer` the text that the calls repeat."""
    split = pc.split_pattern(pa.array(map(_clean, rows), pa.large_binary()), "\t")
    widths = pc.list_value_length(split).to_numpy()
    if (bad := _first(widths != _COLUMNS)) is not None:
        raise _miscount(locate(bad), widths[bad])
    kmers = pc.list_element(split, _KMER)
    *events, signals = (
        _numbers(pc.list_element(split, at), at, shape, locate, allow_nan) for at in _LISTS
    )
    return {
        "site": pc.binary_join(
            pc.list_slice(split, 0, _KMER), pa.scalar(b"\t", pa.large_binary())
        ).to_numpy(zero_copy_only=False),
        "kmer": kmers.to_numpy(zero_copy_only=False),
        "bases": _bases(kmers, shape, locate),
        "events": np.stack(events, axis=2),
        "signals": signals,
    }


def _clean(row: bytes) -> bytes:
    """A spreadsheet quotes the cells that hold commas or quotes."""
    row = row.rstrip()
    return b"\t".join(map(_unquoted, row.split(b"\t"))) if b'"' in row else row


def _unquoted(cell: bytes) -> bytes:
    is_quoted = len(cell) > 1 and cell.startswith(b'"') and cell.endswith(b'"')
    return cell[1:-1].replace(b'""', b'"') if is_quoted else cell


def _bases(kmers: Any, shape: Shape, locate: Callable[[int], str]) -> Any:
    lengths = pc.binary_length(kmers).to_numpy()
    if (bad := _first(lengths != shape.bases)) is not None:
        raise InputError(
            f"{locate(bad)}: the k-mer has {lengths[bad]} bases, where the first row's has "
            f"{shape.bases}. All rows must be extracted with the same settings."
        )
    letters = np.frombuffer(b"".join(kmers.to_pylist()), np.uint8)
    codes = _CODES[letters].reshape(-1, shape.bases)
    if (bad := _first((codes < 0).any(axis=1))) is not None:
        raise InputError(
            f"{locate(bad)}: the k-mer {excerpt(kmers[bad].as_py())} has letters outside {BASES}."
        )
    return codes


def _numbers(
    cells: Any, column: int, shape: Shape, locate: Callable[[int], str], allow_nan: bool
) -> Floats:
    name = f"column {column + 1} ({_LISTS[column]})"
    wanted = shape.signals if _LISTS[column] == "signals" else shape.bases
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[: len(cells) + 1]
    commas = np.flatnonzero(np.frombuffer(text, np.uint8)[: bounds[-1]] == ord(","))
    lengths = np.diff(np.searchsorted(commas, bounds)) + 1
    if (bad := _first(lengths != wanted)) is not None:
        raise InputError(
            f"{locate(bad)}: {name} has {lengths[bad]} values, and the model is to be given "
            f"{wanted}. The row is damaged, or was extracted with other settings."
        )
    words = _words(text, bounds, commas.reshape(len(cells), wanted - 1))
    try:
        parsed = pc.cast(words, pa.float32()).buffers()[1]
        values: Floats = np.frombuffer(parsed, np.float32)[: len(words) : 2].copy()
    except pa.ArrowInvalid:
        values = np.array([_number(word) for word in words.to_pylist()[::2]], np.float32)
        allow_nan = False
    if not allow_nan and (bad := _first(~np.isfinite(values))) is not None:
        raise InputError(
            f"{locate(bad // wanted)}: {name} holds {excerpt(words[2 * bad].as_py())}, "
            "which is not a finite number."
        )
    return values.reshape(-1, wanted)


def _words(text: Any, bounds: Any, commas: Any) -> Any:
    """The lists' values, with a null for each comma between. Splitting would copy them all."""
    edges = np.empty((len(commas), commas.shape[1] + 1, 2), np.int64)
    edges[:, 0, 0], edges[:, 1:, 0] = bounds[:-1], commas + 1
    edges[:, :-1, 1], edges[:, -1, 1] = commas, bounds[1:]
    every_other = pa.py_buffer(b"\x55" * (edges.size // 8 + 1))
    buffers = [every_other, pa.py_buffer(edges), text]
    return pa.Array.from_buffers(pa.large_binary(), edges.size - 1, buffers)


def _number(word: bytes) -> float:
    try:
        return float(word)  # takes spaces around it, which pyarrow does not
    except ValueError:
        return float("nan")


def _first(flags: Any) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _miscount(place: str, found: int) -> InputError:
    return InputError(
        f"{place}: a deepsignal feature row has {_COLUMNS} tab-separated columns, and this one "
        f"has {found}. It is cut off, or is not such a row."
    )
