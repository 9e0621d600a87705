"""The table of runtimes. A new runtime needs a module and a row."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from gpushard.base import AttemptError, UsageError, extras
from gpushard.models.runtimes import NoGpuError, has_gpu

if TYPE_CHECKING:
    from gpushard.models.runtimes.operations import Compiled, Network, Operations, Tensor

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
# A long error message is shortened to this many characters from its start and its end.
_ERROR_HEAD_LENGTH = 150
_ERROR_TAIL_LENGTH = 350


class RuntimeModule(Protocol):
    """The functions that the module of a runtime must define."""

    def start(self, precision: str) -> None:
        """Set the precision. Raise NoGpuError if the runtime cannot see the worker's GPU."""

    def compile(self, network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
        """Prepare a network to run on the worker's device. Each input row has this `shape`."""


@dataclass(frozen=True)
class Runtime:
    """One row of the table of runtimes."""

    #: The value of --runtime.
    name: str
    #: The runtime's name in messages.
    title: str
    #: The Python packages that the runtime needs.
    libraries: tuple[str, ...]
    #: The extra of gpushard that installs those packages, or None if gpushard always installs them.
    extra: str | None
    #: Imports and returns the runtime's module.
    module: Callable[[], RuntimeModule]
    #: The runtime's rank by measured speed on a CPU, with 1 for the fastest.
    cpu_rank: int
    #: The runtime's rank on a GPU, judged from the features that docs/gpus.md lists for it.
    gpu_rank: int
    #: The runtime's own phrases for running out of memory. `faults` has the common phrases.
    out_of_memory: tuple[str, ...]
    precisions: tuple[str, ...] = PRECISIONS
    #: The batch size that makes the best use of a CPU's cache for an LSTM.
    cpu_lstm_batch_size: int = 256
    #: The batch size that makes the best use of a CPU's cache for convolutions.
    cpu_conv_batch_size: int = 32
    #: Whether the runtime compiles again for each new shape, even on a CPU. If so, padding a
    #: short batch saves time.
    compiles_each_shape: bool = False

    def is_installed(self) -> bool:
        """Return whether the runtime's packages are installed, without importing them."""
        return not extras.missing(*self.libraries)


def _tensorflow() -> RuntimeModule:
    from gpushard.models.runtimes import tensorflow

    return tensorflow


def _onnx() -> RuntimeModule:
    from gpushard.models.runtimes import onnx

    return onnx


def _torch() -> RuntimeModule:
    from gpushard.models.runtimes import torch

    return torch


TENSORFLOW = Runtime(
    name="tensorflow",
    title="TensorFlow",
    libraries=("tensorflow",),
    extra=None,
    module=_tensorflow,
    cpu_rank=2,
    gpu_rank=3,
    out_of_memory=(
        "Dst tensor is not initialized",
        "Failed to call DoRnnForward",
        "Failed to call ThenRnnForward",
        "failed to allocate memory",
    ),
    compiles_each_shape=True,
)
ONNX = Runtime(
    name="onnx",
    title="ONNX Runtime",
    libraries=("onnxruntime", "onnx"),
    extra="onnx",
    module=_onnx,
    cpu_rank=1,
    gpu_rank=2,
    out_of_memory=("Failed to allocate memory", "is smaller than requested bytes"),
    precisions=("float32", "tf32", "float16"),
    cpu_lstm_batch_size=24,
    cpu_conv_batch_size=16,
)
TORCH = Runtime(
    name="torch",
    title="PyTorch",
    libraries=("torch",),
    extra="torch",
    module=_torch,
    cpu_rank=3,
    gpu_rank=1,
    out_of_memory=(
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        # PyTorch skips each cuDNN algorithm that lacks memory. If none is left, it says:
        "was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm",
    ),
)
RUNTIMES = (TENSORFLOW, ONNX, TORCH)


def start(runtime: Runtime, precision: str | None) -> None:
    """Import the runtime in a worker, and check that the runtime can see the worker's device."""
    extras.require(runtime.extra, *runtime.libraries)
    runtime.module().start(precision or "float32")


def choose(name: str | None, precision: str) -> Runtime:
    """Start the named runtime, or else the fastest runtime that works on the worker's device."""
    candidates = [
        runtime
        for runtime in RUNTIMES
        if name in (None, runtime.name) and precision in runtime.precisions
    ]
    if not candidates:
        raise UsageError(f"--runtime {name} cannot compute in --precision {precision}.")
    candidates.sort(key=lambda runtime: runtime.gpu_rank if has_gpu() else runtime.cpu_rank)
    installed = [runtime for runtime in candidates if runtime.is_installed()]
    if not installed:
        extras.require(candidates[0].extra, *candidates[0].libraries)  # This raises.
    faults = []
    for runtime in installed:
        fault = find_fault(runtime, precision)
        if fault is None:
            return runtime
        print(fault, file=sys.stderr)
        faults.append(fault)
    if has_gpu():
        raise no_gpu_error(faults)
    raise UsageError(". ".join(faults) + ".")


def find_fault(runtime: Runtime, precision: str) -> str | None:
    """Start a runtime and test it. Return the reason if the test fails, and otherwise None.

    The test is a small convolution. A runtime may list a GPU that it has no kernels for, and fail
    only at the first convolution.
    """
    import numpy as np

    from gpushard.models.runtimes.operations import Conv

    length = 4
    channels = 8
    conv = Conv("trial", np.ones((3, 1, channels), np.float32), np.ones(channels, np.float32))
    # Each position gives the bias plus three ones, or plus two ones at either end.
    expected_sum = channels * (3 + 4 + 4 + 3)

    def convolve_and_sum(ops: Operations, x: Tensor) -> Tensor:
        features = ops.flatten(ops.convolve(ops.as_map(x), conv, 1))
        return ops.project(features, "sum", np.ones((length * channels, 1), np.float32))

    try:
        module = runtime.module()
        module.start(precision)
        launch = module.compile(convolve_and_sum, (length,), precision)
        wait = launch(np.ones((2, length), np.float32))
        sums = wait()
    except NoGpuError as error:
        return str(error)
    except Exception as error:
        return f"{runtime.title} fails with {_summarise(error)}"
    return None if (sums == expected_sum).all() else f"{runtime.title} gives a wrong sum"


def _summarise(error: Exception) -> str:
    """Describe an exception on one line, leaving out the middle of a long message."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
    if len(text) < _ERROR_HEAD_LENGTH + _ERROR_TAIL_LENGTH:
        return text
    return f"{text[:_ERROR_HEAD_LENGTH]} ... {text[-_ERROR_TAIL_LENGTH:]}"


def no_gpu_error(faults: list[str]) -> AttemptError:
    """Return the error for a worker that cannot use its GPU, given each runtime's reason."""
    return AttemptError(
        f"the worker cannot use CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}. "
        f"{'. '.join(faults)}. `gpushard gpus --check` tries each GPU. To run without a GPU, use "
        "--cpu N"
    )
