"""Fold a checkpoint's variables into the fewest products that give the same result. NumPy only."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Read = Callable[[str], Floats]

BASES = "ACGTN"
UNITS = 256
CHANNELS = 240
SIGNALS_PER_POSITION = 16
_BLOCKS = 11
_EPSILON = 0.001
_AVERAGE_WIDTH = 7


@dataclass(frozen=True)
class Conv:
    kernel: Floats  # width, in, out
    bias: Floats


@dataclass(frozen=True)
class Block:
    pooled: Conv
    parallel: Conv  # the width-1 convolutions that begin branches 2 to 5, side by side
    widths: list[int]  # and how many channels each has
    narrow: Conv
    wide: Conv
    stem: Conv
    chain: tuple[Conv, Conv]


@dataclass(frozen=True)
class Lstm:
    """The gates are in the order input, candidate, forget, output."""

    input: Floats
    recurrent: Floats
    bias: Floats


@dataclass(frozen=True)
class Variant:
    sequence: bool
    bases: bool
    positions: int  # of the signal branch's output; 0 without that branch


@dataclass(frozen=True)
class Weights:
    variant: Variant
    stacks: Sequence[Sequence[Lstm]]  # forwards, then backwards
    entry: Sequence[Conv]
    blocks: Sequence[Block]
    head: Floats  # the joined branches to two logits


def variant_of(shapes: Mapping[str, Sequence[int]]) -> Variant | None:
    """None if these are not the variables of deepsignal 0.1.7 or later."""
    if "dense/kernel" not in shapes or "modelsignalmconv_layer1/conv/kernel" not in shapes:
        return None
    first = shapes.get(_cell("fw", 0) + "kernel")
    positions, rest = divmod(shapes["dense/kernel"][0] - (2 * UNITS if first else 0), CHANNELS)
    if rest or positions < 0:
        return None
    return Variant(bool(first), bool(first and first[0] != UNITS + 3), positions)


def fold(read: Read, variant: Variant) -> Weights:
    directions = ("fw", "bw") if variant.sequence else ()
    stacks = [[_lstm(read, way, layer, variant.bases) for layer in range(3)] for way in directions]
    entry, blocks = [], []
    if variant.positions:
        entry = [_conv(read, f"modelsignalmconv_layer{n}", "conv", "bn") for n in (1, 2, 3)]
        blocks = [_block(read, number) for number in range(1, _BLOCKS + 1)]
    return Weights(variant, stacks, entry, blocks, _head(read, variant))


def _cell(direction: str, layer: int) -> str:
    return f"modelem/{direction}/multi_rnn_cell/cell_{layer}/lstm_cell/"


def _lstm(read: Read, direction: str, layer: int, bases: bool) -> Lstm:
    kernel, bias = (read(_cell(direction, layer) + name) for name in ("kernel", "bias"))
    inputs = kernel[:-UNITS]
    if layer == 0 and bases:  # the embedding's product is tabulated, for a one-hot base
        table = read("modelembedding")[: len(BASES)].astype(np.float64) @ inputs[:-3]
        inputs = np.concatenate([table.astype(np.float32), inputs[-3:]])
    forget = np.repeat(np.array([0, 0, 1, 0], np.float32), UNITS)
    return Lstm(inputs, kernel[-UNITS:], bias + forget)


def _conv(read: Read, scope: str, conv: str, norm: str) -> Conv:
    gamma, beta, mean, variance = (
        read(f"{scope}/{norm}/{name}").astype(np.float64)
        for name in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    scale = gamma / np.sqrt(variance + _EPSILON)
    kernel = read(f"{scope}/{conv}/kernel")[0] * scale
    return Conv(kernel.astype(np.float32), (beta - mean * scale).astype(np.float32))


def _block(read: Read, number: int) -> Block:
    def conv(branch: str, name: str, norm: str) -> Conv:
        scope = f"modelsignalmincp_layer{number}/modelsignalm{number}branch{branch}"
        return _conv(read, scope, name, norm)

    residual = "5_residual_1x3"
    firsts = [
        conv("2_1x1", "conv0b_1x1", "bn"),
        conv("3_1x3", "conv0c_1x1", "bn1"),
        conv("4_1x5", "conv0d_1x1", "bn1"),
        conv(residual, "conv0e_1x1", "bn1"),
    ]
    return Block(
        pooled=conv("1_maxpooling", "conv1a_1x1", "bn"),
        parallel=Conv(
            np.concatenate([first.kernel for first in firsts], axis=2),
            np.concatenate([first.bias for first in firsts]),
        ),
        widths=[len(first.bias) for first in firsts],
        narrow=conv("3_1x3", "conv1c_1x3", "bn2"),
        wide=conv("4_1x5", "conv1d_1x5", "bn2"),
        stem=conv(residual, "convstem_1x1", "bn0"),
        chain=(conv(residual, "conv1e_1x3", "bn2"), conv(residual, "conv2e_1x1", "bn3")),
    )


def _head(read: Read, variant: Variant) -> Floats:
    """Both dense layers and the average-pool are linear, so together they are one matrix."""
    hidden, last = read("dense/kernel"), read("dense_1/kernel").astype(np.float64)
    # A few rows at a time: in float64 the whole would take 290 MB.
    head = np.concatenate([hidden[at : at + 256] @ last for at in range(0, len(hidden), 256)])
    if variant.positions:
        places = np.arange(variant.positions)
        window = np.abs(places[:, None] - places) <= _AVERAGE_WIDTH // 2
        average = window / window.sum(axis=1, keepdims=True)
        signal = head[-variant.positions * CHANNELS :]
        signal[:] = (average.T @ signal.reshape(variant.positions, -1)).reshape(-1, 2)
    return head.astype(np.float32)
