"""Many array tasks on one job: duplicate work, and file operations for each shard.

The GPUs are simulated. strace counts every call that names a path in the job folder or lists one
of its folders, by runs and workers alike. Each run has 100 shards' worth of work.
"""

import os
import subprocess

from common import GPUSHARD, HERE, gpushard, report, workspace

SHARDS_PER_RUN = 100


def trial(folder, runs):
    folder.mkdir()
    shards = runs * SHARDS_PER_RUN
    (folder / "in.txt").write_text("".join(f"{number:05}\n" for number in range(shards)))
    gpushard("split", "in.txt", "--shards", shards, cwd=folder)
    array = {"SLURM_ARRAY_TASK_MIN": "0", "SLURM_ARRAY_TASK_MAX": str(runs - 1), "RUNS": str(runs)}
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-y", "-e", "trace=%file,getdents64", "-o"]
    run = [*GPUSHARD, "run", "--python", f"{HERE}/sleeper.py:logged"]
    tasks = [
        subprocess.Popen(
            [*trace, f"trace-{n}", *run],
            cwd=folder,
            env={**os.environ, **array, "SLURM_ARRAY_TASK_ID": str(n), "CUDA_VISIBLE_DEVICES": "0"},
            stderr=subprocess.DEVNULL,
        )
        for n in range(runs)
    ]
    assert [task.wait() for task in tasks] == [0] * runs
    gpushard("merge", "-o", "out.txt", cwd=folder)
    assert (folder / "out.txt").read_text() == (folder / "in.txt").read_text()
    twice = len((folder / "computed").read_text().split()) - shards
    calls = sum("gpushard-job" in line for path in folder.glob("trace-*") for line in path.open())
    print(f"{runs} runs, {shards:,} shards: {twice} twice, {calls / shards:.1f} operations a shard")
    return twice / shards, calls / shards


if __name__ == "__main__":
    with workspace() as folder:
        results = {runs: trial(folder / str(runs), runs) for runs in (1, 8, 64)}
        report("share of shards computed twice by 64 runs", results[64][0], most=0.02)
        report("operations a shard, 64 runs over 1", results[64][1] / results[1][1], most=1.25)
