"""The signal branch of deepsignal's network, arranged for a GPU under PyTorch.

This computes the same as `network.signal_branch`, with fewer kernels and less memory traffic:
- A convolution of width 1 is a matrix product, whose kernel also adds the bias.
- A ReLU also does any copy that follows it, such as the copy into the block's output.
- A pool computes no indices.

A map has the axes (rows, positions, channels).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from gpushard.models.deepsignal.weights import BLOCKS, CHANNELS, POOLED_AFTER, Weights
from gpushard.models.runtimes import torch as runtime
from gpushard.models.runtimes.operations import POOL_WIDTH, Conv, fuse, padding

#: The three convolutions of a block that are followed by a wider convolution.
_REDUCING = ("narrow1", "wide1", "chain1")


@dataclass(frozen=True)
class _Layer:
    """A convolution on the device. For width 1, the kernel is a matrix."""

    kernel: Tensor
    bias: Tensor


@dataclass(frozen=True)
class _Block:
    #: All convolutions of the block's input: plain, stem, and then those of `_REDUCING`.
    first: _Layer
    pooled: _Layer
    narrow: _Layer
    wide: _Layer
    chain: _Layer
    #: The chain's last convolution. Its bias has been added to that of the stem.
    chain_end: Tensor


class SignalBranch:
    """The signal branch as a function of a tensor of signals."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._entry = [self._layer(weights.conv(f"entry{number}")) for number in (1, 2, 3)]
        self._blocks = [self._block(weights, f"block{number}") for number in range(1, BLOCKS + 1)]
        head = weights.head[-weights.variant.positions * CHANNELS :]
        self._head = torch.tensor(head).to(runtime.device())

    def __call__(self, signals: Tensor) -> Tensor:
        """Return the branch's part of the logits."""
        first, second, third = self._entry
        x = _convolve(signals[:, :, None], first.kernel, first.bias, stride=2).relu_()
        x = _multiply(_pool_and_halve(x), second).relu_()
        x = _convolve(x, third.kernel, third.bias).relu_()
        for number, block in enumerate(self._blocks, 1):
            x = _inception_block(x, block)
            if number in POOLED_AFTER:
                x = _pool_and_halve(x)
        return x.flatten(1).float() @ self._head

    def _block(self, weights: Weights, name: str) -> _Block:
        def conv(part: str) -> Conv:
            return weights.conv(f"{name}.{part}")

        stem = replace(conv("stem"), bias=conv("stem").bias + conv("chain3").bias)
        return _Block(
            first=self._layer(fuse([conv("plain"), stem, *map(conv, _REDUCING)])),
            pooled=self._layer(conv("pooled")),
            narrow=self._layer(conv("narrow2")),
            wide=self._layer(conv("wide2")),
            chain=self._layer(conv("chain2")),
            chain_end=self._layer(conv("chain3")).kernel,
        )

    def _layer(self, conv: Conv) -> _Layer:
        bias = torch.tensor(conv.bias).to(runtime.device(), self._dtype)
        if len(conv.kernel) == 1:
            return _Layer(torch.tensor(conv.kernel[0]).to(runtime.device(), self._dtype), bias)
        # PyTorch expects the axes (output channels, input channels, 1, width).
        kernel = torch.tensor(conv.kernel.transpose(2, 1, 0)[:, :, None])
        kernel = kernel.to(runtime.device(), self._dtype)
        return _Layer(kernel.contiguous(memory_format=torch.channels_last), bias)


def _inception_block(x: Tensor, block: _Block) -> Tensor:
    rows, positions, _ = x.shape
    width = len(block.pooled.bias)  # Each of the five paths gives this many channels.
    first = _multiply(x, block.first)
    plain = first[..., :width]
    residual = first[..., width : 2 * width]
    # One kernel applies the ReLU, and makes the inputs of the wider convolutions contiguous.
    interleaved = first[..., 2 * width :].unflatten(2, (len(_REDUCING), -1)).movedim(2, 0)
    narrow, wide, chain = torch.clamp_min(interleaved, 0, out=x.new_empty(interleaved.shape))

    chain = _convolve(chain, block.chain.kernel, block.chain.bias).relu_()
    residual.view(rows * positions, width).addmm_(chain.flatten(0, 1), block.chain_end)

    output = x.new_empty((rows, positions, 5 * width))
    pooled_out, plain_out, narrow_out, wide_out, residual_out = output.split(width, dim=2)
    torch.clamp_min(_multiply(_pool(x), block.pooled), 0, out=pooled_out)
    torch.clamp_min(plain, 0, out=plain_out)
    torch.add(_convolve(narrow, block.narrow.kernel), block.narrow.bias, out=narrow_out)
    torch.add(_convolve(wide, block.wide.kernel), block.wide.bias, out=wide_out)
    output[..., 2 * width : 4 * width].relu_()  # This covers `narrow_out` and `wide_out`.
    torch.clamp_min(residual, 0, out=residual_out)
    return output


def _multiply(x: Tensor, layer: _Layer) -> Tensor:
    """Apply a convolution of width 1, and its bias."""
    return torch.addmm(layer.bias, x.flatten(0, 1), layer.kernel).unflatten(0, x.shape[:2])


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
    before, after = padding(x.shape[1], kernel.shape[-1], stride)
    if after != before:
        x = functional.pad(x, (0, 0, 0, after - before))
    channels_last = x[:, None].permute(0, 3, 1, 2)
    convolved = functional.conv2d(channels_last, kernel, bias, (1, stride), (0, before))
    return convolved.permute(0, 2, 3, 1)[:, 0]


def _pool(x: Tensor) -> Tensor:
    """Take the maximum of each position and its two neighbours."""
    positions = x.shape[1]
    if positions < POOL_WIDTH:
        return x.amax(1, keepdim=True).expand_as(x)
    pooled = torch.empty_like(x)
    torch.amax(x.unfold(1, POOL_WIDTH, 1), -1, out=pooled[:, 1:-1])
    # The first and the last position have only one neighbour.
    torch.amax(x.unfold(1, 2, positions - 2), -1, out=pooled[:, :: positions - 1])
    return pooled


def _pool_and_halve(x: Tensor) -> Tensor:
    """Take the maximum of three positions at every second position."""
    positions = x.shape[1]
    before, after = padding(positions, POOL_WIDTH, 2)
    if positions < 2 * POOL_WIDTH:  # The input follows a ReLU, so zeros are harmless padding.
        return functional.pad(x, (0, 0, before, after)).unfold(1, POOL_WIDTH, 2).amax(-1)
    pooled = x.new_empty((len(x), (positions + 1) // 2, x.shape[2]))
    torch.amax(x[:, before:].unfold(1, POOL_WIDTH, 2), -1, out=pooled[:, before:-1])
    # The last window reaches one position beyond the end. So may the first window.
    torch.amax(x[:, -2:], 1, out=pooled[:, -1])
    if before:
        torch.amax(x[:, :2], 1, out=pooled[:, 0])
    return pooled
