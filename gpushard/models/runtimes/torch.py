"""Run networks on PyTorch.

A map has the axes (rows, channels, 1, positions), and is stored with its channels last in memory.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor
from torch.nn import functional

from gpushard.models.runtimes import NoGpuError, has_gpu
from gpushard.models.runtimes.operations import (
    POOL_WIDTH,
    Compiled,
    Conv,
    Floats,
    Lstm,
    Network,
    fuse,
    padding,
)

# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def device() -> str:
    """Return PyTorch's name for the worker's device. An AMD GPU is also called "cuda"."""
    return "cuda" if has_gpu() else "cpu"


def start(precision: str) -> None:
    """Set the precision, and check that PyTorch can use the worker's GPU."""
    # Always set these, because PyTorch uses TF32 for convolutions by default.
    allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    if not has_gpu():
        _keep_freed_memory()
        return
    if not torch.backends.cuda.is_built():
        raise NoGpuError(
            "PyTorch sees no GPU. This build has no GPU support, so install another build"
        )
    try:
        torch.cuda.init()  # Unlike is_available(), this call reports the cause of a failure.
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise NoGpuError(f"PyTorch sees no GPU. {cause}") from error


def _keep_freed_memory() -> None:
    """Make malloc keep freed memory for reuse, instead of returning it to the system.

    PyTorch has no memory pool on the CPU, and the page faults of fresh memory can halve its speed.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The highest value that glibc accepts.
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def compile(network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
    """Return a function that runs the network eagerly."""
    dtype = dtype_for(precision)
    return compile_function(partial(network, TorchOperations(dtype)), dtype)


def dtype_for(precision: str) -> torch.dtype:
    """Return the type in which to compute for a value of --precision."""
    return getattr(torch, "float32" if precision == "tf32" else precision)


def compile_function(function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Compiled:
    """Return a function that applies `function` to each batch, on the worker's device."""
    # Tuning cuDNN pays off, because every batch on a GPU has the same shape.
    torch.backends.cudnn.benchmark = True
    transfers = Transfers()

    def launch(batch: Floats) -> Callable[[], Floats]:
        with torch.inference_mode():
            output = transfers.download(function(transfers.upload(batch).to(dtype)))
        return partial(np.asarray, output)

    return launch


class Transfers:
    """The copies between NumPy and the worker's device. On a GPU, they overlap with computing.

    The uploads use a separate stream. A copy can overlap only if the host memory is pinned. PyTorch
    caches pinned buffers, and reuses a buffer only after its copy has finished.
    """

    def __init__(self) -> None:
        self._upload_stream = torch.cuda.Stream() if has_gpu() else None

    def upload(self, array: np.ndarray) -> Tensor:
        """Start copying an array. The tensor is ready for any operation that is launched later."""
        if self._upload_stream is None:
            # PyTorch can share memory only with a writable array.
            return torch.from_numpy(np.require(array, requirements=["C", "W"]))
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
        pinned.numpy()[...] = array
        compute_stream = torch.cuda.current_stream()
        with torch.cuda.stream(self._upload_stream):
            tensor = pinned.to(device(), non_blocking=True)
        compute_stream.wait_stream(self._upload_stream)
        # Without this, the next copy could reuse the tensor's memory while it is still being read.
        tensor.record_stream(compute_stream)
        return tensor

    def download(self, tensor: Tensor) -> ArrayLike:
        """Start copying a tensor. Converting the result with `np.asarray` waits for the copy."""
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
            tensor = tensor.float()
        if self._upload_stream is None:
            array: np.ndarray = tensor.numpy(force=True)
            return array
        return _Download(tensor)


class _Download:
    """An array that is being copied from the GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self._pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._pinned.copy_(tensor, non_blocking=True)
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record(torch.cuda.current_stream())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:  # noqa: FBT001
        self._copied.synchronize()
        return np.array(self._pinned.numpy(), dtype)


class TorchOperations:
    """An implementation of `Operations` that runs eagerly.

    Weights are moved to the device when they are first used, and are then cached by name.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        # PyTorch does not pack an LSTM's weights for cuDNN in bfloat16, and so would copy them in
        # every call. float16 is as fast, and more exact.
        self._lstm_dtype = torch.float16 if dtype == torch.bfloat16 and has_gpu() else dtype
        self._conv_weights: dict[str, tuple[Tensor, Tensor]] = {}
        self._fused_convs: dict[str, Conv] = {}
        self._matrices: dict[str, Tensor] = {}
        self._lstms: dict[str, torch.nn.LSTM] = {}

    def as_map(self, signals: Tensor) -> Tensor:
        return signals[:, None, None, :]

    def convolve(self, x: Tensor, conv: Conv, stride: int) -> Tensor:
        if conv.name not in self._conv_weights:
            # PyTorch expects the axes (output channels, input channels, 1, width).
            kernel = self._to_device(conv.kernel.transpose(2, 1, 0)[:, :, None])
            kernel = kernel.contiguous(memory_format=torch.channels_last)
            self._conv_weights[conv.name] = (kernel, self._to_device(conv.bias))
        kernel, bias = self._conv_weights[conv.name]
        x, margin = _pad_far_end(x, len(conv.kernel), stride, 0.0)
        return functional.conv2d(x, kernel, bias, (1, stride), (0, margin))

    def branch(self, x: Tensor, convs: Sequence[Conv]) -> Sequence[Tensor]:
        key = convs[0].name
        if key not in self._fused_convs:
            self._fused_convs[key] = fuse(convs)
        all_channels = self.relu(self.convolve(x, self._fused_convs[key], 1))
        parts = all_channels.split([len(conv.bias) for conv in convs], dim=1)
        return [part.contiguous(memory_format=torch.channels_last) for part in parts]

    def relu(self, x: Tensor) -> Tensor:
        return x.relu_()

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def pool(self, x: Tensor, stride: int) -> Tensor:
        x, margin = _pad_far_end(x, POOL_WIDTH, stride, -torch.inf)
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.max_pool2d(x, (1, POOL_WIDTH), (1, stride), (0, margin))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors), dim=1)

    def flatten(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)

    def project(self, x: Tensor, name: str, matrix: Floats) -> Tensor:
        if name not in self._matrices:
            self._matrices[name] = torch.tensor(matrix, device=device())
        return x.float() @ self._matrices[name]

    def lstm(self, steps: Tensor, layers: Sequence[Lstm], *, reverse: bool) -> Tensor:
        key = layers[0].name
        if key not in self._lstms:
            self._lstms[key] = self._build_lstm(layers)
        if self._lstm_dtype != self._dtype:
            limit = torch.finfo(self._lstm_dtype).max
            steps = steps.float().clamp(-limit, limit).to(self._lstm_dtype)
        if reverse:
            steps = steps.flip(1)
        _, (final_outputs, _) = self._lstms[key](steps)  # One final output for each layer.
        return final_outputs[-1]

    def _build_lstm(self, layers: Sequence[Lstm]) -> torch.nn.LSTM:
        """Build one module for a stack of layers. On a GPU, PyTorch runs the module with cuDNN."""
        module = torch.nn.LSTM(len(layers[0].input), layers[0].units, len(layers), batch_first=True)
        for parameters, layer in zip(module.all_weights, layers, strict=True):
            kernel, recurrent, bias = layer.with_gate_order("ifco")
            recurrent_bias = 0 * bias  # PyTorch has a second bias, which is not needed.
            arrays = (kernel.T, recurrent.T, bias, recurrent_bias)
            for parameter, array in zip(parameters, arrays, strict=True):
                parameter.copy_(torch.tensor(array))
        return module.to(device(), self._lstm_dtype).eval()

    def _to_device(self, array: Floats) -> Tensor:
        return torch.tensor(array).to(device(), self._dtype)


def _pad_far_end(x: Tensor, width: int, stride: int, value: float) -> tuple[Tensor, int]:
    """Prepare a map for "SAME" padding, given that PyTorch pads both ends equally.

    "SAME" can need more padding at the far end than at the near end. Return the map with that
    extra padding added, and the amount that PyTorch should then add at each end.
    """
    before, after = padding(x.shape[-1], width, stride)
    if after != before:
        x = functional.pad(x, (0, after - before), value=value)
    return x, before
