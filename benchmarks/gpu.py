"""`make bench-gpu`: check gpushard on this host's GPUs, and measure deepsignal's network on one.

It needs PyTorch, and neither TensorFlow nor a network. The weights are seeded and the rows
simulated. A rate is taken from a run's receipts, without each worker's first shard, so it holds
reading, writing and publishing but no start-up. The baseline is unfolded.py, warm and with its rows
in memory. The limit is the card's own rate for matrix products. No rate has a target: the benchmark
fails only for a wrong result or a failed check. `--cpu` runs it small, with simulated GPUs.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import gpu_checks
import numpy as np
from common import FLOP_A_ROW, GPUSHARD, confirm, report, seeded_model, seeded_variables, workspace

from gpushard.commands.demo import simulate
from gpushard.models.runtimes.runtime_table import PRECISIONS

SHARDS = 12
SECONDS = 5  # of a float32 run, were it at a third of the matrix-product limit
MOST_ROWS = 400_000  # 1.1 GB of text


def peers(rows, device):
    """In a process of its own, which then leaves the card to the workers."""
    import torch
    from unfolded import BATCH, Unfolded

    def timed(function):
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    def limit(dtype, tf32):
        torch.backends.cuda.matmul.allow_tf32 = tf32
        size = 8192 if device == "cuda" else 512 if dtype == torch.float32 else 128
        a = torch.randn(size, size, device=device, dtype=dtype)
        seconds = min(timed(lambda: (a @ a)[0, 0].item()) for _ in range(6))
        return 2 * size**3 / seconds / FLOP_A_ROW

    types = {name: getattr(torch, name.replace("tf32", "float32")) for name in PRECISIONS}
    limits = {name: limit(dtype, name == "tf32") for name, dtype in types.items()}
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    variables = seeded_variables()
    exact = Unfolded(variables, device, torch.float64).calls(rows)
    baseline = Unfolded(variables, device, torch.float32)
    lines = list(islice(cycle(rows), 24 * BATCH if device == "cuda" else len(rows)))
    baseline.calls(lines[:BATCH])
    return limits, len(lines) / timed(lambda: baseline.calls(lines)), exact


def measured(name, flags, workers, exact):
    """The steady rate of one run, and its largest error. None if it failed."""
    files = ["-i", "rows.tsv", "-o", f"{name}.tsv", "--job", name, "--model", "model.npz"]
    done = subprocess.run([*GPUSHARD, "run", *files, *flags], capture_output=True, text=True)
    confirm(f"the run {name} succeeds", not done.returncode, quietly=True)
    if done.returncode:
        print(done.stderr)
        return None
    for log in Path(name).glob("logs/*"):
        verdicts = [line for line in log.read_text().splitlines() if line.startswith("gpushard: ")]
        print(*(f"  {name}: {verdict}\n" for verdict in verdicts), sep="", end="")
    paths = sorted(Path(name).glob("results/1/*.json"), key=lambda path: path.stat().st_mtime)
    later = sum(json.loads(path.read_text())["records_in"] for path in paths[workers:])
    seconds = paths[-1].stat().st_mtime - paths[workers - 1].stat().st_mtime
    calls = np.loadtxt(f"{name}.tsv", usecols=7)
    return later / max(seconds, 1e-3), np.abs(calls - np.resize(exact, len(calls))).max()


def main(on_cpu):
    began = time.monotonic()
    if on_cpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="0,1", SIMULATED="yes")
        print("This is on the CPU, with two simulated GPUs. No figure here is a GPU's.")
    if not (entries := gpu_checks.discovery(on_cpu)):
        sys.exit("There is no GPU. `make bench-gpu ARGS=--cpu` runs without one.")
    gpu_checks.pinning(entries)
    gpu_checks.halving()
    gpu_checks.freeing(entries[0])

    seeded_model(Path("model.npz"))
    rows = list(simulate.rows(16 if on_cpu else 1024, seed=0))
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        limits, baseline, exact = process.submit(peers, rows, "cpu" if on_cpu else "cuda").result()
    count = 48 if on_cpu else min(MOST_ROWS, int(SECONDS * limits["float32"] / 3))
    shards = 4 if on_cpu else SHARDS
    if not on_cpu:  # whole batches, as a shard of a real job is hundreds of them
        count = SHARDS * 1024 * max(2, count // (SHARDS * 1024))
    with open("rows.tsv", "w") as file:
        file.writelines(islice(cycle(rows), count))
    print(f"Baseline, unfolded and fed by float(), in float32: {baseline:,.0f} rows/s")
    print(
        f"{count:,} rows   workers    rows/s  of baseline     limit  of limit  error against "
        "float64"
    )
    found = {}
    for precision in PRECISIONS:
        for workers in (1,) if on_cpu and precision != "float32" else (1, 2):
            flags = ["--cpu"] if on_cpu else ["--gpus", "0", "--workers-per-gpu"]
            flags += f"{workers} --runtime torch --precision {precision} --shards {shards}".split()
            if figures := measured(f"{precision}-{workers}", flags, workers, exact):
                rate, error = found[precision, workers] = figures
                print(
                    f"{precision:>14} {workers:7} {rate:9,.0f} {rate / baseline:12.2f} "
                    f"{limits[precision]:9,.0f} {rate / limits[precision]:9.0%}  {error:.1e}",
                    flush=True,
                )
    plain = [figures for (precision, _), figures in found.items() if precision == "float32"]
    for (precision, workers), (_, error) in found.items():
        confirm(f"{precision} on {workers} workers is within 0.1", error < 0.1, quietly=True)
    if plain:
        report("largest error in float32", max(error for _, error in plain), most=1e-5)
    print(f"That took {time.monotonic() - began:.0f} s in all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run small, with no GPU")
    on_cpu = parser.parse_args().cpu
    with workspace() as folder:
        os.chdir(folder)
        main(on_cpu)
