"""Read the signal, and Tombo's re-squiggling results, from a single-read fast5 file."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import vbz_h5py_plugin  # noqa: F401  (importing it registers the VBZ filter)

from gpushard.formats import format_table, hdf5

#: The formats that have replaced fast5, by their names in `format_table`.
_NEWER_FORMATS = ("pod5", "blow5")


class UnusableError(Exception):
    """A read cannot be used.

    Unusable reads are counted by this error's message, so the message must not name the read.
    """


@dataclass(frozen=True)
class Read:
    """A re-squiggled read, which has one event of signal for each base."""

    name: str
    raw: np.ndarray  # The raw signal. The current in picoamperes is (raw + offset) * scale.
    offset: float
    scale: float
    starts: np.ndarray  # Where each event starts in the raw signal.
    lengths: np.ndarray  # The length of each event.
    bases: bytes
    chrom: str
    strand: str  # "+" or "-".
    mapped_start: int  # The lowest position on the contig that the read covers.


def load(path: Path, group: str, subgroup: str) -> Read:
    """Load a read from Analyses/`group`/`subgroup`. Raise UnusableError if that is impossible."""
    try:
        with hdf5.open_for_reading(path) as file:
            return _parse(file, group, subgroup)
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None):
            raise  # The file system is at fault, and not the read.
        raise UnusableError(_explain_unreadable(path)) from None
    except (KeyError, ValueError, TypeError, StopIteration):
        raise UnusableError("its signal, events or alignment are incomplete") from None


def _explain_unreadable(path: Path) -> str:
    format = format_table.detect_file(path)
    if format and format.name in _NEWER_FORMATS:
        return (
            f"a {format.name.upper()} file, but deepsignal needs fast5 files that Tombo has "
            "re-squiggled (docs/recipes.md has recipes for current nanopore data)"
        )
    return "damaged, or not a fast5 file"


def _parse(file: h5py.File, group: str, subgroup: str) -> Read:
    analysis = file.get(f"Analyses/{group}/{subgroup}")
    if analysis is None:
        raise UnusableError(_explain_missing_analysis(file, group, subgroup))
    raw_read = next(iter(file["Raw/Reads"].values()))
    channel = file["UniqueGlobalKey/channel_id"].attrs
    alignment = analysis["Alignment"].attrs
    events_dataset = analysis["Events"]
    events = events_dataset[()]
    name = _to_text(raw_read.attrs["read_id"])
    raw_signal = raw_read["Signal"][()]
    first_event_start = int(events_dataset.attrs["read_start_rel_to_raw"])
    # A digitisation of 0 gives a scale of 0, so the read is later rejected for a flat signal.
    digitisation = float(channel["digitisation"]) or np.inf
    return Read(
        name=name,
        raw=raw_signal,
        offset=float(channel["offset"]),
        scale=float(channel["range"]) / digitisation,
        starts=events["start"].astype(np.int64) + first_event_start,
        lengths=events["length"].astype(np.int64),
        bases=events["base"].astype("S1").tobytes().upper(),
        chrom=_to_text(alignment["mapped_chrom"]),
        strand=_to_text(alignment["mapped_strand"]),
        mapped_start=int(alignment["mapped_start"]),
    )


def _explain_missing_analysis(file: h5py.File, group: str, subgroup: str) -> str:
    """Return the likely reason why a file lacks the group or the subgroup."""
    if "Raw" not in file:
        if any(name.startswith("read_") for name in file):
            return "a multi-read file (convert it with multi_to_single_fast5, then re-squiggle)"
        return "damaged, or not a fast5 file"
    analyses = file.get("Analyses", {})
    if group in analyses:
        other_subgroups = ", ".join(analyses[group])
        if other_subgroups:
            return f"no {subgroup}, but {other_subgroups} (see --basecall-subgroup)"
        return "Tombo could not re-squiggle it"
    other_groups = [
        name for name in analyses if "Corrected" in name or "tombo_version" in analyses[name].attrs
    ]
    if other_groups:
        return f"no {group}, but {', '.join(other_groups)} (see --corrected-group)"
    return "not re-squiggled (run `tombo resquiggle` first)"


def _to_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
