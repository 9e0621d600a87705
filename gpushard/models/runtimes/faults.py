"""What the GPU libraries' errors mean. They share no exception class, so their words tell."""

import os
import re
from pathlib import Path

from gpushard.models.runtimes.runtime_table import RUNTIMES

_OUT_OF_MEMORY = re.compile(
    r"ResourceExhausted|RESOURCE_EXHAUSTED|OutOfMemory|OUT_OF_MEMORY|MemoryError|bad_alloc"
    r"|(?i:out of memory)|\bOOM\b|_ALLOC(?:ATION)?_FAILED|"
    + "|".join(re.escape(words) for runtime in RUNTIMES for words in runtime.out_of_memory)
)
_TAKEN = re.compile(
    r"busy or unavailable|CUDA_ERROR_DEVICE_UNAVAILABLE|cudaErrorDevicesUnavailable"
    r"|CUDA_ERROR_DEVICE_ALREADY_IN_USE|already in use by a different thread"
)
_CUDA_LIBRARIES = ("libcudnn.so*", "libcublas.so*", "libcudart.so*")
_ABOUT_LIBRARIES = re.compile(r"(?i:cudnn|cublas|libcu)|DNN library|sees no GPU")
_OF_DEVICE = re.compile(
    r"(?:CUDA|HIP|cuDNN|NCCL) (?:runtime )?(?:error|failure)|CUDA_ERROR_|(?:cuda|hip)Error"
    r"|ECC error|(?:CUBLAS|CUDNN|CUFFT|CUSOLVER|CUSPARSE)_|AcceleratorError"
    r"|no kernel image|DNN library"
)
#: The first row whose words are found gives the remedy.
_REMEDIES = (
    (
        _TAKEN.pattern,
        "The GPU is in exclusive mode, and another process holds it. nvidia-smi shows which.",
    ),
    (
        r"INVALID_PTX|NO_BINARY_FOR_GPU|no kernel image|NoKernelImage|UNSUPPORTED_PTX_VERSION",
        "This build has no code for the card. For the newest cards, use PyTorch (the `torch` "
        "extra). For a V100 or older, use a build for CUDA 12, as the `cuda` extra has.",
    ),
    (
        r"driver version is insufficient|InsufficientDriver|driver on your system is too old",
        "The NVIDIA driver is older than this build needs. Update it, or use a build for CUDA 12.",
    ),
    (
        r"SYSTEM_DRIVER_MISMATCH|driver / cuda driver combination|COMPAT_NOT_SUPPORTED",
        "The NVIDIA driver and its libraries differ in version. Restart the host.",
    ),
    (
        r"ECC_UNCORRECTABLE|uncorrectable ECC",
        "The card's memory is faulty. Leave the card out with --gpus, and report it.",
    ),
    (
        r"CUDNN_STATUS_(?:\w*ARCH_MISMATCH|EXECUTION_FAILED)|No algorithm worked",
        "If the card is a V100 or older, it needs cuDNN 9.10 or older, which the `cuda` extra "
        "installs.",
    ),
)


def is_out_of_memory(text: str) -> bool:
    return _OUT_OF_MEMORY.search(text) is not None


def is_taken(text: str) -> bool:
    """Whether the GPU admits one process, and has one."""
    return _TAKEN.search(text) is not None


def is_of_device(text: str) -> bool:
    """Whether the error comes from a GPU, its memory or its libraries, whatever the input was."""
    return is_out_of_memory(text) or is_taken(text) or _OF_DEVICE.search(text) is not None


def remedy(text: str) -> str:
    """What to do about an error with these words; nothing if that is not known."""
    found = [advice for words, advice in _REMEDIES if re.search(words, text)][:1]
    if _ABOUT_LIBRARIES.search(text) and (folder := _other_cuda()):
        found.append(
            f"LD_LIBRARY_PATH has CUDA libraries in {folder}, which outrank those that pip "
            "installed. Try without it, or without `module load cuda`."
        )
    return " ".join(found)


def _other_cuda() -> str | None:
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if "site-packages" not in folder and any(
            any(Path(folder).glob(name)) for name in _CUDA_LIBRARIES
        ):
            return folder
    return None
