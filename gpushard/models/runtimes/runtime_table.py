"""The table of runtimes. A new runtime is a module and a row here."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from gpushard.base import AttemptError, UsageError, extras
from gpushard.models.runtimes import NoGpuError, has_gpu

if TYPE_CHECKING:
    from gpushard.models.runtimes.operations import Compiled, Network

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


class RuntimeModule(Protocol):
    def start(self, precision: str) -> None:
        """Set the precision. Raise NoGpuError unless it sees the GPU that the worker was given."""

    def compile(self, network: "Network", shape: tuple[int, ...], precision: str) -> "Compiled":
        """`shape` is that of one row of the input."""


@dataclass(frozen=True)
class Runtime:
    name: str  # for --runtime
    title: str
    libraries: tuple[str, ...]
    extra: str | None  # that installs them, unless gpushard itself does
    module: Callable[[], RuntimeModule]
    cpu_rank: int  # the fastest has the lowest. On the CPU that is measured,
    gpu_rank: int  # and on a GPU it is judged by what docs/gpus.md lists for each.
    out_of_memory: tuple[str, ...]  # its words for that, beside those that all libraries use
    precisions: tuple[str, ...] = PRECISIONS
    # The rows at once that best use a CPU's cache: for an LSTM, and for convolutions.
    cpu_batches: tuple[int, int] = (256, 32)
    compiles_each_shape: bool = False  # even on the CPU, so that a short batch is better padded

    def is_installed(self) -> bool:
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
    "tensorflow",
    "TensorFlow",
    ("tensorflow",),
    None,
    _tensorflow,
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
    "onnx",
    "ONNX Runtime",
    ("onnxruntime", "onnx"),
    "onnx",
    _onnx,
    cpu_rank=1,
    gpu_rank=2,
    out_of_memory=("Failed to allocate memory", "is smaller than requested bytes"),
    precisions=("float32", "tf32", "float16"),
    cpu_batches=(24, 16),
)
TORCH = Runtime(
    "torch",
    "PyTorch",
    ("torch",),
    "torch",
    _torch,
    cpu_rank=3,
    gpu_rank=1,
    out_of_memory=(
        "DefaultCPUAllocator: can't allocate memory",
        "DefaultCPUAllocator: not enough memory",
        # PyTorch passes over each of cuDNN's ways for which there is no room, and then says:
        "was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm",
    ),
)
RUNTIMES = (TENSORFLOW, ONNX, TORCH)


def start(runtime: Runtime, precision: str | None) -> None:
    """Import the runtime in a worker, and make sure that it has the worker's device."""
    extras.require(runtime.extra, *runtime.libraries)
    runtime.module().start(precision or "float32")


def choose(name: str | None, precision: str) -> Runtime:
    """Start the runtime of that name, or else the fastest that works on the worker's device."""
    named = [runtime for runtime in RUNTIMES if name in (None, runtime.name)]
    able = [runtime for runtime in named if precision in runtime.precisions]
    if not able:
        raise UsageError(f"--runtime {name} cannot compute in --precision {precision}.")
    able.sort(key=lambda runtime: runtime.gpu_rank if has_gpu() else runtime.cpu_rank)
    installed = [runtime for runtime in able if runtime.is_installed()]
    if not installed:
        extras.require(able[0].extra, *able[0].libraries)
    faults = []
    for runtime in installed:
        if (fault := try_out(runtime, precision)) is None:
            return runtime
        print(fault, file=sys.stderr)
        faults.append(fault)
    raise no_gpu(faults) if has_gpu() else UsageError(". ".join(faults) + ".")


def try_out(runtime: Runtime, precision: str) -> str | None:
    """Start the runtime and run a small convolution. Returns why that failed, if it did.

    A runtime may list a card that it has no code for, and fail only at the first convolution.
    """
    import numpy as np

    from gpushard.models.runtimes.operations import Conv

    conv = Conv("trial", np.ones((3, 1, 8), np.float32), np.ones(8, np.float32))
    try:
        module = runtime.module()
        module.start(precision)
        compiled = module.compile(
            lambda ops, x: ops.project(
                ops.flatten(ops.convolve(ops.as_map(x), conv, 1)), "sum", np.ones((32, 1), "f4")
            ),
            (4,),
            precision,
        )
        sums = compiled(np.ones((2, 4), np.float32))()
    except NoGpuError as error:
        return str(error)
    except Exception as error:
        words = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        shown = words if len(words) < 500 else f"{words[:150]} ... {words[-350:]}"
        return f"{runtime.title} fails with {shown}"
    return None if (sums == 8 * (3 + 4 + 4 + 3)).all() else f"{runtime.title} gives a wrong sum"


def no_gpu(faults: list[str]) -> AttemptError:
    return AttemptError(
        f"the worker cannot use CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}. "
        f"{'. '.join(faults)}. `gpushard gpus --check` tries each GPU. To run without one, use "
        "--cpu N"
    )
