"""The Python workers of gpu_checks.py. On the CPU, the host's memory stands in for a card's."""

import os
import time
from pathlib import Path

import torch

DEVICE = (
    "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") and "SIMULATED" not in os.environ else "cpu"
)


def meet(lines):
    """Say which cards this worker sees, once every worker has begun."""
    if DEVICE == "cuda":
        cards = (torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count()))
        seen = ",".join(str(card.uuid) for card in cards)
    else:
        seen = os.environ["CUDA_VISIBLE_DEVICES"]
    Path(f"{os.getpid()}.met").touch()
    deadline = time.monotonic() + 60
    while len(list(Path().glob("*.met"))) < int(lines[0]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return [seen] * len(lines)


def hungry(lines):
    """Ask the real allocator for more than there is, unless the batch has 16 records or fewer."""
    if DEVICE == "cuda":
        size = torch.cuda.get_device_properties(0).total_memory * len(lines) // 30
    else:
        size = 1 << (50 if len(lines) > 16 else 20)
    torch.empty(size, dtype=torch.uint8, device=DEVICE)
    return lines


def hold(lines):
    """Keep 1 GB, and never finish."""
    kept = torch.empty(10**9, dtype=torch.uint8, device=DEVICE)
    Path("holder.part").write_text(str(os.getpid()))
    Path("holder.part").rename("holder")
    time.sleep(600)
    return [len(kept)] * len(lines)
