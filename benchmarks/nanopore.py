"""Nanopore reads and features: the public ones where they are present, or else simulated ones."""

import gzip
import shutil
from pathlib import Path

import h5py
import numpy as np
from common import PUBLIC

from gpushard.commands.demo import simulate

NANOPORE = PUBLIC / "nanopore"
REAL = NANOPORE.is_dir()


def features():
    """About a thousand rows in deepsignal's format."""
    if REAL:
        return gzip.decompress((NANOPORE / "expected/features.tsv.gz").read_bytes())
    print(f"The features are simulated, as {NANOPORE} is absent.", flush=True)
    return "".join(simulate.rows(1184, seed=0)).encode()


def reads(folder):
    """Fill a new folder with a few re-squiggled reads."""
    if REAL:
        shutil.copytree(NANOPORE / "reads", folder, copy_function=shutil.copyfile)
        return
    print(f"The reads are simulated, as {NANOPORE} is absent.", flush=True)
    rng = np.random.default_rng(0)
    for number in range(6):
        bases, lengths = "".join(rng.choice(list("ACGT"), 3000)), 3 + rng.geometric(0.15, 3000)
        signal = rng.normal(500, 60, lengths.sum() + 3).astype("i2")
        simulated_read(folder / f"{number}.fast5", bases, lengths, signal=signal)


def simulated_read(path, bases="ACGT" * 10, lengths=5, group="RawGenomeCorrected_000", signal=None):
    lengths = np.broadcast_to(lengths, len(bases))
    events = np.zeros(len(bases), [("start", "u4"), ("length", "u4"), ("base", "S1")])
    events["start"], events["length"] = np.cumsum(lengths) - lengths, lengths
    events["base"] = list(bases)
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["Raw/Reads/Read_1/Signal"] = (
            np.arange(lengths.sum() + 3, dtype="i2") if signal is None else signal
        )
        file["Raw/Reads/Read_1"].attrs["read_id"] = Path(path).stem.encode()
        channel = file.create_group("UniqueGlobalKey/channel_id")
        channel.attrs.update({"offset": 4, "range": 1400, "digitisation": 8192})
        aligned = file.create_group(f"Analyses/{group}/BaseCalled_template")
        aligned.create_dataset("Events", data=events).attrs["read_start_rel_to_raw"] = 3
        place = {"mapped_chrom": "chr1", "mapped_strand": "-", "mapped_start": 100}
        aligned.create_group("Alignment").attrs.update(place)
    return Path(path)
