"""Read what Tombo's re-squiggling left in a single-read fast5 file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import vbz_h5py_plugin  # noqa: F401  (importing it registers the VBZ filter)

from gpushard.formats import hdf5


class UnusableError(Exception):
    """The message is a reason that reads are counted by, so it names no single read."""


@dataclass(frozen=True)
class Read:
    name: str
    raw: Any
    offset: float
    scale: float  # picoamperes are (raw + offset) * scale
    starts: Any
    lengths: Any
    bases: bytes
    chrom: str
    strand: str
    mapped_start: int


def load(path: Path, group: str, subgroup: str) -> Read:
    try:
        with hdf5.read(path) as file:
            return _read(file, group, subgroup)
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None):
            raise  # the file system's fault, not the read's
        raise UnusableError("damaged, or not a fast5 file") from None
    except (KeyError, ValueError, TypeError, StopIteration):
        raise UnusableError("its signal, events or alignment are incomplete") from None


def _read(file: h5py.File, group: str, subgroup: str) -> Read:
    aligned = file.get(f"Analyses/{group}/{subgroup}")
    if aligned is None:
        raise UnusableError(_why_absent(file, group, subgroup))
    raw = next(iter(file["Raw/Reads"].values()))
    channel, alignment = file["UniqueGlobalKey/channel_id"].attrs, aligned["Alignment"].attrs
    events = aligned["Events"]
    table = events[()]
    return Read(
        name=_text(raw.attrs["read_id"]),
        raw=raw["Signal"][()],
        offset=float(channel["offset"]),
        scale=float(channel["range"]) / (float(channel["digitisation"]) or np.inf),
        starts=table["start"].astype(np.int64) + int(events.attrs["read_start_rel_to_raw"]),
        lengths=table["length"].astype(np.int64),
        bases=table["base"].astype("S1").tobytes().upper(),
        chrom=_text(alignment["mapped_chrom"]),
        strand=_text(alignment["mapped_strand"]),
        mapped_start=int(alignment["mapped_start"]),
    )


def _why_absent(file: h5py.File, group: str, subgroup: str) -> str:
    if "Raw" not in file:
        if any(name.startswith("read_") for name in file):
            return "a multi-read file (convert it with multi_to_single_fast5, then re-squiggle)"
        return "damaged, or not a fast5 file"
    analyses = file.get("Analyses", {})
    if group in analyses:
        found = ", ".join(analyses[group])
        if found:
            return f"no {subgroup}, but {found} (see --basecall-subgroup)"
        return "Tombo could not re-squiggle it"
    others = [
        name for name in analyses if "Corrected" in name or "tombo_version" in analyses[name].attrs
    ]
    if others:
        return f"no {group}, but {', '.join(others)} (see --corrected-group)"
    return "not re-squiggled (run `tombo resquiggle` first)"


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
