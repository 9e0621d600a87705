"""Fold a deepsignal checkpoint into fewer, equivalent operations, using only NumPy.

Each batch norm is folded into its convolution, and the embedding is folded into the first LSTM
layer. The average pool and both dense layers become a single matrix.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpushard.models.runtimes.operations import Conv, Floats, Lstm

#: Returns the value of a checkpoint's variable, given the variable's name.
ReadVariable = Callable[[str], Floats]

#: The letters of a k-mer, in the order of their codes.
BASES = "ACGTN"
#: The features of each base: the mean, the standard deviation and the length of its signal.
EVENT_FEATURES = 3
#: The size of each LSTM layer's output.
UNITS = 256
#: The number of LSTM layers in each direction.
LAYERS = 3
#: The number of inception blocks in the signal branch.
BLOCKS = 11
#: The inception blocks, counted from 1, after which the signal's length is halved.
POOLED_AFTER = (3, 8)
#: The number of channels of the signal branch's output.
CHANNELS = 240
#: How many values of the signal are reduced to one position of that output.
SIGNALS_PER_POSITION = 16
BATCH_NORM_EPSILON = 0.001
AVERAGE_POOL_WIDTH = 7
# The names of variables in a checkpoint.
EMBEDDING = "modelembedding"
DENSE_KERNELS = ("dense/kernel", "dense_1/kernel")
#: The first dense layer is multiplied in parts of this many rows. All of it would take 290 MB in
#: float64.
_DENSE_ROWS_AT_ONCE = 256
#: The convolutions of an inception block. Each entry maps gpushard's name to three names in the
#: checkpoint: (path within the block, convolution, batch norm).
_BLOCK_CONVS = {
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
class ConvNames:
    """The names that one convolution has in a checkpoint."""

    kernel: str
    batch_norm: str  # The scope of gamma, beta, moving_mean and moving_variance.


def _conv_names() -> Iterator[tuple[str, ConvNames]]:
    for number in (1, 2, 3):
        scope = f"modelsignalmconv_layer{number}"
        yield f"entry{number}", ConvNames(f"{scope}/conv/kernel", f"{scope}/bn")
    for number in range(1, BLOCKS + 1):
        for name, (path, conv, batch_norm) in _BLOCK_CONVS.items():
            scope = f"modelsignalmincp_layer{number}/modelsignalm{number}branch{path}"
            names = ConvNames(f"{scope}/{conv}/kernel", f"{scope}/{batch_norm}")
            yield f"block{number}.{name}", names


#: Every convolution of the signal branch, by gpushard's name, such as "entry1" or "block3.stem".
CONVS = dict(_conv_names())


@dataclass(frozen=True)
class Variant:
    """The optional parts of the network that a checkpoint was trained with."""

    sequence: bool  # Whether the network has the sequence branch.
    bases: bool  # Whether that branch sees the bases themselves, as well as their events.
    positions: int  # The length of the signal branch's output, or 0 without that branch.


@dataclass(frozen=True)
class Weights:
    """The folded weights of a checkpoint."""

    checkpoint: str  # The checkpoint's name, which usually gives the shape of its training rows.
    variant: Variant
    arrays: Mapping[str, Floats]

    def conv(self, name: str) -> Conv:
        """Return a convolution, such as "entry1" or "block3.stem"."""
        return Conv(name, self.arrays[f"{name}.kernel"], self.arrays[f"{name}.bias"])

    def lstm_stack(self, direction: str) -> list[Lstm]:
        """Return the LSTM layers for one direction, "fw" or "bw"."""
        layers = []
        for number in range(LAYERS):
            name = f"{direction}{number}"
            arrays = (self.arrays[f"{name}.{part}"] for part in ("input", "recurrent", "bias"))
            layers.append(Lstm(name, *arrays))
        return layers

    @property
    def head(self) -> Floats:
        """The matrix that gives the two logits.

        The first rows multiply the output of the sequence branch. The remaining rows multiply the
        output of the signal branch.
        """
        return self.arrays["head"]


def detect_variant(shapes: Mapping[str, Sequence[int]]) -> Variant | None:
    """Work out a checkpoint's variant from the shapes of its variables.

    Return None if the checkpoint is not from deepsignal 0.1.7 or later.
    """
    if DENSE_KERNELS[0] not in shapes or CONVS["entry1"].kernel not in shapes:
        return None
    signal_features = shapes[DENSE_KERNELS[0]][0]
    has_sequence = False
    has_bases = False
    if lstm_shape := shapes.get(cell_scope("fw", 0) + "kernel"):
        has_sequence = True
        has_bases = lstm_shape[0] != UNITS + EVENT_FEATURES
        signal_features -= 2 * UNITS
    positions, remainder = divmod(signal_features, CHANNELS)
    if remainder or positions < 0:
        return None
    return Variant(has_sequence, has_bases, positions)


def fold(checkpoint: str, read: ReadVariable, variant: Variant) -> Weights:
    """Read a checkpoint's variables and fold them. `checkpoint` is the checkpoint's name."""
    arrays = {}
    if variant.positions:
        for name in CONVS:
            conv = _fold_conv(read, name)
            arrays[f"{conv.name}.kernel"] = conv.kernel
            arrays[f"{conv.name}.bias"] = conv.bias
    if variant.sequence:
        for direction in ("fw", "bw"):
            for layer in range(LAYERS):
                lstm = _fold_lstm(read, direction, layer, has_bases=variant.bases)
                arrays[f"{lstm.name}.input"] = lstm.input
                arrays[f"{lstm.name}.recurrent"] = lstm.recurrent
                arrays[f"{lstm.name}.bias"] = lstm.bias
    arrays["head"] = _fold_head(read, variant)
    return Weights(checkpoint, variant, arrays)


def cell_scope(direction: str, layer: int) -> str:
    """Return the start of the names of an LSTM layer's variables. `direction` is "fw" or "bw"."""
    return f"modelem/{direction}/multi_rnn_cell/cell_{layer}/lstm_cell/"


def _fold_lstm(read: ReadVariable, direction: str, layer: int, *, has_bases: bool) -> Lstm:
    scope = cell_scope(direction, layer)
    kernel = read(scope + "kernel")
    bias = read(scope + "bias")
    input_kernel = kernel[:-UNITS]
    recurrent_kernel = kernel[-UNITS:]
    if layer == 0 and has_bases:
        # Multiply the embedding by its part of the kernel, so that the layer takes one-hot bases.
        embedding = read(EMBEDDING)[: len(BASES)].astype(np.float64)
        base_kernel = (embedding @ input_kernel[:-EVENT_FEATURES]).astype(np.float32)
        input_kernel = np.concatenate([base_kernel, input_kernel[-EVENT_FEATURES:]])
    # TensorFlow's LSTM cell adds 1 to the forget gate, which is the third of the four gates.
    forget_bias = np.repeat(np.array([0, 0, 1, 0], np.float32), UNITS)
    return Lstm(f"{direction}{layer}", input_kernel, recurrent_kernel, bias + forget_bias)


def _fold_conv(read: ReadVariable, name: str) -> Conv:
    """Fold a convolution and its batch norm into one convolution."""
    gamma, beta, mean, variance = (
        read(f"{CONVS[name].batch_norm}/{part}").astype(np.float64)
        for part in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    scale = gamma / np.sqrt(variance + BATCH_NORM_EPSILON)
    kernel = read(CONVS[name].kernel)[0] * scale  # The stored kernel has a height of 1.
    bias = beta - mean * scale
    return Conv(name, kernel.astype(np.float32), bias.astype(np.float32))


def _fold_head(read: ReadVariable, variant: Variant) -> Floats:
    """Combine the average pool and both dense layers, which are all linear, into one matrix."""
    first_dense = read(DENSE_KERNELS[0])
    second_dense = read(DENSE_KERNELS[1]).astype(np.float64)
    parts = [
        first_dense[start : start + _DENSE_ROWS_AT_ONCE] @ second_dense
        for start in range(0, len(first_dense), _DENSE_ROWS_AT_ONCE)
    ]
    head = np.concatenate(parts)
    if variant.positions:
        # Express the average pool as a matrix, and apply that to the signal branch's rows.
        positions = np.arange(variant.positions)
        in_window = np.abs(positions[:, None] - positions) <= AVERAGE_POOL_WIDTH // 2
        average = in_window / in_window.sum(axis=1, keepdims=True)
        signal_rows = head[-variant.positions * CHANNELS :]
        signal_rows[:] = (average.T @ signal_rows.reshape(variant.positions, -1)).reshape(-1, 2)
    return head.astype(np.float32)
