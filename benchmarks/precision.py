"""The error of each --precision against deepsignal's calls on real features, on this device."""

import gzip
import sys

import numpy as np
from common import SHARED, gpushard, measure, workspace

if __name__ == "__main__" and SHARED.is_dir():
    expected = SHARED / "data/nanopore/expected"
    theirs = np.loadtxt(expected / "calls.tsv", usecols=(7, 8))
    with workspace() as folder:
        (folder / "in.tsv").write_bytes(
            gzip.decompress((expected / "features.tsv.gz").read_bytes())
        )
        measure(sys.executable, SHARED / "deepsignal/make_checkpoint.py", folder / "model/ckpt")
        for precision in ("float32", "tf32", "float16", "bfloat16"):
            flags = [
                "-i",
                "in.tsv",
                "-o",
                "out.tsv",
                "--shards",
                1,
                "--restart",
                "--model",
                "model",
            ]
            cost = gpushard("run", *flags, "--precision", precision, cwd=folder)
            error = np.abs(np.loadtxt(folder / "out.tsv", usecols=(7, 8)) - theirs)
            print(
                f"{precision}: largest error {error[:, 0].max():.1e}, {error[:, 1].mean():.1%} of "
                f"labels differ, {cost.seconds:.0f} s with start-up",
                flush=True,
            )
