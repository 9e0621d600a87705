"""The time that `trial` forecasts for jobs of a few minutes, against the time that they take."""

import sys
import time
from contextlib import chdir
from itertools import cycle, islice

import nanopore
from common import HERE, MAKE_CHECKPOINT, measure, report, workspace

import gpushard


def error(what, **keywords):
    expected = gpushard.trial(**keywords)["seconds"]
    began = time.perf_counter()
    gpushard.run(**keywords)
    taken = time.perf_counter() - began
    report(
        f"{what}: {expected:.0f} s for {taken:.0f} s, off by", abs(expected / taken - 1), most=0.25
    )


if __name__ == "__main__":
    with workspace() as folder, chdir(folder):
        (folder / "in.txt").write_text("".join(f"row{n}\n" for n in range(40_000)))
        tool = ["sh", HERE / "slow_start.sh", 5, 0.005]
        error("a simulated tool that starts in 5 s", command=tool, input="in.txt", job="a", cpu=2)
        model = folder / "bn_17.sn_360.epoch_0.ckpt"
        measure(sys.executable, MAKE_CHECKPOINT, model)
        rows = nanopore.features().splitlines(keepends=True)
        (folder / "in.tsv").write_bytes(b"".join(islice(cycle(rows), 80_000)))
        error("deepsignal's network on the CPU", model=model, input="in.tsv", job="b", cpu=2)
