"""The libraries that do a model's computing. Only workers import them.

Start at `kinds`, the table of runtimes. Each has a module that makes sure of its device and
supplies the `operations` over which a network is described. `faults` reads their error messages.
"""

import os


def has_gpu() -> bool:
    """Whether the run gave this worker a GPU."""
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES"))


class NoGpuError(Exception):
    """A runtime cannot use the GPU that its worker was given. The message has the remedy."""
