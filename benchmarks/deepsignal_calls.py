"""gpushard against deepsignal 0.2.0 on the same cores and rows, in float32 on the CPU.

Each tool calls the same file of features while its output is watched. The steady rate is
the slope of a line fitted to the output's growth, and start-up is where that line meets zero.
gpushard's start-up includes folding the checkpoint. It uses its default runtime, or the one given
as the argument. The matrix-product limit is measured just before and after each of its runs.
"""

import os
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice, pairwise
from statistics import linear_regression, median

import nanopore
import numpy as np
from common import (
    FLOP_A_ROW,
    GPUSHARD,
    MAKE_CHECKPOINT,
    deepsignal_peer,
    gpushard,
    measure,
    report,
    workspace,
)

SHORT, LONG = 1024, 30000
ROUNDS = 2


def largest_difference(ours, theirs):
    largest = 0.0
    for one, other in zip(ours.open(), theirs.open(), strict=True):
        a, b = one.split("\t"), other.split("\t")
        assert a[:6] + a[8:] == b[:6] + b[8:], (one, other)
        largest = max(largest, *(abs(float(a[at]) - float(b[at])) for at in (6, 7)))
    return largest


def watch(name, words, folder, pattern):
    """The rate, start-up and peak memory of a command that writes the files `pattern`."""
    samples = []
    began = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        cost = thread.submit(measure, *words, cwd=folder)
        while not cost.done():
            time.sleep(0.1)
            with suppress(FileNotFoundError):
                size = sum(path.stat().st_size for path in folder.glob(pattern))
                if not samples or size > samples[-1][1]:
                    samples.append((time.perf_counter() - began, size))
    total = sum(path.stat().st_size for path in folder.glob(pattern))
    # deepsignal writes 50 reads at a time: of samples that are close together, the last counts.
    ends = [one for one, after in pairwise(samples) if after[0] - one[0] > 0.15] + samples[-1:]
    steady = [(LONG * size / total, at) for at, size in ends if size > 0.1 * total]
    seconds_a_row, start = linear_regression(*zip(*steady, strict=True))
    peak = cost.result().peak_mb
    print(
        f"{name}: {1 / seconds_a_row:.0f} rows/s, start-up {start:.1f} s, {peak:.0f} MB", flush=True
    )
    return 1 / seconds_a_row, start, peak


def matrix_flops(cores):
    a = np.ones((2000 * cores, 2000), np.float32)
    return 2 * a.size * 2000 / median(timeit.repeat(lambda: a @ a[:2000], number=1, repeat=40))


def main(folder):
    peer = deepsignal_peer()
    model = folder / "model" / "bn_17.sn_360.epoch_0.ckpt"
    measure(sys.executable, MAKE_CHECKPOINT, model, "--optimizer")
    rows = nanopore.features().splitlines(keepends=True)
    for name, count in (("short.tsv", SHORT), ("long.tsv", LONG)):
        (folder / name).write_bytes(b"".join(islice(cycle(rows), count)))
    call = [peer / "deepsignal", "call_mods", "-m", model, "--is_gpu", "yes"]
    cores = len(os.sched_getaffinity(0))
    run = [*GPUSHARD, "run", "-i", "long.tsv", "--shards", cores, "--cpu", cores, "--model", model]
    run += [f"--runtime={name}" for name in sys.argv[1:]]
    theirs, ours, limits = [], [], []
    for n in range(ROUNDS):
        words = [*call, "-i", "long.tsv", "-o", f"theirs{n}.tsv"]
        theirs.append(watch("deepsignal", words, folder, f"theirs{n}.tsv"))
        words = [*run, "--job", f"job{n}", "-o", f"ours{n}.tsv"]
        limits.append(matrix_flops(cores) / FLOP_A_ROW)
        ours.append(watch("gpushard", words, folder, f"job{n}/results/1/0*-*"))
        limits.append(matrix_flops(cores) / FLOP_A_ROW)
    rate, start, peak = (
        median(a[at] for a in ours) / median(b[at] for b in theirs) for at in range(3)
    )
    difference = largest_difference(folder / "ours0.tsv", folder / "theirs0.tsv")
    report("largest difference in probability", difference, most=1e-5)
    limit, own_rate = median(limits), median(one[0] for one in ours)
    listed = ", ".join(f"{one:.0f}" for one in limits)
    print(f"limit set by NumPy's float32 matrix product on these cores: {listed} rows/s")
    print(f"gpushard has {own_rate / limit:.0%} of that, and {peak:.2f} of deepsignal's memory")
    target = min(4.5, round(0.9 * limit / own_rate * rate, 2))
    report("steady rate, times deepsignal's (4.5, or 90% of the limit)", rate, least=target)
    report("start-up, times shorter", 1 / start, least=10)
    report("largest process, in MB", max(one[2] for one in ours), most=400)

    measure(*call, "-i", "short.tsv", "-o", "once.tsv", cwd=folder)
    flags = ["-i", "short.tsv", "-o", "wrapped.tsv", "--cpu", 2]
    gpushard("run", *flags, "--", *call, "-i", "{input}", "-o", "{output}", cwd=folder)
    difference = largest_difference(folder / "wrapped.tsv", folder / "once.tsv")
    report("deepsignal as the command against running it once, difference", difference, most=1e-5)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
