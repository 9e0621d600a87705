"""A worker in deepsignal's Python 3.7 against the same one in ours. A batch computes for 50 ms.

The worker notes the times of its calls, so the rate leaves out start-up and merging.
Each share is the median of three pairs of runs.
"""

import os
from itertools import product
from statistics import median
from uuid import uuid4

import numpy as np
from common import HERE, confirm, deepsignal_peer, gpushard, report, workspace

BATCHES, SIZE, ROUNDS = 160, 256, 3


def rate(folder, name, waits, *flags):
    job, worker = uuid4().hex, f"{HERE}/sleeper.py:Timed"
    words = ["-i", name, "--job", job, "--shards", 4, "--cpu", 1, "--python", worker, *flags]
    gpushard("run", *words, "--param", f"log={job}.log", "--param", f"waits={waits}", cwd=folder)
    loads, *calls = (folder / f"{job}.log").read_text().splitlines()
    confirm(f"one load, of {loads}", "Python" not in "".join(calls), quietly=True)
    return (len(calls) - 1) / (float(calls[-1]) - float(calls[0]))


if __name__ == "__main__":
    with workspace() as folder:
        other = deepsignal_peer().parent
        (folder / "lines.txt").write_text(f"{'x' * 2700}\n" * BATCHES * SIZE)
        for name, width in (("1MB.npy", 1 << 10), ("16MB.npy", 1 << 14)):
            np.save(folder / name, np.ones((BATCHES * SIZE, width), np.float32))
        os.sync()  # or the first run would share the cores with that
        for name, waits in [*product(["lines.txt", "1MB.npy"], [0, 1]), ("16MB.npy", 1)]:
            share = median(
                rate(folder, name, waits, "--interpreter", other) / rate(folder, name, waits)
                for _ in range(ROUNDS)
            )
            what = f"batches of {name}, {'a simulated GPU' if waits else 'a loop of Python'}"
            report(f"{what}: share of the in-process rate", share, least=0.95)
