"""--each, on simulated GPUs: the share of the ideal rate, and the cost of a sample.

The rate is measured as in scaling.py. The cost covers `split`, computing and merging, with a worker
that does nothing, under a limit of 1,024 open files.
"""

import resource

from common import HERE, confirm, gpushard, report, workspace
from scaling import ROW_SECONDS, share_in

GPUS = 8


def share_of_ideal(folder):
    (folder / "in").mkdir()
    for number in range(100):
        rows = round(20 * 100 ** (number * 37 % 100 / 99))  # from 20 to 2,000, in no order
        (folder / f"in/s{number}.txt").write_text(f"{ROW_SECONDS}\n" * rows)
    flags = ["--each", "-i", "in", "-o", "out/{name}.tsv", "--batch-size", 25]
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(GPUS)))}
    gpushard("run", *flags, "--python", f"{HERE}/sleeper.py:Counted", cwd=folder, env=variables)
    confirm("one load a worker", len(list(folder.glob("loaded/*"))) == GPUS)
    return share_in(folder.glob("out/*"), [1] * GPUS)


def cost(folder, count):
    (folder / str(count)).mkdir()
    for number in range(count):
        (folder / f"{count}/s{number}.txt").write_text(f"row {number}\n" * 10)
    flags = ["--each", "-i", count, "-o", f"{count}.out/{{name}}.txt", "--job", f"{count}.job"]
    flags += ["--cpu", 2, "--python", f"{HERE}/sleeper.py:nothing", "--rerun-changed"]
    first, again = (gpushard("run", *flags, cwd=folder) for _ in range(2))
    outputs = (folder / f"{count}.out/s{number}.txt" for number in range(count))
    right = all(path.read_text() == f"row {n}\n" * 10 for n, path in enumerate(outputs))
    confirm(f"{count:,} outputs are right", right, quietly=True)
    each, unchanged = (1000 * one.seconds / count for one in (first, again))
    print(f"{count:,} samples: {each:.1f} ms each, and {unchanged:.1f} ms if unchanged", flush=True)
    return each, max(first.peak_mb, again.peak_mb)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with workspace() as folder:
        share = share_of_ideal(folder)
        report("8 simulated GPUs, 100 samples: share of the ideal rate", share, least=0.95)
        (few, _), (many, memory) = cost(folder, 1000), cost(folder, 10_000)
        report("cost of a sample at 10,000 over that at 1,000", many / few, most=1.2)
        report("MB of the largest process at 10,000", memory, most=200)
