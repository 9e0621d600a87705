"""Write a read's features as the text that `deepsignal extract` writes.

Neighbouring sites share most of their numbers, and a signal has few distinct values. So each number
is formatted only once, and each list in a row is a slice of one long text.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow
from gpushard.models.deepsignal import extraction
from gpushard.models.deepsignal.extraction import MeasuredRead, Settings
from gpushard.models.deepsignal.rows import SiteArrays

#: Python writes a number with an exponent if it is smaller than this.
_SMALLEST_WITHOUT_EXPONENT = 1e-4
#: Arrow writes a number with an exponent long before Python does, but not below this size.
_LARGEST_FOR_ARROW = 1e9


@dataclass(frozen=True)
class _Items:
    """Numbers as text, each preceded by a comma. Item i is text[offsets[i] : offsets[i + 1]]."""

    text: bytes
    offsets: np.ndarray

    @classmethod
    def of(cls, items: pa.Array) -> "_Items":
        """Take the text of an array that `_format` returned, or of values taken from one."""
        _, offsets, text = items.buffers()
        return cls(text.to_pybytes(), np.frombuffer(offsets, np.int64, len(items) + 1))

    def lists(self, starts: np.ndarray, stops: np.ndarray) -> list[bytes]:
        """Return the comma-separated items in each of the ranges."""
        ends = zip((self.offsets[starts] + 1).tolist(), self.offsets[stops].tolist(), strict=True)
        return [self.text[start:stop] for start, stop in ends]


def to_rows(measured: MeasuredRead, settings: Settings) -> SiteArrays:
    """Return "row", which is each site's line of text, and "site" as for the network."""
    read = measured.read
    starts = measured.sites - settings.bases // 2
    stops = starts + settings.bases
    sites = extraction.describe_sites(measured, settings)
    kmers = [read.bases[start : start + settings.bases] for start in starts.tolist()]
    event_lists = [
        _Items.of(_format(values)).lists(starts, stops)
        for values in (measured.means, measured.deviations, read.lengths)
    ]
    assert measured.labels is not None
    labels = [b"%d\n" % label for label in measured.labels.tolist()]
    columns = [sites, kmers, *event_lists, _signal_lists(measured, settings), labels]
    rows = [b"\t".join(cells) for cells in zip(*columns, strict=True)]
    return {"site": sites, "row": np.array(rows, object)}


def _signal_lists(measured: MeasuredRead, settings: Settings) -> list[bytes]:
    size = settings.signals
    windows = extraction.signal_windows(measured, settings)
    levels = _format(measured.levels)
    signal = _Items.of(arrow.take_values(levels, measured.level_indices))
    lists = signal.lists(windows.starts, windows.starts + windows.lengths)
    for row in np.flatnonzero(windows.lengths < size).tolist():
        lists[row] += b",0.0" * (size - int(windows.lengths[row]))
    for row, indices in zip(windows.thinned_rows.tolist(), windows.thinned_indices, strict=True):
        thinned = arrow.take_values(levels, measured.level_indices[indices])
        (lists[row],) = _Items.of(thinned).lists(np.array([0]), np.array([size]))
    return lists


def _format(values: np.ndarray) -> pa.Array:
    """Return each number as Python writes it, preceded by a comma."""
    texts = arrow.from_numpy(np.ascontiguousarray(values)).cast(pa.large_string())
    texts = texts.cast(pa.large_binary())
    if values.dtype.kind == "f":
        # Arrow finds the same digits as Python, but writes 1 for 1.0, and 0.00001 for 1e-05.
        sizes = np.abs(values)
        differs = (sizes < _SMALLEST_WITHOUT_EXPONENT) | (sizes > _LARGEST_FOR_ARROW)
        differs |= values == values.round()
        if differs.any():
            in_python = [repr(value).encode() for value in values[differs].tolist()]
            replacements = arrow.from_bytes(in_python).cast(pa.large_binary())
            texts = pc.replace_with_mask(texts, arrow.from_numpy(differs), replacements)
    return pc.binary_replace_slice(texts, 0, 0, ",")
