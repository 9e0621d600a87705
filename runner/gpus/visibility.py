"""The variables that say which GPUs a process may use, and the rest of a worker's environment.

NVIDIA has one. AMD has two layers: ROCR_VISIBLE_DEVICES picks among the host's cards, and
HIP_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES, picks among those by their places in that list.
"""

import os
import re
from itertools import takewhile

from gpushard.base import UsageError

VISIBLE = "CUDA_VISIBLE_DEVICES"
HIP, ROCR = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ENTRY = re.compile(r"\d+|(?:GPU|MIG)-\S+")
_ORDINAL = "GPU_DEVICE_ORDINAL"  # Slurm sets it, and it counts as HIP's does
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def inherited(*, nvidia: bool) -> str | None:
    """The name of the variable that lists this process's GPUs, if one is set."""
    names = (VISIBLE,) if nvidia or os.environ.get(VISIBLE) == "" else (HIP, VISIBLE, ROCR)
    return next((name for name in names if name in os.environ), None)


def entries(name: str) -> list[str]:
    value, found = os.environ.get(name, ""), []
    for entry in value.split(","):
        if not ENTRY.fullmatch(entry.strip()):
            break  # as CUDA does, for example at -1
        found.append(entry.strip())
    if len(set(found)) < len(found):
        raise UsageError(
            f"{name}={value} names a GPU twice, for which CUDA hides them all. "
            "To share a GPU, use --workers-per-gpu."
        )
    if name == HIP and os.environ.get(ROCR, value) != value:
        places = len(entries(ROCR))  # a place beyond the lower layer's list ends this one
        return list(takewhile(lambda entry: not entry.isdigit() or int(entry) < places, found))
    return found


def variables(visible: str, cores: int) -> dict[str, str]:
    """A worker's variables: its GPUs, its share of the cores, and whatever the user has set."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    share = int(threads) if threads.isascii() and threads.isdigit() else cores
    defaults = dict.fromkeys(_THREADS, str(max(1, share)))
    defaults["TF_NUM_INTEROP_THREADS"] = "2" if share > 1 else "1"
    defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return {**defaults, **os.environ, **_for_amd(visible), VISIBLE: visible}


def of_worker() -> dict[str, str]:
    """Those of this process's variables that `variables` decides."""
    names = [*_THREADS, "TF_NUM_INTEROP_THREADS", "TF_FORCE_GPU_ALLOW_GROWTH", "CUDA_DEVICE_ORDER"]
    names += [VISIBLE, HIP, ROCR, _ORDINAL]
    return {name: os.environ[name] for name in names if name in os.environ}


def _for_amd(visible: str) -> dict[str, str]:
    if HIP not in os.environ and ROCR not in os.environ:
        return {}
    narrowed = {HIP: visible or "-1"}  # HIP takes an empty list for all cards
    # Slurm gives each variable the same list, which is then the lower layer's.
    lower = os.environ.get(ROCR)
    if visible and lower and os.environ.get(HIP, os.environ.get(VISIBLE, lower)) == lower:
        narrowed = {ROCR: visible, HIP: ",".join(map(str, range(visible.count(",") + 1)))}
    return narrowed | ({_ORDINAL: narrowed[HIP]} if _ORDINAL in os.environ else {})
