"""Fold a checkpoint's variables into the fewest products that give the same result. NumPy only."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpushard.models.runtimes.operations import Conv, Floats, Lstm

Read = Callable[[str], Floats]

BASES = "ACGTN"
UNITS = 256
CHANNELS = 240
SIGNALS_PER_POSITION = 16
BLOCKS = 11
LAYERS = 3
_EPSILON = 0.001
_AVERAGE_WIDTH = 7
#: A block's convolutions: our name, and the checkpoint's for its branch, itself and its batch norm.
_BLOCK = {
    "pooled": ("1_maxpooling", "conv1a_1x1", "bn"),
    "plain": ("2_1x1", "conv0b_1x1", "bn"),
    "narrow1": ("3_1x3", "conv0c_1x1", "bn1"),
    "narrow2": ("3_1x3", "conv1c_1x3", "bn2"),
    "wide1": ("4_1x5", "conv0d_1x1", "bn1"),
    "wide2": ("4_1x5", "conv1d_1x5", "bn2"),
    "stem": ("5_residual_1x3", "convstem_1x1", "bn0"),
    "chain1": ("5_residual_1x3", "conv0e_1x1", "bn1"),
    "chain2": ("5_residual_1x3", "conv1e_1x3", "bn2"),
    "chain3": ("5_residual_1x3", "conv2e_1x1", "bn3"),
}


@dataclass(frozen=True)
class Variant:
    sequence: bool
    bases: bool
    positions: int  # of the signal branch's output; 0 without that branch


@dataclass(frozen=True)
class Weights:
    checkpoint: str  # its name, which usually says what shape of rows it was trained on
    variant: Variant
    arrays: Mapping[str, Floats]

    def conv(self, name: str) -> Conv:
        return Conv(name, self.arrays[f"{name}.kernel"], self.arrays[f"{name}.bias"])

    def stack(self, direction: str) -> list[Lstm]:
        names = [f"{direction}{layer}" for layer in range(LAYERS)]
        parts = ("input", "recurrent", "bias")
        return [Lstm(name, *(self.arrays[f"{name}.{part}"] for part in parts)) for name in names]

    @property
    def head(self) -> Floats:
        """From the sequence branch's output, and then the signal branch's, to two logits."""
        return self.arrays["head"]


def variant_of(shapes: Mapping[str, Sequence[int]]) -> Variant | None:
    """None if these are not the variables of deepsignal 0.1.7 or later."""
    if "dense/kernel" not in shapes or "modelsignalmconv_layer1/conv/kernel" not in shapes:
        return None
    first = shapes.get(_cell("fw", 0) + "kernel")
    positions, rest = divmod(shapes["dense/kernel"][0] - (2 * UNITS if first else 0), CHANNELS)
    if rest or positions < 0:
        return None
    return Variant(bool(first), bool(first and first[0] != UNITS + 3), positions)


def fold(checkpoint: str, read: Read, variant: Variant) -> Weights:
    layers: list[Conv | Lstm] = [*_convs(read)] if variant.positions else []
    for direction in ("fw", "bw") if variant.sequence else ():
        layers += (_lstm(read, direction, layer, variant.bases) for layer in range(LAYERS))
    arrays = {
        f"{layer.name}.{part}": array
        for layer in layers
        for part, array in vars(layer).items()
        if part != "name"
    }
    return Weights(checkpoint, variant, arrays | {"head": _head(read, variant)})


def _cell(direction: str, layer: int) -> str:
    return f"modelem/{direction}/multi_rnn_cell/cell_{layer}/lstm_cell/"


def _lstm(read: Read, direction: str, layer: int, bases: bool) -> Lstm:
    kernel, bias = (read(_cell(direction, layer) + name) for name in ("kernel", "bias"))
    inputs = kernel[:-UNITS]
    if layer == 0 and bases:  # the embedding's product is tabulated, for a one-hot base
        table = read("modelembedding")[: len(BASES)].astype(np.float64) @ inputs[:-3]
        inputs = np.concatenate([table.astype(np.float32), inputs[-3:]])
    forget = np.repeat(np.array([0, 0, 1, 0], np.float32), UNITS)
    return Lstm(f"{direction}{layer}", inputs, kernel[-UNITS:], bias + forget)


def _convs(read: Read) -> Iterator[Conv]:
    for n in (1, 2, 3):
        yield _conv(read, f"entry{n}", f"modelsignalmconv_layer{n}", "conv", "bn")
    for n in range(1, BLOCKS + 1):
        for name, (branch, conv, norm) in _BLOCK.items():
            scope = f"modelsignalmincp_layer{n}/modelsignalm{n}branch{branch}"
            yield _conv(read, f"block{n}.{name}", scope, conv, norm)


def _conv(read: Read, name: str, scope: str, conv: str, norm: str) -> Conv:
    gamma, beta, mean, variance = (
        read(f"{scope}/{norm}/{part}").astype(np.float64)
        for part in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    scale = gamma / np.sqrt(variance + _EPSILON)
    kernel = read(f"{scope}/{conv}/kernel")[0] * scale
    return Conv(name, kernel.astype(np.float32), (beta - mean * scale).astype(np.float32))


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
