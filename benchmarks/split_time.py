"""`split` seeks instead of reading, so its time must not follow the file's size. Needs 11 GB."""

import os
from statistics import median

from common import gpushard, report, workspace

from gpushard.commands.demo import simulate


def cold_split(folder, name, attempt):
    descriptor = os.open(folder / name, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)  # out of the page cache
    os.close(descriptor)
    flags = ["--shards", 200, "--group-by", 5, "--job", f"{name}-{attempt}"]
    return gpushard("split", name, *flags, cwd=folder).seconds


def main(folder):
    block = "".join(simulate.rows(2000, seed=0)).encode()
    times = {}
    for name, size in (("100MB", 1e8), ("10GB", 1e10)):
        with open(folder / name, "wb") as file:
            while file.tell() < size:
                file.write(block)
        times[name] = median(cold_split(folder, name, attempt) for attempt in range(5))
        print(f"{name} into 200 shards, not cached: {times[name]:.2f} s (median of 5)")
    report("10 GB over 100 MB", times["10GB"] / times["100MB"], most=2)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
