"""The checks of gpu.py: discovery, pinning, halving, and that a killed run frees its card."""

import os
import subprocess
import time
from pathlib import Path

import pynvml
from common import GPUSHARD, HERE, confirm

import gpushard
from gpushard.runner.gpus import gpu_meter, nvml


def words(name, function, *flags):
    return [
        *GPUSHARD,
        "run",
        "--job",
        name,
        "--python",
        f"{HERE}/gpu_workers.py:{function}",
        *flags,
    ]


def run(name, function, lines, *flags):
    """The output's lines, and the run's messages."""
    Path(f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    files = "-i", f"{name}.txt", "-o", f"{name}.out.txt"
    done = subprocess.run(words(name, function, *files, *flags), capture_output=True, text=True)
    if done.returncode:
        print(done.stderr)
        return [], done.stderr
    return Path(f"{name}.out.txt").read_text().split(), done.stderr


def discovery(simulated):
    """The GPUs on offer, which PyTorch must count alike."""
    import torch

    found = gpushard.gpus()
    if not simulated:
        confirm("gpushard and PyTorch count the same GPUs", len(found) == torch.cuda.device_count())
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if simulated else None
    done = subprocess.run(
        [*GPUSHARD, "gpus", "--check"], env=env, stdout=subprocess.PIPE, text=True
    )
    print(done.stdout, end="")
    confirm(
        "gpus --check passes with PyTorch", not done.returncode and "torch: works" in done.stdout
    )
    return [gpu["entry"] for gpu in found]


def pinning(entries):
    count = len(entries)
    seen, _ = run("pinning", "meet", [count] * count, "--shards", str(count))
    named = {entry.removeprefix("GPU-") for entry in entries if entry.startswith("GPU-")}
    own = len(set(seen)) == count and "," not in "".join(seen) and named <= set(seen)
    confirm("each worker sees one card, its own", own)


def halving():
    flags = "--shards", "1", "--batch-size", "64", "--retries", "0", "--gpus", "0"
    found, said = run("halving", "hungry", range(64), *flags)
    whole = found == list(map(str, range(64)))
    confirm("running out of memory halves the batch, and loses no row", whole and "to 16" in said)


def freeing(entry):
    def used():
        with nvml.initialised():
            return pynvml.nvmlDeviceGetMemoryInfo(nvml.handle(cards[0])).used

    def is_free():
        return not Path("/proc", worker).exists() and (not cards or used() < before + 5e8)

    cards = gpu_meter.visible_gpus(entry)
    before = used() if cards else 0
    Path("one.txt").write_text("row\n")
    held = words("freeing", "hold", "-i", "one.txt", "--gpus", "0")
    with subprocess.Popen(held, stderr=subprocess.DEVNULL) as process:
        began = until(Path("holder").exists, 90) and (not cards or used() > before + 9e8)
        process.kill()
    worker = Path("holder").read_text() if began else ""
    what = "frees the card's memory" if cards else "ends its worker (NVML did not see the card)"
    confirm(f"a killed run {what} within 10 s", began and until(is_free, 10))


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
