"""`split` on gzip, on a large folder and on an endless line, against the usual tools."""

import shutil
import subprocess
import time
from statistics import median

from common import GPUSHARD, gpushard, measure, report, workspace

from gpushard.commands.demo import simulate


def in_turn(folder, ours, theirs):
    """The median seconds of each, over five rounds."""
    times = []
    for _ in range(5):
        (folder / "out").mkdir()
        peer = measure("sh", "-c", theirs, cwd=folder).seconds
        shutil.rmtree(folder / "out")
        times.append((gpushard("split", *ours, "--job", "out", cwd=folder).seconds, peer))
        shutil.rmtree(folder / "out")
    return [median(column) for column in zip(*times, strict=True)]


def main(folder):
    (folder / "block").write_text("".join(simulate.rows(10_000, seed=0)))
    measure("sh", "-c", "gzip block; for n in $(seq 40); do cat block.gz; done >in.gz", cwd=folder)
    ours, theirs = in_turn(folder, ["in.gz"], "zcat in.gz | split -C 64M - out/")
    print(f"1.1 GB of gzipped features: split {ours:.2f} s, zcat | split {theirs:.2f} s")
    report("split over zcat | split", ours / theirs, most=1)

    for number in range(200_000):
        if number % 4000 == 0:
            (sub := folder / "reads" / str(number // 4000)).mkdir(parents=True)
        (sub / f"run7_ch{number % 512}_read{number}_strand.fast5").write_bytes(b"x")
    find = "find reads -name '*.fast5' -size +0 >out/list"
    ours, theirs = in_turn(folder, ["reads", "--glob", "*.fast5"], find)
    print(f"200,000 files: split {ours:.2f} s, find -size {theirs:.2f} s")
    report("split over find -size", ours / theirs, most=5)

    with open(folder / "line", "wb") as file:
        file.writelines(b"A" * 10**6 for _ in range(3000))
    reading = measure("sh", "-c", "wc -l line", cwd=folder).seconds
    began = time.perf_counter()
    done = subprocess.run([*GPUSHARD, "split", "line"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 2 and "limit of 1 GiB" in done.stderr, done.stderr
    seconds = time.perf_counter() - began
    print(f"a 3 GB line is refused in {seconds:.1f} s; wc -l takes {reading:.1f} s")


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
