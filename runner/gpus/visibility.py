"""Read and set the variables that limit a process's GPUs, and build a worker's environment.

NVIDIA has one such variable, CUDA_VISIBLE_DEVICES. AMD has two layers. The lower layer,
ROCR_VISIBLE_DEVICES, selects among the host's GPUs. The upper layer, HIP_VISIBLE_DEVICES or else
CUDA_VISIBLE_DEVICES, selects by position within the lower layer's list.
"""

import os
import re
from itertools import takewhile

from gpushard.base import UsageError

VISIBLE = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
#: One entry in such a variable: a number, or the UUID of a GPU or of a MIG instance.
ENTRY = re.compile(r"\d+|(?:GPU|MIG)-\S+")
#: Slurm also sets this variable, which numbers the GPUs in the same way as HIP_VISIBLE_DEVICES.
_ORDINAL = "GPU_DEVICE_ORDINAL"
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
#: The variables to which `worker_environment` gives a default.
WORKER_DEFAULTS = (*_THREAD_VARIABLES, "TF_NUM_INTEROP_THREADS", "TF_FORCE_GPU_ALLOW_GROWTH")


def inherited_variable(*, has_nvidia: bool) -> str | None:
    """Return the name of the variable that lists this process's GPUs, or None if none is set."""
    ignore_amd = has_nvidia or os.environ.get(VISIBLE) == ""
    candidates = (VISIBLE,) if ignore_amd else (HIP, VISIBLE, ROCR)
    return next((name for name in candidates if name in os.environ), None)


def parse_entries(variable: str) -> list[str]:
    """Return the GPUs that an environment variable lists.

    As in CUDA, the list ends at the first invalid entry, such as -1.
    """
    value = os.environ.get(variable, "")
    items = (item.strip() for item in value.split(","))
    entries = list(takewhile(ENTRY.fullmatch, items))
    if len(set(entries)) < len(entries):
        raise UsageError(
            f"{variable}={value} names a GPU twice, which makes CUDA hide every GPU. To share a "
            "GPU, use --workers-per-gpu."
        )
    if variable == HIP and os.environ.get(ROCR, value) != value:
        # A position beyond the end of the lower layer's list is invalid too.
        lower_count = len(parse_entries(ROCR))
        for position, entry in enumerate(entries):
            if entry.isdigit() and int(entry) >= lower_count:
                return entries[:position]
    return entries


def worker_environment(visible: str, cores: int) -> dict[str, str]:
    """Return the whole environment for a worker.

    The worker sees only the GPUs in `visible`. It uses `cores` threads, unless the user has set a
    thread count in the environment.
    """
    user_threads = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(user_threads) if user_threads.isascii() and user_threads.isdigit() else cores
    defaults = dict.fromkeys(_THREAD_VARIABLES, str(max(1, threads)))
    defaults["TF_NUM_INTEROP_THREADS"] = "2" if threads > 1 else "1"
    defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return {**defaults, **os.environ, **variables_for(visible)}


def variables_for(visible: str) -> dict[str, str]:
    """Return the variables that limit a process to the GPUs in `visible`."""
    return {**_amd_variables(visible), VISIBLE: visible}


def device_variables() -> dict[str, str]:
    """Return the variables of this worker process that control its GPUs and threads."""
    names = [
        *WORKER_DEFAULTS,
        "CUDA_DEVICE_ORDER",
        VISIBLE,
        HIP,
        ROCR,
        _ORDINAL,
    ]
    return {name: os.environ[name] for name in names if name in os.environ}


def preparer_variables(threads: int) -> dict[str, str]:
    """Return the variables that hide every GPU from a preparer, and limit its threads."""
    # Hugging Face's tokenizers and Polars take their number of threads from the last two.
    names = [*_THREAD_VARIABLES, "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"]
    return {**dict.fromkeys(names, str(threads)), VISIBLE: "", HIP: "-1"}


def _amd_variables(visible: str) -> dict[str, str]:
    """Return AMD's variables for a worker that has the GPUs in `visible`.

    Return an empty dict if none of AMD's variables is set in this process.
    """
    if HIP not in os.environ and ROCR not in os.environ:
        return {}
    lower_layer = os.environ.get(ROCR)
    upper_layer = os.environ.get(HIP, os.environ.get(VISIBLE, lower_layer))
    if visible and lower_layer and upper_layer == lower_layer:
        # Slurm gives every variable the same list, whose entries are meant for the lower layer.
        gpu_count = len(visible.split(","))
        amd = {ROCR: visible, HIP: ",".join(map(str, range(gpu_count)))}
    else:
        amd = {HIP: visible or "-1"}  # To HIP, an empty list means all GPUs.
    if _ORDINAL in os.environ:
        amd[_ORDINAL] = amd[HIP]
    return amd
