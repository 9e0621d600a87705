"""Classify GPU errors by their text, because the libraries share no exception classes."""

import os
import re
from pathlib import Path

from gpushard.models.runtimes.runtime_table import RUNTIMES

#: The phrases that all libraries use for running out of memory, and then those of each runtime.
_OUT_OF_MEMORY = re.compile(
    r"ResourceExhausted|RESOURCE_EXHAUSTED|OutOfMemory|OUT_OF_MEMORY|MemoryError|bad_alloc"
    r"|(?i:out of memory)|\bOOM\b|_ALLOC(?:ATION)?_FAILED|"
    + "|".join(re.escape(phrase) for runtime in RUNTIMES for phrase in runtime.out_of_memory)
)
#: The phrases for a GPU in exclusive mode that another process holds.
_TAKEN = re.compile(
    r"busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE|cudaErrorDevicesUnavailable"
    r"|CUDA_ERROR_DEVICE_ALREADY_IN_USE|already in use by a different thread"
)
#: The error of a tool that expects only numbers in CUDA_VISIBLE_DEVICES.
_UUID_AS_NUMBER = r"invalid literal for int\(\) with base 10: '(?:GPU|MIG)-"
#: The phrases for any other error of a GPU or its libraries, such as "CUDA error: launch failure".
_DEVICE_ERROR = re.compile(
    r"(?:CUDA|HIP|cuDNN|NCCL) (?:runtime )?(?:error|failure)|CUDA_ERROR_|(?:cuda|hip)Error"
    r"|ECC error|(?:CUBLAS|CUDNN|CUFFT|CUSOLVER|CUSPARSE)_|AcceleratorError"
    r"|no kernel image|DNN library|cuDNN is unavailable|lib(?:cu|nv)\w+\.so|" + _UUID_AS_NUMBER
)
#: The phrases for an error that the wrong CUDA libraries could cause.
_LIBRARY_ERROR = re.compile(r"(?i:cudnn|cublas|libcu)|DNN library|sees no GPU")
_CUDA_LIBRARY_FILES = ("libcudnn.so*", "libcublas.so*", "libcudart.so*")
#: Pairs of a pattern and a remedy. The first pattern that matches an error gives the remedy.
_REMEDIES = (
    (
        _TAKEN.pattern,
        "The GPU is in exclusive mode, and another process holds it. nvidia-smi shows which "
        "process.",
    ),
    (
        _UUID_AS_NUMBER,
        "The worker expects numbers in CUDA_VISIBLE_DEVICES, and gpushard gave it a UUID. Start "
        "gpushard with CUDA_DEVICE_ORDER=PCI_BUS_ID and with the GPUs' numbers, as in "
        "CUDA_VISIBLE_DEVICES=0,1. Each worker then gets one of those numbers.",
    ),
    (
        r"cuDNN is unavailable",
        "ONNX Runtime cannot load cuDNN. Install gpushard's `onnx-cuda` extra, and run `gpushard "
        "gpus --check`.",
    ),
    (
        r"(?i:unable to find (?:an engine|a valid cuDNN algorithm))",
        "PyTorch gives this error when memory is short, but also when its cuDNN has no code for "
        "this GPU or this data type. Run `gpushard gpus --check`, and try float32.",
    ),
    (
        r"INVALID_PTX|NO_BINARY_FOR_GPU|no kernel image|NoKernelImage|UNSUPPORTED_PTX_VERSION",
        "The installed runtime has no code for this GPU. "
        "For the newest GPUs, such as a B200, use PyTorch (the `torch` extra). "
        "For a V100 or older, use a build for CUDA 12, such as the one in the `cuda` "
        "extra.",
    ),
    (
        r"driver version is insufficient|InsufficientDriver|driver on your system is too old",
        "The NVIDIA driver is older than the installed runtime needs. "
        "Update it, or use a build for CUDA 12.",
    ),
    (
        r"SYSTEM_DRIVER_MISMATCH|driver / cuda driver combination|COMPAT_NOT_SUPPORTED",
        "The NVIDIA driver and its libraries differ in version. Restart the host.",
    ),
    (
        r"ECC_UNCORRECTABLE|uncorrectable ECC",
        "The GPU's memory is faulty. Leave the GPU out with --gpus, and report it.",
    ),
    (
        r"CUDNN_STATUS_(?:\w*ARCH_MISMATCH|EXECUTION_FAILED)|No algorithm worked",
        "If the GPU is a V100 or older, it needs cuDNN 9.10 or older, which the `cuda` extra "
        "installs.",
    ),
)


def error_text(error: BaseException) -> str:
    """Return an exception's class name and message, as text for the functions in this module."""
    return f"{type(error).__name__}: {error}"


def is_out_of_memory(text: str) -> bool:
    """Return whether an error says that a GPU, or the host, ran out of memory."""
    return _OUT_OF_MEMORY.search(text) is not None


def is_gpu_taken(text: str) -> bool:
    """Return whether an error says that the GPU is in exclusive mode and is already in use."""
    return _TAKEN.search(text) is not None


def is_device_error(text: str) -> bool:
    """Return whether an error is caused by a GPU or its libraries, or by a lack of memory."""
    return is_out_of_memory(text) or is_gpu_taken(text) or _DEVICE_ERROR.search(text) is not None


def remedy(text: str) -> str:
    """Return advice on an error, or an empty string if no advice is known."""
    sentences = []
    for pattern, advice in _REMEDIES:
        if re.search(pattern, text):
            sentences.append(advice)
            break
    folder = _find_other_cuda() if _LIBRARY_ERROR.search(text) else None
    if folder:
        sentences.append(
            f"LD_LIBRARY_PATH has CUDA libraries in {folder}, which are loaded instead of those "
            "that pip installed. Try without that folder, or without `module load cuda`."
        )
    return " ".join(sentences)


def _find_other_cuda() -> str | None:
    """Return the first folder in LD_LIBRARY_PATH with CUDA libraries that pip did not install."""
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if not folder or "site-packages" in folder:
            continue
        for pattern in _CUDA_LIBRARY_FILES:
            if any(Path(folder).glob(pattern)):
                return folder
    return None
