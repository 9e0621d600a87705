"""`merge` of 2 GB, checksums included, against `cat` and `sync` of the same results."""

import os
from statistics import median

from common import gpushard, measure, report, workspace


def main(folder):
    block = (b"0123456789" * 10 + b"\n") * 10_000
    with open(folder / "input.txt", "wb") as file:
        while file.tell() < 2e9:
            file.write(block)
    gpushard("run", "-i", "input.txt", "--shards", 200, "--cpu", 2, "--", "cat", cwd=folder)
    results = sorted(
        p for p in (folder / "gpushard-job/results/1").iterdir() if p.suffix != ".json"
    )
    ours, theirs = [], []
    for _ in range(5):
        os.sync()
        theirs.append(measure("sh", "-c", 'cat "$@" >cat.txt && sync', "sh", *results, cwd=folder))
        (folder / "cat.txt").unlink()
        os.sync()
        ours.append(gpushard("merge", "-o", "merged.txt", cwd=folder))
        (folder / "merged.txt").unlink()
    merge, cat = (median(cost.seconds for cost in costs) for costs in (ours, theirs))
    print(f"merge {merge:.2f} s, cat and sync {cat:.2f} s (medians of 5, in turn)")
    report("merge over cat and sync", merge / cat, most=1.5)
    report("MB of merge", max(cost.peak_mb for cost in ours), most=200)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
