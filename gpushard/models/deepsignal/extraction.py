"""Extract the network's inputs from one re-squiggled read, for all of the read's sites at once.

Re-squiggling divides a read's raw signal into events, with one event for each base. A site is a
base that is to be called, such as the C of a CG.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpushard.models.deepsignal import fast5
from gpushard.models.deepsignal.fast5 import Read, UnusableError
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
    #: The length of each contig of --reference, or None without that flag.
    contig_lengths: Mapping[str, int] | None
    #: The sorted positions of --positions for each contig and strand, or None without that flag.
    positions: Mapping[tuple[str, str], np.ndarray] | None


@dataclass(frozen=True)
class Features:
    """The outcome of the extraction for one read."""

    columns: SiteArrays  # Empty if the read has no site, or is unusable.
    unusable: str | None = None  # The reason why the read cannot be used, if there is any.
    unknown_contig: bool = False  # Whether the read's contig is missing from --reference.


def extract(path: Path, settings: Settings) -> Features:
    """Extract the features of every site in a fast5 file. An unusable read does not raise."""
    try:
        read = fast5.load(path, settings.group, settings.subgroup)
        columns = _extract_sites(read, settings)
    except UnusableError as error:
        return Features({}, unusable=str(error))
    contigs = settings.contig_lengths
    return Features(columns, unknown_contig=contigs is not None and read.chrom not in contigs)


def _extract_sites(read: Read, settings: Settings) -> SiteArrays:
    if not len(read.starts) or read.lengths.min() < 1 or read.starts.min() < 0:
        raise UnusableError("its events do not fit its signal")
    if (read.starts + read.lengths).max() > len(read.raw):
        raise UnusableError("its events do not fit its signal")
    # `signal` holds the events end to end. Event i is signal[bounds[i] : bounds[i + 1]].
    bounds = np.concatenate([[0], np.cumsum(read.lengths)])
    signal = _normalised_signal(read, bounds, settings.normalisation)
    sites, positions = _find_sites(read, settings)
    if not len(sites):
        return {}
    means = np.add.reduceat(signal, bounds[:-1]) / read.lengths
    squared_errors = (signal - np.repeat(means, read.lengths)) ** 2
    deviations = np.sqrt(np.add.reduceat(squared_errors, bounds[:-1]) / read.lengths)
    events = np.stack([means, deviations, read.lengths], axis=1)
    # For each site, the indices of the bases in its k-mer.
    kmer_indices = sites[:, None] + np.arange(settings.bases) - settings.bases // 2
    letters = np.frombuffer(read.bases, np.uint8)[kmer_indices]
    return {
        "site": _describe_sites(read, positions, settings),
        "kmer": letters.view(f"S{settings.bases}")[:, 0],
        "bases": _BASE_CODES[letters],
        "events": events.round(_DECIMALS).astype(np.float32)[kmer_indices],
        "signals": _central_signals(signal, bounds, sites, settings),
    }


def _normalised_signal(read: Read, bounds: np.ndarray, method: str) -> np.ndarray:
    """Normalise a read's signal, and return the values of its events end to end.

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
    signal: np.ndarray = normalised_levels[level_indices[raw_indices]]
    return signal


def _weighted_median(values: np.ndarray, counts: np.ndarray) -> float:
    """Return the median of the data in which each of `values` occurs `counts` times."""
    order = np.argsort(values)
    cumulative_counts = np.cumsum(counts[order])
    total = cumulative_counts[-1]
    middle_ranks = [(total - 1) // 2, total // 2]  # The two are equal if the total is odd.
    middle = np.searchsorted(cumulative_counts, middle_ranks, side="right")
    return float(values[order[middle]].mean())


def _find_sites(read: Read, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Return each site's index among the read's bases, and its position on the contig.

    A site is left out if its k-mer would extend beyond the read, or if --positions omits the site.
    """
    base_count = len(read.bases)
    half_kmer = settings.bases // 2
    motif_starts = [match.start() for match in settings.motifs.finditer(read.bases)]
    sites = np.array(motif_starts, np.int64) + settings.mod_loc
    sites = sites[(sites >= half_kmer) & (sites < base_count - half_kmer)]
    offsets = sites if read.strand == "+" else base_count - 1 - sites
    positions = read.mapped_start + offsets
    if settings.positions is None:
        return sites, positions
    # The default matches no position. The modulo keeps an index past the end within the array.
    requested = settings.positions.get((read.chrom, read.strand), np.array([-1]))
    nearest = np.searchsorted(requested, positions) % len(requested)
    is_requested = requested[nearest] == positions
    return sites[is_requested], positions[is_requested]


def _describe_sites(read: Read, positions: np.ndarray, settings: Settings) -> np.ndarray:
    """Return the first six columns of each site's call, as tab-separated bytes."""
    contig_length = (settings.contig_lengths or {}).get(read.chrom)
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


def _central_signals(
    signal: np.ndarray, bounds: np.ndarray, sites: np.ndarray, settings: Settings
) -> np.ndarray:
    """Return a window of `settings.signals` values around each site's base.

    A window stays within the signal of the site's k-mer. If that signal is too short, the window is
    filled up with zeros.
    """
    size = settings.signals
    half_kmer = settings.bases // 2
    kmer_starts = bounds[sites - half_kmer]
    kmer_stops = bounds[sites + half_kmer + 1]
    base_starts = bounds[sites]
    base_lengths = bounds[sites + 1] - base_starts
    centred_starts = base_starts - (size - base_lengths) // 2
    window_starts = np.maximum(kmer_starts, np.minimum(centred_starts, kmer_stops - size))
    padded = np.concatenate([signal, np.zeros(size)], dtype=np.float32)
    windows: np.ndarray = sliding_window_view(padded, size)[window_starts]
    is_beyond_kmer = np.arange(size) >= (kmer_stops - window_starts)[:, None]
    windows[is_beyond_kmer] = 0
    # If the base alone fills a window, deepsignal picks values from the base at random. Evenly
    # spaced values are used here instead.
    is_long = base_lengths >= size
    spaced_offsets = np.arange(size) * base_lengths[is_long, None] // size
    windows[is_long] = padded[base_starts[is_long, None] + spaced_offsets]
    return windows
