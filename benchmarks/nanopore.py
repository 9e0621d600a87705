"""Nanopore reads and features: the public ones where they are present, or else simulated ones."""

import gzip
import shutil

import numpy as np
from common import PUBLIC
from support.fast5 import simulated_read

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
