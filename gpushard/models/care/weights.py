"""Read a U-Net's layers from Keras's old HDF5 layout, which holds weights but no architecture."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py
import numpy as np

from gpushard.models.care.folder import Config

#: The name of a convolution in the body of a U-Net, such as "down_level_0_no_1", "middle_0" or
#: "channel_2up_level_1_no_0".
_CONVOLUTION_NAME = re.compile(
    r"""
    (?: channel_(?P<net>\d+) )?
    (?: (?P<direction>down|up)_level_(?P<level>\d+)_no | middle )
    _(?P<index>\d+)
    """,
    re.VERBOSE,
)
# The three stages of a U-Net, in order.
_DOWN = 0
_MIDDLE = 1
_UP = 2
#: The epsilon of Keras's batch norm.
_EPSILON = 1e-3
#: The version of Keras that came with TensorFlow 2.
_FIRST_TF2_KERAS = (2, 4)

#: A layer's weights by name, such as "kernel" and "bias".
_Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Convolution:
    """The weights of one convolution, with any batch norm folded in."""

    kernel: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Net:
    """The weights of one U-Net."""

    down: list[list[Convolution]]  # The convolutions of each level, starting at the finest.
    middle: list[Convolution]
    up: list[list[Convolution]]  # In the same order of levels as `down`.
    head: Convolution
    channel: int | None  # The input channel that the network gets, or None for all channels.


class _Position(NamedTuple):
    """Where a convolution is in a model. Positions sort in the order that the layers were made."""

    net: int
    stage: int
    level: int  # Negated on the way up, where the coarsest level comes first.
    index_in_block: int


@dataclass
class _Layers:
    """A model's layers, sorted by their purpose."""

    convolutions: dict[_Position, _Arrays] = field(default_factory=dict)
    batch_norms: list[_Arrays] = field(default_factory=list)  # In the order that they were made.
    heads: list[Convolution] = field(default_factory=list)  # In the order that they were made.


def read(data: bytes, config: Config) -> list[Net]:
    """Parse a file of weights into one network, or into one network for each channel.

    Raise ValueError if the layers do not match the configuration.
    """
    arrays_by_layer, keras_version = _read_hdf5(data)
    layers = _classify_layers(arrays_by_layer, config)
    blocks = _fold_into_blocks(layers)
    net_count = len({net for net, _, _ in blocks})
    blocks_per_net = 2 * config.depth + 1
    # A probabilistic model has a second head for each network, which predicts the spread.
    if (
        not net_count
        or len(blocks) != net_count * blocks_per_net
        or len(layers.heads) not in (net_count, 2 * net_count)
    ):
        raise ValueError(f"its layers are not those of a U-Net of depth {config.depth}")
    kernel_sizes = {arrays["kernel"].shape[:-2] for arrays in layers.convolutions.values()}
    if kernel_sizes != {(config.kernel,) * len(config.axes)}:
        raise ValueError("the size of its kernels does not match its configuration")
    heads_per_net = len(layers.heads) // net_count
    levels = range(config.depth)
    return [
        Net(
            down=[blocks[net, _DOWN, level] for level in levels],
            middle=blocks[net, _MIDDLE, 0],
            up=[blocks[net, _UP, -level] for level in levels],
            head=layers.heads[net * heads_per_net],
            channel=_input_channel(net, net_count, keras_version),
        )
        for net in range(net_count)
    ]


def _read_hdf5(data: bytes) -> tuple[dict[str, _Arrays], str]:
    """Return the weights of each layer that has any, and the version of Keras that saved them."""
    layers = {}
    with h5py.File(io.BytesIO(data)) as file:
        root = file.get("model_weights", file)
        for name in map(_to_text, root.attrs["layer_names"]):
            arrays = {}
            for path in map(_to_text, root[name].attrs["weight_names"]):
                short_name = re.sub(r".*/|:\d+$", "", path)  # "conv2d/kernel:0" becomes "kernel".
                arrays[short_name] = root[name][path][...]
            if arrays:
                layers[name] = arrays
        return layers, _to_text(root.attrs.get("keras_version", ""))


def _classify_layers(arrays_by_layer: dict[str, _Arrays], config: Config) -> _Layers:
    """Sort the layers into convolutions, batch norms and heads. Raise for any other layer.

    Only the convolutions have meaningful names. The other layers have names such as "conv2d_3",
    in which the number gives the order of creation.
    """
    layers = _Layers()
    for name in sorted(arrays_by_layer, key=_trailing_number):
        arrays = arrays_by_layer[name]
        if match := _CONVOLUTION_NAME.fullmatch(name):
            layers.convolutions[_parse_position(match)] = arrays
        elif "moving_variance" in arrays:
            layers.batch_norms.append(arrays)
        elif "kernel" in arrays and set(arrays["kernel"].shape[:-2]) == {1}:
            layers.heads.append(Convolution(arrays["kernel"], arrays["bias"]))
        elif config.blurs and list(arrays) == ["blur_kernel"]:
            continue  # This kernel is a constant, and `unet` has its own copy.
        else:
            raise ValueError(f"the layer {name} does not belong in such a U-Net")
    return layers


def _parse_position(match: re.Match[str]) -> _Position:
    net = int(match["net"] or 0)
    index = int(match["index"])
    if match["direction"] == "down":
        return _Position(net, _DOWN, int(match["level"]), index)
    if match["direction"] == "up":
        return _Position(net, _UP, -int(match["level"]), index)
    return _Position(net, _MIDDLE, 0, index)


def _fold_into_blocks(layers: _Layers) -> dict[tuple[int, int, int], list[Convolution]]:
    """Fold each batch norm into its convolution, and group the results by net, stage and level."""
    if len(layers.batch_norms) not in (0, len(layers.convolutions)):
        raise ValueError("only some of its convolutions have a batch norm")
    blocks = defaultdict(list)
    for number, position in enumerate(sorted(layers.convolutions)):
        batch_norm = layers.batch_norms[number] if layers.batch_norms else None
        convolution = _fold(layers.convolutions[position], batch_norm)
        blocks[position.net, position.stage, position.level].append(convolution)
    return blocks


def _fold(convolution: _Arrays, batch_norm: _Arrays | None) -> Convolution:
    """Return one convolution that is equivalent to a convolution followed by a batch norm."""
    if not batch_norm:
        return Convolution(convolution["kernel"], convolution["bias"])
    variance = batch_norm["moving_variance"].astype(np.float64)
    gain = batch_norm["gamma"] / np.sqrt(variance + _EPSILON)
    bias = (convolution["bias"] - batch_norm["moving_mean"]) * gain + batch_norm["beta"]
    return Convolution((convolution["kernel"] * gain).astype(np.float32), bias.astype(np.float32))


def _input_channel(net: int, net_count: int, keras_version: str) -> int | None:
    """Return the channel that a network was trained on, or None if it takes all channels."""
    if net_count == 1:
        return None
    major_and_minor = tuple(map(int, re.findall(r"\d+", keras_version)[:2]))
    if major_and_minor >= _FIRST_TF2_KERAS:
        # Under TensorFlow 2, a bug in Noise2Void gives every network the last channel.
        return net_count - 1
    return net


def _trailing_number(name: str) -> int:
    """Return the 3 of "batch_normalization_3", or 0 if a name does not end in a number."""
    match = re.search(r"_(\d+)$", name)
    return int(match[1]) if match else 0


def _to_text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name
