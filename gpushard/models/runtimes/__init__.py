"""The libraries that do a model's computing, with a module for each. Only workers import them."""

import os


def has_gpu() -> bool:
    """Whether the run gave this worker a GPU."""
    return bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
