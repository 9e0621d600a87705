"""Extract the network's inputs from one re-squiggled read, for all of the read's sites at once.

Re-squiggling divides a read's raw signal into events, with one event for each base. A site is a
base that is to be called, such as the C of a CG.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpushard.models.deepsignal import fast5
from gpushard.models.deepsignal.fast5 import Read, UnusableError
from gpushard.models.deepsignal.positions import Positions
from gpushard.models.deepsignal.reference import Reference
from gpushard.models.deepsignal.rows import SiteArrays
from gpushard.models.deepsignal.weights import BASES

#: The median absolute deviation of a standard normal distribution.
_NORMAL_MAD = 0.6744897501960817
#: deepsignal rounds its features to this many decimal places.
_DECIMALS = 6
#: The code of each byte. Any letter that is not a base counts as N.
_BASE_CODES = np.full(256, BASES.index("N"), np.int32)
_BASE_CODES[list(BASES.encode())] = range(len(BASES))


@dataclass(frozen=True)
class Settings:
    """The settings of the extraction."""

    #: The HDF5 group and subgroup, below Analyses/, that hold Tombo's results.
    group: str
    subgroup: str
    #: A lookahead that matches wherever a motif begins, so that matches may overlap.
    motifs: re.Pattern[bytes]
    #: The position of the site within a motif.
    mod_loc: int
    #: "mad" or "zscore".
    normalisation: str
    #: The length of the k-mer around each site.
    bases: int
    #: The length of the signal around each site.
    signals: int
    reference: Reference | None
    positions: Positions | None
    #: The label of every site, or None if the sites have no labels or get them from `positions`.
    label: int | None = None


@dataclass(frozen=True)
class MeasuredRead:
    """A read that has sites, with all the numbers from which their features are taken."""

    read: Read
    #: The normalised signal holds the events end to end, and equals levels[level_indices].
    levels: np.ndarray
    level_indices: np.ndarray
    #: Event i is signal[bounds[i] : bounds[i + 1]].
    bounds: np.ndarray
    # The rounded statistics of each event.
    means: np.ndarray
    deviations: np.ndarray
    # For each site: its index among the read's bases, its position on the contig, and its label.
    sites: np.ndarray
    positions: np.ndarray
    labels: np.ndarray | None


@dataclass(frozen=True)
class Windows:
    """The part of a read's signal that each site gets."""

    starts: np.ndarray
    #: If a length is below the size of a window, zeros fill the rest.
    lengths: np.ndarray
    #: The sites whose window is not a range of the signal, and for each the indices to take.
    thinned_rows: np.ndarray
    thinned_indices: np.ndarray


@dataclass(frozen=True)
class Features:
    """The outcome of the extraction for one read."""

    columns: SiteArrays  # Empty if the read has no site, or is unusable.
    unusable: str | None = None  # The reason why the read cannot be used, if there is any.
    #: Signs that --reference or --positions does not fit. Each continues the phrase "1 read ...".
    remarks: tuple[str, ...] = ()


#: Turns a measured read into arrays with one row for each site.
MakeColumns = Callable[[MeasuredRead, Settings], SiteArrays]


def to_arrays(measured: MeasuredRead, settings: Settings) -> SiteArrays:
    """Return the network's inputs, and the text that is copied into the calls."""
    read = measured.read
    events = np.stack([measured.means, measured.deviations, read.lengths], axis=1)
    # For each site, the indices of the bases in its k-mer.
    kmer_indices = measured.sites[:, None] + np.arange(settings.bases) - settings.bases // 2
    letters = np.frombuffer(read.bases, np.uint8)[kmer_indices]
    arrays = {
        "site": describe_sites(measured, settings),
        "kmer": letters.view(f"S{settings.bases}")[:, 0],
        "bases": _BASE_CODES[letters],
        "events": events.astype(np.float32)[kmer_indices],
        "signals": _central_signals(measured, settings),
    }
    if measured.labels is not None:
        arrays["label"] = measured.labels
    return arrays


def extract(path: Path, settings: Settings, make_columns: MakeColumns = to_arrays) -> Features:
    """Extract the features of every site in a fast5 file. An unusable read does not raise."""
    try:
        read = fast5.load(path, settings.group, settings.subgroup)
        measured = _measure(read, settings)
    except UnusableError as error:
        return Features({}, unusable=str(error))
    mismatches = []
    if settings.reference:
        mismatches.append(settings.reference.find_mismatch(read))
    if settings.positions:
        motif_positions = _on_contig(read, _motif_sites(read, settings))
        mismatches.append(settings.positions.find_mismatch(read, motif_positions))
    columns = make_columns(measured, settings) if measured else {}
    return Features(columns, remarks=tuple(filter(None, mismatches)))


def _measure(read: Read, settings: Settings) -> MeasuredRead | None:
    """Return None if the read has no site. Raise UnusableError if it cannot be used."""
    if not len(read.starts) or read.lengths.min() < 1 or read.starts.min() < 0:
        raise UnusableError("its events do not fit its signal")
    if (read.starts + read.lengths).max() > len(read.raw):
        raise UnusableError("its events do not fit its signal")
    bounds = np.concatenate([[0], np.cumsum(read.lengths)])
    levels, level_indices = _normalised_signal(read, bounds, settings.normalisation)
    sites, labels = _select_sites(read, settings)
    if not len(sites):
        return None
    signal = levels[level_indices]
    means = _sum_events(signal, bounds) / read.lengths
    squared_errors = (signal - np.repeat(means, read.lengths)) ** 2
    deviations = np.sqrt(_sum_events(squared_errors, bounds) / read.lengths)
    return MeasuredRead(
        read,
        levels,
        level_indices,
        bounds,
        means.round(_DECIMALS),
        deviations.round(_DECIMALS),
        sites,
        _on_contig(read, sites),
        labels,
    )


def _sum_events(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Sum each event's values in the same order as `np.sum` would.

    A mean often lies halfway between two rounded values, so the order decides its last digit.
    `reduceat` treats the first value of a range apart from the rest, so a zero is put there.
    """
    starts = bounds[:-1]
    sums: np.ndarray = np.add.reduceat(
        np.insert(values, starts, 0.0), starts + np.arange(len(starts))
    )
    return sums


def _normalised_signal(
    read: Read, bounds: np.ndarray, method: str
) -> tuple[np.ndarray, np.ndarray]:
    """Normalise a read's signal, and return the `levels` and `level_indices` of a `MeasuredRead`.

    A raw signal has few distinct values, so the arithmetic is done on those values for speed.
    """
    # Find `levels` and `level_indices`, such that read.raw equals levels[level_indices].
    if read.raw.dtype.kind in "iu" and read.raw.dtype.itemsize <= 2:
        lowest = int(read.raw.min())
        level_indices = read.raw.astype(np.intp) - lowest
        levels = np.arange(lowest, lowest + level_indices.max() + 1)
    else:
        levels, level_indices = np.unique(read.raw, return_inverse=True)
    counts = np.bincount(level_indices)
    picoamperes = (levels + read.offset) * read.scale
    if method == "mad":
        centre = _weighted_median(picoamperes, counts)
        spread = _weighted_median(np.abs(picoamperes - centre), counts) / _NORMAL_MAD
    else:
        centre = np.average(picoamperes, weights=counts)
        spread = np.sqrt(np.average((picoamperes - centre) ** 2, weights=counts))
    if not spread > 0 or len(levels) < 2:  # The first test also catches NaN.
        raise UnusableError("its signal has no deviation")
    normalised_levels = ((picoamperes - centre) / spread).round(_DECIMALS)
    # For each value of the events, its index in the raw signal.
    raw_indices = np.repeat(read.starts - bounds[:-1], read.lengths) + np.arange(bounds[-1])
    return normalised_levels, level_indices[raw_indices]


def _weighted_median(values: np.ndarray, counts: np.ndarray) -> float:
    """Return the median of the data in which each of `values` occurs `counts` times."""
    order = np.argsort(values)
    cumulative_counts = np.cumsum(counts[order])
    total = cumulative_counts[-1]
    middle_ranks = [(total - 1) // 2, total // 2]  # The two are equal if the total is odd.
    middle = np.searchsorted(cumulative_counts, middle_ranks, side="right")
    return float(values[order[middle]].mean())


def _motif_sites(read: Read, settings: Settings) -> np.ndarray:
    """Return the index of the called base in each of the read's motifs."""
    motif_starts = [match.start() for match in settings.motifs.finditer(read.bases)]
    return np.array(motif_starts, np.int64) + settings.mod_loc


def _on_contig(read: Read, indices: np.ndarray) -> np.ndarray:
    """Convert indices among a read's bases to positions on its contig."""
    offsets = indices if read.strand == "+" else len(read.bases) - 1 - indices
    positions: np.ndarray = read.mapped_start + offsets
    return positions


def _select_sites(read: Read, settings: Settings) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each site's index among the read's bases, and the sites' labels if they have any.

    A site is left out if its k-mer would extend beyond the read, or if --positions omits the site.
    """
    half_kmer = settings.bases // 2
    sites = _motif_sites(read, settings)
    sites = sites[(sites >= half_kmer) & (sites < len(read.bases) - half_kmer)]
    labels = None
    if settings.positions:
        is_listed, listed_labels = settings.positions.select(read, _on_contig(read, sites))
        sites = sites[is_listed]
        if settings.positions.distinct_labels:
            labels = listed_labels
    if settings.label is not None:
        labels = np.full(len(sites), settings.label, np.int8)
    return sites, labels


def describe_sites(measured: MeasuredRead, settings: Settings) -> np.ndarray:
    """Return the first six columns of each site's row, as tab-separated bytes."""
    read = measured.read
    positions = measured.positions
    contig_length = settings.reference.contig_length(read) if settings.reference else None
    if contig_length is None:
        strand_positions = np.full_like(positions, -1)
    elif read.strand == "+":
        strand_positions = positions
    else:
        strand_positions = contig_length - 1 - positions
    read_strand = "t" if settings.subgroup.endswith("template") else "c"  # c is the complement.
    read_columns = f"{read.name}\t{read_strand}"
    texts = [
        f"{read.chrom}\t{position}\t{read.strand}\t{strand_position}\t{read_columns}".encode()
        for position, strand_position in zip(
            positions.tolist(), strand_positions.tolist(), strict=True
        )
    ]
    return np.array(texts, object)


def signal_windows(measured: MeasuredRead, settings: Settings) -> Windows:
    """Return a window of `settings.signals` values around each site's base.

    A window stays within the signal of the site's k-mer.
    """
    size = settings.signals
    half_kmer = settings.bases // 2
    bounds = measured.bounds
    sites = measured.sites
    kmer_starts = bounds[sites - half_kmer]
    kmer_stops = bounds[sites + half_kmer + 1]
    base_starts = bounds[sites]
    base_lengths = bounds[sites + 1] - base_starts
    centred_starts = base_starts - (size - base_lengths) // 2
    starts = np.maximum(kmer_starts, np.minimum(centred_starts, kmer_stops - size))
    # If the base alone fills a window, deepsignal picks values from the base at random. Evenly
    # spaced values are used here instead.
    long_rows = np.flatnonzero(base_lengths >= size)
    spaced_offsets = np.arange(size) * base_lengths[long_rows, None] // size
    spaced_indices = base_starts[long_rows, None] + spaced_offsets
    return Windows(starts, np.minimum(size, kmer_stops - starts), long_rows, spaced_indices)


def _central_signals(measured: MeasuredRead, settings: Settings) -> np.ndarray:
    size = settings.signals
    windows = signal_windows(measured, settings)
    signal = measured.levels.astype(np.float32)[measured.level_indices]
    padded = np.concatenate([signal, np.zeros(size, np.float32)])
    signals: np.ndarray = sliding_window_view(padded, size)[windows.starts]
    signals[np.arange(size) >= windows.lengths[:, None]] = 0
    signals[windows.thinned_rows] = signal[windows.thinned_indices]
    return signals
