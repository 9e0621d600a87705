"""Parse deepsignal's feature rows into arrays, a whole batch at a time.

A row has twelve tab-separated columns. The first six describe the site, and the seventh is the
k-mer. The next four are comma-separated lists of numbers. The last is a label, which only
some callers need.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.models.deepsignal import number_lists
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.weights import BASES
from gpushard.models.runtimes.operations import Floats

_COLUMN_COUNT = 12
_KMER_COLUMN = 6
_SIGNALS_COLUMN = 10
#: The ways to write a label. pandas writes 0.0 and 1.0 if a column once had a missing value.
LABELS = {b"0": 0, b"1": 1, b"0.0": 0, b"1.0": 1}
#: The columns that hold lists of numbers, with their names in messages.
_LIST_COLUMNS = {7: "means", 8: "deviations", 9: "lengths", _SIGNALS_COLUMN: "signals"}
#: The code of each byte, or -1 if the byte is not a base.
_BASE_CODES = np.full(256, -1, np.int32)
_BASE_CODES[list(BASES.encode())] = range(len(BASES))

#: Arrays with one row for each site. "bases", "events" and "signals" are the network's inputs.
#: "site" (the first six columns) and "kmer" are text that is copied into the calls. "label" is
#: present only if it was asked for.
SiteArrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Shape:
    """The lengths of the features in one row."""

    bases: int  # The length of the k-mer.
    signals: int  # The number of values of the signal.


#: deepsignal's defaults for --kmer_len and --cent_signals_len.
DEFAULT_SHAPE = Shape(bases=17, signals=360)


def requested_shape(options: ReadOptions, default: Shape) -> Shape:
    """Return the shape in which features are to be extracted from reads."""
    return Shape(options.kmer_len or default.bases, options.cent_signals_len or default.signals)


def detect_shape(row: bytes, place: str) -> Shape:
    """Return a row's shape. If the row is malformed, raise an InputError that names `place`."""
    cells = _clean(row).split(b"\t")
    if len(cells) != _COLUMN_COUNT:
        raise _column_count_error(place, len(cells))
    shape = Shape(len(cells[_KMER_COLUMN]), cells[_SIGNALS_COLUMN].count(b",") + 1)
    parse([row], shape, lambda _: place, allow_nan=True)
    return shape


def parse(
    rows: list[bytes], shape: Shape, locate: Callable[[int], str], *, allow_nan: bool
) -> SiteArrays:
    """Parse a batch of rows. Raise InputError if any row is malformed.

    Args:
        rows: The rows, without their line ends.
        shape: The shape that every row must have.
        locate: Given a row's index, describes the row's place in the input.
        allow_nan: Whether to accept numbers that are not finite.
    """
    return _parse_regular(rows, shape) or _parse_any(rows, shape, locate, allow_nan=allow_nan)


def parse_labels(rows: list[bytes], locate: Callable[[int], str]) -> np.ndarray:
    """Return the labels of rows that `parse` has accepted. Raise unless each label is 0 or 1."""
    labels = np.empty(len(rows), np.int8)
    for index, row in enumerate(rows):
        _, _, cell = row.rstrip().rpartition(b"\t")
        label = LABELS.get(_unquote(cell).strip())
        if label is None:
            raise InputError(
                f"{locate(index)}: the label in column {_COLUMN_COUNT} is {excerpt(cell)}, but it "
                "must be 0 (unmodified) or 1 (modified)."
            )
        labels[index] = label
    return labels


def _parse_regular(rows: list[bytes], shape: Shape) -> SiteArrays | None:
    """Parse rows quickly, if all are valid and are as deepsignal writes them. Else return None."""
    sites = []
    kmers = []
    lists: list[bytes] = []
    for row in rows:
        # The long column of signals is not searched here. `number_lists` rejects any tab in it.
        cells = row.split(b"\t", _SIGNALS_COLUMN)
        signals, _, label = cells[-1].rpartition(b"\t")
        if len(cells) <= _SIGNALS_COLUMN or not label.isdigit():
            return None
        sites.append(b"\t".join(cells[:_KMER_COLUMN]))
        kmers.append(cells[_KMER_COLUMN])
        cells[-1] = signals
        lists += cells[_KMER_COLUMN + 1 :]
    if set(map(len, kmers)) != {shape.bases} or b'"' in b"".join(sites):
        return None
    codes = _BASE_CODES[np.frombuffer(b"".join(kmers), np.uint8)]
    arrays = number_lists.parse(lists, [shape.bases, shape.bases, shape.bases, shape.signals])
    if arrays is None or (codes < 0).any():
        return None
    return {
        "site": np.array(sites, object),
        "kmer": np.array(kmers, object),
        "bases": codes.reshape(len(rows), shape.bases),
        "events": np.stack(arrays[:-1], axis=2),
        "signals": arrays[-1],
    }


def _parse_any(
    rows: list[bytes], shape: Shape, locate: Callable[[int], str], *, allow_nan: bool
) -> SiteArrays:
    """Parse rows in any form that another tool may have saved them in, and locate any fault."""
    cells = pc.split_pattern(pa.array(map(_clean, rows), pa.large_binary()), "\t")
    column_counts = pc.list_value_length(cells).to_numpy()
    bad_row = _first_true(column_counts != _COLUMN_COUNT)
    if bad_row is not None:
        raise _column_count_error(locate(bad_row), column_counts[bad_row])
    kmers = pc.list_element(cells, _KMER_COLUMN)
    means, deviations, lengths, signals = (
        _parse_lists(pc.list_element(cells, column), column, shape, locate, allow_nan=allow_nan)
        for column in _LIST_COLUMNS
    )
    tab = pa.scalar(b"\t", pa.large_binary())
    sites = pc.binary_join(pc.list_slice(cells, 0, _KMER_COLUMN), tab)
    return {
        "site": sites.to_numpy(zero_copy_only=False),
        "kmer": kmers.to_numpy(zero_copy_only=False),
        "bases": _encode_kmers(kmers, shape, locate),
        "events": np.stack([means, deviations, lengths], axis=2),
        "signals": signals,
    }


def _clean(row: bytes) -> bytes:
    """Remove trailing whitespace, and the quotes that a spreadsheet puts around some cells."""
    row = row.rstrip()
    return b"\t".join(map(_unquote, row.split(b"\t"))) if b'"' in row else row


def _unquote(cell: bytes) -> bytes:
    is_quoted = len(cell) > 1 and cell.startswith(b'"') and cell.endswith(b'"')
    return cell[1:-1].replace(b'""', b'"') if is_quoted else cell


def _encode_kmers(kmers: pa.Array, shape: Shape, locate: Callable[[int], str]) -> np.ndarray:
    """Return the code of each base, with one row for each k-mer."""
    lengths = pc.binary_length(kmers).to_numpy()
    bad_row = _first_true(lengths != shape.bases)
    if bad_row is not None:
        raise InputError(
            f"{locate(bad_row)}: the k-mer has {lengths[bad_row]} bases, but the first row's "
            f"k-mer has {shape.bases}. All rows must be extracted with the same settings."
        )
    letters = np.frombuffer(b"".join(kmers.to_pylist()), np.uint8)
    codes = _BASE_CODES[letters].reshape(-1, shape.bases)
    bad_row = _first_true((codes < 0).any(axis=1))
    if bad_row is not None:
        kmer = excerpt(kmers[bad_row].as_py())
        raise InputError(f"{locate(bad_row)}: the k-mer {kmer} has letters outside {BASES}.")
    return codes


def _parse_lists(
    cells: pa.Array, column: int, shape: Shape, locate: Callable[[int], str], *, allow_nan: bool
) -> Floats:
    """Parse one column of comma-separated numbers into an array with one row for each cell."""
    column_name = f"column {column + 1} ({_LIST_COLUMNS[column]})"
    expected_length = shape.signals if column == _SIGNALS_COLUMN else shape.bases
    # Arrow stores all cells end to end in `text`. Cell i is text[bounds[i] : bounds[i + 1]].
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[: len(cells) + 1]
    commas = np.flatnonzero(np.frombuffer(text, np.uint8)[: bounds[-1]] == ord(","))
    lengths = np.diff(np.searchsorted(commas, bounds)) + 1
    bad_row = _first_true(lengths != expected_length)
    if bad_row is not None:
        raise InputError(
            f"{locate(bad_row)}: {column_name} has {lengths[bad_row]} values, but the model needs "
            f"{expected_length}. The row is damaged, or was extracted with other settings."
        )
    # The numbers are the items with even indices.
    items = _view_items(text, bounds, commas.reshape(len(cells), expected_length - 1))
    try:
        _, float_buffer = pc.cast(items, pa.float32()).buffers()
        values: Floats = np.frombuffer(float_buffer, np.float32)[: len(items) : 2].copy()
    except pa.ArrowInvalid:
        values = np.array([_parse_or_nan(item) for item in items.to_pylist()[::2]], np.float32)
        allow_nan = False  # NaN may now stand for text that is not a number.
    bad_value = None if allow_nan else _first_true(~np.isfinite(values))
    if bad_value is not None:
        raise InputError(
            f"{locate(bad_value // expected_length)}: {column_name} holds "
            f"{excerpt(items[2 * bad_value].as_py())}, which is not a finite number."
        )
    return values.reshape(-1, expected_length)


def _view_items(text: pa.Buffer, bounds: np.ndarray, commas: np.ndarray) -> pa.Array:
    """Return the items of all lists as an Arrow array, without copying the text.

    An Arrow array cannot skip bytes, so each gap between two items becomes a null element. The
    items therefore have even indices.

    Args:
        text: The cells, end to end.
        bounds: The offset of each cell in `text`, followed by the end of the last cell.
        commas: The offsets of the commas, with one row for each cell.
    """
    cell_count, commas_per_cell = commas.shape
    offsets = np.empty((cell_count, commas_per_cell + 1, 2), np.int64)
    starts = offsets[:, :, 0]
    starts[:, 0] = bounds[:-1]
    starts[:, 1:] = commas + 1
    stops = offsets[:, :, 1]
    stops[:, :-1] = commas
    stops[:, -1] = bounds[1:]
    validity = pa.py_buffer(b"\x55" * (offsets.size // 8 + 1))  # 0x55 sets every other bit.
    buffers = [validity, pa.py_buffer(offsets), text]
    return pa.Array.from_buffers(pa.large_binary(), offsets.size - 1, buffers)


def _parse_or_nan(item: bytes) -> float:
    """Parse a number slowly. Unlike pyarrow, this accepts spaces around the number."""
    try:
        return float(item)
    except ValueError:
        return float("nan")


def _first_true(mask: np.ndarray | np.bool_) -> int | None:
    """Return the index of the first True in a boolean array, or None if there is none."""
    return int(mask.argmax()) if mask.any() else None


def _column_count_error(place: str, count: int) -> InputError:
    return InputError(
        f"{place}: a deepsignal feature row has {_COLUMN_COUNT} tab-separated columns, and this "
        f"one has {count}. The row is cut off, or is not a feature row."
    )
