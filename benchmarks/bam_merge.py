"""`merge` of 1 GB of BAM results, checksums included, against `samtools cat` and `sync`."""

import os
import subprocess
from statistics import median

import numpy as np
import pysam
from common import gpushard, measure, report, workspace

READS, LENGTH, COPIES = 10_000, 5_000, 20


def make(folder):
    """Simulated unaligned reads with methylation tags. Copies of them make up the size."""
    random = np.random.default_rng(0)
    with pysam.AlignmentFile(folder / "some.bam", "wb", header={"HD": {"VN": "1.6"}}) as file:
        for number in range(READS):
            read = pysam.AlignedSegment()
            read.query_name, read.flag = f"read{number}", 4
            read.query_sequence = (
                random.choice(np.frombuffer(b"ACGT", "S1"), LENGTH).tobytes().decode()
            )
            read.query_qualities = random.integers(2, 50, LENGTH).tolist()
            read.set_tags([("MM", "C+m,0,1;"), ("ML", [200, 10])])
            file.write(read)
    subprocess.run(
        ["samtools", "cat", "-o", "in.bam", *["some.bam"] * COPIES], cwd=folder, check=True
    )


def main(folder):
    make(folder)
    gpushard(
        "run", "-i", "in.bam", "--cpu", 2, "--", "samtools", "view", "-1", "{input}", cwd=folder
    )
    results = sorted(
        p for p in (folder / "gpushard-job/results/1").iterdir() if p.suffix != ".json"
    )
    ours, theirs, bare = [], [], []
    for _ in range(5):
        for costs, script in ((bare, ""), (theirs, " && sync")):
            os.sync()
            words = "sh", "-c", f'samtools cat -o cat.bam "$@"{script}', "sh"
            costs.append(measure(*words, *results, cwd=folder))
            (folder / "cat.bam").unlink()
        (folder / "merged.bam").unlink(missing_ok=True)
        os.sync()
        ours.append(gpushard("merge", "-o", "merged.bam", cwd=folder))
    assert int(pysam.view("-c", str(folder / "merged.bam"))) == READS * COPIES
    merge, cat, unsynced = (median(c.seconds for c in costs) for costs in (ours, theirs, bare))
    size = (folder / "merged.bam").stat().st_size / 1e9
    print(
        f"{size:.2f} GB: merge {merge:.2f} s, samtools cat {unsynced:.2f} s, with sync {cat:.2f} s"
    )
    report("merge over samtools cat and sync", merge / cat, most=2)
    report("merge over samtools cat alone", merge / unsynced, most=2)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
