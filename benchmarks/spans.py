"""A command with a start-up, against a perfect split by hand. The GPUs are simulated by sleeping.

The hand split is run too: one start for each worker, on an equal part of the lines.
"""

from common import HERE, confirm, gpushard, measure, report, workspace

SHARD_SECONDS = 0.4
START_UP = 6 * SHARD_SECONDS
TOOL = ["sh", f"{HERE}/slow_start.sh", START_UP, SHARD_SECONDS]


def run(folder, shards, workers, *flags):
    """Each line is a shard. Returns the seconds, and the most starts of any worker."""
    (folder := folder / f"{shards}-{workers}").mkdir()
    (folder / "in.txt").write_text(text := "".join(f"row{n:03}\n" for n in range(shards)))
    gpus = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(workers)))}
    cost = gpushard("run", "-i", "in.txt", "-o", "out", *flags, "--", *TOOL, cwd=folder, env=gpus)
    confirm("the output is the input", (folder / "out").read_text() == text, quietly=True)
    starts = (folder / "starts").read_text().split()
    return folder, cost.seconds, max(map(starts.count, starts))


if __name__ == "__main__":
    with workspace() as top:
        for workers, most in ((2, 1.25), (8, 1.5)):
            folder, seconds, starts = run(
                top, 400, workers, "--shards=400", "--shards-per-start=auto"
            )
            by_hand = f'split -n l/{workers} in.txt; for part in x??; do "$@" <$part & done; wait'
            peer = measure("sh", "-c", by_hand, "sh", *TOOL, cwd=folder).seconds
            what = (
                f"400 shards on {workers} simulated GPUs, up to {starts} starts: over a hand split"
            )
            report(what, seconds / peer, most=most)
        for workers in (1, 2, 4):
            what = f"16 shards on {workers}, default flags: most starts of a worker"
            report(what, run(top, 16, workers)[2], most=3)
