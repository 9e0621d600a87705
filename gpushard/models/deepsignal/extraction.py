"""One re-squiggled read to the network's inputs, for all of its sites at once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpushard.models.deepsignal import fast5
from gpushard.models.deepsignal.fast5 import Read, UnusableError
from gpushard.models.deepsignal.weights import BASES

_NORMAL_MAD = 0.6744897501960817
_CODES = np.full(256, BASES.index("N"), np.int32)
_CODES[list(BASES.encode())] = range(len(BASES))


@dataclass(frozen=True)
class Settings:
    group: str
    subgroup: str
    motifs: re.Pattern[bytes]  # matches, without consuming, where any motif begins
    mod_loc: int
    normalisation: str
    bases: int
    signals: int
    contig_lengths: Mapping[str, int] | None
    positions: Mapping[tuple[str, str], Any] | None  # sorted, by contig and strand


@dataclass(frozen=True)
class Features:
    columns: dict[str, Any]  # as `rows.parse` gives them; empty if the read has no site
    unusable: str | None = None
    unknown_contig: bool = False


def extract(path: Path, settings: Settings) -> Features:
    try:
        read = fast5.load(path, settings.group, settings.subgroup)
        lengths = settings.contig_lengths
        return Features(
            _columns(read, settings), None, lengths is not None and read.chrom not in lengths
        )
    except UnusableError as error:
        return Features({}, str(error))


def _columns(read: Read, settings: Settings) -> dict[str, Any]:
    if not len(read.starts) or read.lengths.min() < 1 or read.starts.min() < 0:
        raise UnusableError("its events do not fit its signal")
    if (read.starts + read.lengths).max() > len(read.raw):
        raise UnusableError("its events do not fit its signal")
    bounds = np.concatenate([[0], np.cumsum(read.lengths)])
    samples = _normalised(read, bounds, settings.normalisation)
    sites, positions = _sites(read, settings)
    if not len(sites):
        return {}
    means = np.add.reduceat(samples, bounds[:-1]) / read.lengths
    squares = np.add.reduceat((samples - np.repeat(means, read.lengths)) ** 2, bounds[:-1])
    events = np.stack([means, np.sqrt(squares / read.lengths), read.lengths], axis=1)
    window = sites[:, None] + np.arange(settings.bases) - settings.bases // 2
    letters = np.frombuffer(read.bases, np.uint8)[window]
    return {
        "site": _site_texts(read, positions, settings),
        "kmer": letters.view(f"S{settings.bases}")[:, 0],
        "bases": _CODES[letters],
        "events": events.round(6).astype(np.float32)[window],
        "signals": _central(samples, bounds, sites, settings),
    }


def _normalised(read: Read, bounds: Any, method: str) -> Any:
    """The events' samples. The arithmetic is done on the read's few different values."""
    if read.raw.dtype.kind in "iu" and read.raw.dtype.itemsize <= 2:
        lowest = int(read.raw.min())
        index = read.raw.astype(np.intp) - lowest
        levels = np.arange(lowest, lowest + index.max() + 1)
    else:
        levels, index = np.unique(read.raw, return_inverse=True)
    counts, current = np.bincount(index), (levels + read.offset) * read.scale
    if method == "mad":
        centre = _median(current, counts)
        spread = _median(np.abs(current - centre), counts) / _NORMAL_MAD
    else:
        centre = np.average(current, weights=counts)
        spread = np.sqrt(np.average((current - centre) ** 2, weights=counts))
    if not spread > 0 or len(levels) < 2:
        raise UnusableError("its signal has no deviation")
    taken = np.repeat(read.starts - bounds[:-1], read.lengths) + np.arange(bounds[-1])
    return ((current - centre) / spread).round(6)[index[taken]]


def _median(values: Any, counts: Any) -> float:
    order = np.argsort(values)
    passed = np.cumsum(counts[order])
    middle = np.searchsorted(passed, [(passed[-1] - 1) // 2, passed[-1] // 2], side="right")
    return float(values[order[middle]].mean())


def _sites(read: Read, settings: Settings) -> tuple[Any, Any]:
    """The sites' indices among the events, and their positions on the contig."""
    count, half = len(read.bases), settings.bases // 2
    starts = [found.start() for found in settings.motifs.finditer(read.bases)]
    sites = np.array(starts, np.int64) + settings.mod_loc
    sites = sites[(sites >= half) & (sites < count - half)]
    positions = read.mapped_start + (sites if read.strand == "+" else count - 1 - sites)
    if settings.positions is None:
        return sites, positions
    wanted = settings.positions.get((read.chrom, read.strand), np.array([-1]))
    listed = wanted[np.searchsorted(wanted, positions) % len(wanted)] == positions
    return sites[listed], positions[listed]


def _site_texts(read: Read, positions: Any, settings: Settings) -> Any:
    length = (settings.contig_lengths or {}).get(read.chrom)
    if length is None:
        in_strand = np.full_like(positions, -1)
    else:
        in_strand = positions if read.strand == "+" else length - 1 - positions
    tail = f"{read.name}\t{'t' if settings.subgroup.endswith('template') else 'c'}"
    pairs = zip(positions.tolist(), in_strand.tolist(), strict=True)
    return np.array(
        [f"{read.chrom}\t{a}\t{read.strand}\t{b}\t{tail}".encode() for a, b in pairs], object
    )


def _central(samples: Any, bounds: Any, sites: Any, settings: Settings) -> Any:
    """S samples around each site's base, within its k-mer's; zeros follow if those are too few."""
    size, half = settings.signals, settings.bases // 2
    first, last = bounds[sites - half], bounds[sites + half + 1]
    own = bounds[sites + 1] - bounds[sites]
    start = np.maximum(first, np.minimum(bounds[sites] - (size - own) // 2, last - size))
    padded = np.concatenate([samples, np.zeros(size)], dtype=np.float32)
    signals = sliding_window_view(padded, size)[start]
    signals[np.arange(size) >= (last - start)[:, None]] = 0
    # Of a base with S samples or more, deepsignal draws S at random. These are evenly spaced.
    long = own >= size
    signals[long] = padded[bounds[sites[long], None] + np.arange(size) * own[long, None] // size]
    return signals
