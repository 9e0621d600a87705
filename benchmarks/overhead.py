"""The cost of a shard that takes no work, against GNU parallel's cost of a job that takes none."""

import subprocess
import sys

from common import HERE, gpushard, measure, report, workspace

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


def main(folder):
    worker = ["--cpu", 2, "--python", f"{HERE}/sleeper.py:nothing"]
    cost = {}
    for shards in (2000, 20000):
        (folder / f"{shards}.txt").write_text("row\n" * 10 * shards)
        gpushard("split", f"{shards}.txt", "--shards", shards, "--job", shards, cwd=folder)
        cost[shards] = gpushard("run", "--job", shards, *worker, cwd=folder).seconds / shards
        print(
            f"{shards:,} shards on 2 workers, start-up included: {cost[shards] * 1e3:.2f} ms each"
        )
    parallel = measure("sh", "-c", "seq 2000 | parallel -j2 true").seconds / 2000
    print(f"GNU parallel -j2, 2,000 jobs: {parallel * 1e3:.2f} ms each")
    report("cost of a shard over parallel's of a job", cost[2000] / parallel, most=1)
    report("cost of a shard at 20,000 over that at 2,000", cost[20000] / cost[2000], most=1.2)
    peak = own_peak_mb(folder, "run", "--job", 20000, "--restart", *worker)
    report("MB of the run's own process at 20,000 shards", peak, most=200)
    peak = own_peak_mb(folder, "merge", "--job", 20000, "-o", "merged.txt")
    report("MB of merge at 20,000 shards", peak, most=200)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
