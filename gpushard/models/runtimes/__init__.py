"""The runtimes: the libraries that do a model's computing. Only workers import those libraries.

Start at `runtime_table`, which lists the runtimes. Each runtime has a module that checks the
worker's device and implements the `operations` from which a network is built. `faults` interprets
the runtimes' error messages.
"""

import os


def has_gpu() -> bool:
    """Return whether the run gave this worker a GPU."""
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES"))


class NoGpuError(Exception):
    """A runtime cannot use the GPU that its worker was given. The message includes the remedy."""
