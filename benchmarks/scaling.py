"""How close the pool comes to the ideal rate on simulated GPUs, which sleep instead of computing.

The clock runs from when the last worker has started to the last result, so the uneven end counts.
"""

from common import HERE, gpushard, report, workspace

ROW_SECONDS = 0.005


def share_of_ideal(folder, name, speeds, shards, env):
    (folder / name).write_text(f"{ROW_SECONDS}\n" * 100 * shards)
    gpus = ",".join(map(str, range(len(speeds))))
    flags = ["-i", name, "-o", f"{name}.out", "--job", f"{name}.job", "--shards", shards]
    worker = ["--python", f"{HERE}/sleeper.py:sleep", "--batch-size", 25]
    gpushard("run", *flags, *worker, cwd=folder, env={"CUDA_VISIBLE_DEVICES": gpus, **env})
    return share_in([folder / f"{name}.out"], speeds)


def share_in(outputs, speeds):
    rows = [line.split("\t") for path in outputs for line in path.read_text().splitlines()]
    spans = [(gpu, float(began), float(ended)) for gpu, began, ended in rows]
    gpus = map(str, range(len(speeds)))
    start = max(min(began for g, began, _ in spans if g == gpu) for gpu in gpus)
    done = sum(min(1, max(0, ended - start) / (ended - began)) for _, began, ended in spans)
    rate = done / (max(ended for _, _, ended in spans) - start)
    return rate / (sum(speeds) / ROW_SECONDS)


if __name__ == "__main__":
    with workspace() as folder:
        even = share_of_ideal(folder, "even", [1] * 8, 400, {})
        report("8 simulated GPUs, 400 shards of 0.5 s: share of the ideal rate", even, least=0.97)
        uneven = share_of_ideal(folder, "uneven", [1, 1 / 3], 50, {"SLOW_GPU": "1"})
        report("2 simulated GPUs, one three times slower, 50 shards", uneven, least=0.9)
