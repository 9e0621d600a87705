"""The cost of a shard that takes no work, against GNU parallel's cost of a job that takes none.

The two take turns, and the median ratio counts, as a shared machine's speed drifts.
"""

import os
import shutil
import subprocess
import sys
from statistics import median

from common import HERE, gpushard, measure, report, workspace

TURNS = 7
WORKER = ["--cpu", 2, "--python", f"{HERE}/sleeper.py:nothing"]

# The command line in a process that then prints its own peak memory, without its workers'.
OWN_PEAK = """
import atexit, re
from gpushard.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def own_peak_mb(folder, *words):
    command = [sys.executable, "-P", "-c", OWN_PEAK, *map(str, words)]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return int(done.stdout) * 1024 / 1e6


def cost(folder, shards):
    """Seconds for each shard, start-up included."""
    shutil.rmtree(folder / str(shards), ignore_errors=True)
    (folder / f"{shards}.txt").write_text("row\n" * 10 * shards)
    gpushard("split", f"{shards}.txt", "--shards", shards, "--job", shards, cwd=folder)
    os.sync()
    return gpushard("run", "--job", shards, *WORKER, cwd=folder).seconds / shards


def main(folder):
    ours, parallel = [], []
    for _ in range(TURNS):
        ours.append(cost(folder, 2000))
        parallel.append(measure("sh", "-c", "seq 2000 | parallel -j2 true").seconds / 2000)
        print(f"a shard {ours[-1] * 1e3:.2f} ms, a job of parallel -j2 {parallel[-1] * 1e3:.2f} ms")
    ratios = [one / theirs for one, theirs in zip(ours, parallel, strict=True)]
    report("cost of a shard over parallel's of a job", median(ratios), most=1)
    ratio = cost(folder, 20000) / median(ours)
    report("cost of a shard at 20,000 over that at 2,000", ratio, most=1.2)
    peak = own_peak_mb(folder, "run", "--job", 20000, "--restart", *WORKER)
    report("MB of the run's own process at 20,000 shards", peak, most=200)
    peak = own_peak_mb(folder, "merge", "--job", 20000, "-o", "merged.txt")
    report("MB of merge at 20,000 shards", peak, most=200)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
