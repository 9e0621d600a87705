"""Import TensorFlow in a worker, and make sure that it has the device it was given."""

import os
import platform
from typing import Any

from gpushard.base import AttemptError
from gpushard.job import WorkerSpec
from gpushard.models.options import ModelOptions
from gpushard.models.runtimes import has_gpu


def start(worker: WorkerSpec) -> Any:
    """Import TensorFlow and set it up for this worker. Returns the module."""
    if platform.machine() == "x86_64":
        # Off by default on CPUs without AVX-512, where it is still the faster matrix product.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import tensorflow as tf

    # Memory growth is set by the run, through TF_FORCE_GPU_ALLOW_GROWTH.
    tf.config.experimental.enable_tensor_float_32_execution(
        worker.options(ModelOptions).precision == "tf32"
    )
    if has_gpu() and not tf.config.list_physical_devices("GPU"):
        if tf.test.is_built_with_cuda():
            cause = (
                "The likely cause is missing CUDA libraries (install gpushard's `cuda` extra), "
                "a missing or old driver, or a faulty GPU"
            )
        else:
            cause = "This build of TensorFlow has no GPU support (install gpushard's `cuda` extra)"
        raise AttemptError(
            "TensorFlow sees no GPU, although the worker was given CUDA_VISIBLE_DEVICES="
            f"{os.environ['CUDA_VISIBLE_DEVICES']}. {cause}. To run without one, use --cpu N"
        )
    return tf
