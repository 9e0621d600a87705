"""The error of each --precision against deepsignal's calls on real features, on this device.

On simulated features, for which there are no such calls, it is measured against float32.
"""

import sys

import nanopore
import numpy as np
from common import MAKE_CHECKPOINT, gpushard, measure, workspace


def main(folder):
    (folder / "in.tsv").write_bytes(nanopore.features())
    measure(sys.executable, MAKE_CHECKPOINT, folder / "model/ckpt")
    reference = nanopore.NANOPORE / "expected/calls.tsv" if nanopore.REAL else folder / "float32"
    for precision in ("float32", "tf32", "float16", "bfloat16"):
        flags = f"-i in.tsv -o {precision} --shards 1 --restart --model model".split()
        cost = gpushard("run", *flags, "--runtime=tensorflow", "--precision", precision, cwd=folder)
        ours, theirs = (
            np.loadtxt(path, usecols=(7, 8)) for path in (folder / precision, reference)
        )
        error = np.abs(ours - theirs)
        print(
            f"{precision}: largest error {error[:, 0].max():.1e}, {error[:, 1].mean():.1%} of "
            f"labels differ, {cost.seconds:.0f} s with start-up",
            flush=True,
        )


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
