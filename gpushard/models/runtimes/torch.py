"""The PyTorch runtime. Its maps have a height of 1, and their channels last in memory."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from gpushard.models.runtimes import NoGpuError, has_gpu
from gpushard.models.runtimes.operations import (
    POOL_WIDTH,
    Compiled,
    Conv,
    Floats,
    Lstm,
    Network,
    Tensor,
    padding,
    side_by_side,
)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def device() -> str:
    """PyTorch calls AMD's cards by this name too."""
    return "cuda" if has_gpu() else "cpu"


def start(precision: str) -> None:
    # PyTorch's own default is TF32 for convolutions.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    if not has_gpu():
        _keep_freed_memory()
        return
    if not torch.backends.cuda.is_built():
        raise NoGpuError("PyTorch sees no GPU. This build has no GPU support, so install another")
    try:
        torch.cuda.init()  # which gives the cause, as is_available() does not
    except RuntimeError as error:
        raise NoGpuError(
            f"PyTorch sees no GPU. {str(error).splitlines()[0].rstrip('.')}"
        ) from error


def _keep_freed_memory() -> None:
    """On the CPU PyTorch has no pool of its own, and faulting in new pages can halve its rate."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def compile(network: Network, shape: tuple[int, ...], precision: str) -> Compiled:
    torch.backends.cudnn.benchmark = True  # on a GPU every batch has the same shape
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    operations = TorchOperations(dtype)

    def forward(x: Tensor) -> Tensor:
        with torch.inference_mode():
            return network(operations, x.to(dtype))

    return overlapped(forward) if has_gpu() else lambda batch: forward(torch.tensor(batch)).numpy


def overlapped(forward: Callable[[Tensor], Tensor]) -> Compiled:
    """Copy each batch to the GPU on a stream of its own, while the one before it is computed.

    A copy overlaps only if the host's side of it is pinned. PyTorch keeps pinned buffers for reuse,
    and hands one out again only when its copy is over.
    """
    copying = torch.cuda.Stream()

    def launch(batch: Floats) -> Callable[[], Floats]:
        computing = torch.cuda.current_stream()
        staged = torch.empty(batch.shape, dtype=torch.float32, pin_memory=True)
        staged.numpy()[:] = batch
        with torch.cuda.stream(copying):
            x = staged.to(device(), non_blocking=True)
        computing.wait_stream(copying)
        x.record_stream(computing)  # or its memory could go to the next copy while still in use
        y = forward(x)
        result = torch.empty(y.shape, dtype=y.dtype, pin_memory=True)
        result.copy_(y, non_blocking=True)
        arrived = torch.cuda.Event(blocking=True)
        arrived.record(computing)

        def wait() -> Floats:
            arrived.synchronize()
            values: Floats = result.numpy().copy()
            return values

        return wait

    return launch


class TorchOperations:
    """Operations run as they are called. Weights move to the device at their first use."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        self._loaded: dict[str, Any] = {}
        self._joined: dict[str, Conv] = {}

    def as_map(self, signals: Tensor) -> Tensor:
        return signals[:, None, None, :]

    def convolve(self, x: Tensor, conv: Conv, stride: int) -> Tensor:
        if conv.name not in self._loaded:
            kernel = self._tensor(conv.kernel.transpose(2, 1, 0)[:, :, None])
            kernel = kernel.contiguous(memory_format=torch.channels_last)
            self._loaded[conv.name] = kernel, self._tensor(conv.bias)
        x, margin = _padded(x, len(conv.kernel), stride, 0.0)
        return functional.conv2d(x, *self._loaded[conv.name], (1, stride), (0, margin))

    def branch(self, x: Tensor, convs: Sequence[Conv]) -> Sequence[Tensor]:
        if convs[0].name not in self._joined:
            self._joined[convs[0].name] = side_by_side(convs)
        joined = self.relu(self.convolve(x, self._joined[convs[0].name], 1))
        parts = joined.split([len(conv.bias) for conv in convs], dim=1)
        return [part.contiguous(memory_format=torch.channels_last) for part in parts]

    def relu(self, x: Tensor) -> Tensor:
        return x.relu_()

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def pool(self, x: Tensor, stride: int) -> Tensor:
        x, margin = _padded(x, POOL_WIDTH, stride, -torch.inf)
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.max_pool2d(x, (1, POOL_WIDTH), (1, stride), (0, margin))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors), dim=1)

    def flatten(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)

    def project(self, x: Tensor, name: str, matrix: Floats) -> Tensor:
        if name not in self._loaded:
            self._loaded[name] = torch.tensor(matrix, device=device())
        return x.float() @ self._loaded[name]

    def lstm(self, steps: Tensor, layers: Sequence[Lstm], *, reverse: bool) -> Tensor:
        if layers[0].name not in self._loaded:
            self._loaded[layers[0].name] = self._stack(layers)
        _, (last, _) = self._loaded[layers[0].name](steps.flip(1) if reverse else steps)
        return last[-1]

    def _stack(self, layers: Sequence[Lstm]) -> Any:
        """On a GPU, PyTorch hands this module to cuDNN."""
        stack = torch.nn.LSTM(len(layers[0].input), layers[0].units, len(layers), batch_first=True)
        for targets, layer in zip(stack.all_weights, layers, strict=True):
            kernel, recurrent, bias = layer.reordered("ifco")
            for target, array in zip(targets, (kernel.T, recurrent.T, bias, 0 * bias), strict=True):
                target.copy_(torch.tensor(array))
        return stack.to(device(), self._dtype).eval()

    def _tensor(self, array: Floats) -> Tensor:
        return torch.tensor(array).to(device(), self._dtype)


def _padded(x: Tensor, width: int, stride: int, value: float) -> tuple[Tensor, int]:
    """PyTorch pads both ends alike, so any more at the far end is added here."""
    before, after = padding(x.shape[-1], width, stride)
    return (x if before == after else functional.pad(x, (0, after - before), value=value)), before
