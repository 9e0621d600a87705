"""Read a U-Net's layers from Keras's old HDF5 layout, which holds weights and no architecture."""

import io
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from gpushard.models.care.folder import Config

_NAMED = re.compile(r"(?:channel_(\d+))?(?:(down|up)_level_(\d+)_no|(middle))_(\d+)")
_EPSILON = 1e-3  # of Keras's batch norm
_Arrays = dict[str, Any]


@dataclass(frozen=True)
class Convolution:
    kernel: Any
    bias: Any


@dataclass(frozen=True)
class Net:
    down: list[list[Convolution]]  # for each level, from the finest
    middle: list[Convolution]
    up: list[list[Convolution]]
    head: Convolution
    channel: int | None  # the one that it is given, if not all


def read(data: bytes, config: Config) -> list[Net]:
    """One network, or one for each channel. Batch norms are folded into their convolutions.

    A layer without a name of its own is numbered in the order of making, which places it.
    """
    named: dict[tuple[int, int, int, int], _Arrays] = {}
    norms, heads = [], []
    layers, version = _layers(data)
    # Under TensorFlow 2, a slip in Noise2Void gives each channel's network the last channel.
    is_slipped = tuple(map(int, re.findall(r"\d+", version)[:2])) >= (2, 4)
    for name, arrays in sorted(layers.items(), key=lambda layer: _number(layer[0])):
        if found := _NAMED.fullmatch(name):
            part, level = ("down", None, "up").index(found[2]), int(found[3] or 0)
            named[int(found[1] or 0), part, -level if part else level, int(found[5])] = arrays
        elif "moving_variance" in arrays:
            norms.append(arrays)
        elif "kernel" in arrays and set(arrays["kernel"].shape[:-2]) == {1}:
            heads.append(Convolution(arrays["kernel"], arrays["bias"]))
        elif not (config.blurs and list(arrays) == ["blur_kernel"]):
            raise ValueError(f"the layer {name} is not one of that network's")
    if len(norms) not in (0, len(named)):
        raise ValueError("only some of its convolutions have a batch norm")
    groups: dict[tuple[int, ...], list[Convolution]] = defaultdict(list)
    for at, key in enumerate(sorted(named)):
        groups[key[:3]].append(_folded(named[key], norms[at] if norms else None))
    count, levels = len({key[0] for key in groups}), range(config.depth)
    if (
        not count
        or len(groups) != count * (2 * config.depth + 1)
        or len(heads) not in (count, 2 * count)
    ):
        raise ValueError(f"its layers are not those of a U-Net of depth {config.depth}")
    if {one["kernel"].shape[:-2] for one in named.values()} != {
        (config.kernel,) * len(config.axes)
    }:
        raise ValueError("its kernels are not of the size that its configuration says")
    return [
        Net(
            [groups[net, 0, level] for level in levels],
            groups[net, 1, 0],
            [groups[net, 2, -level] for level in levels],
            heads[net * len(heads) // count],  # a probabilistic model's second head is its spread
            None if count == 1 else count - 1 if is_slipped else net,
        )
        for net in range(count)
    ]


def _layers(data: bytes) -> tuple[dict[str, _Arrays], str]:
    """Those that have weights, and the version of Keras that saved them."""
    layers = {}
    with h5py.File(io.BytesIO(data)) as file:
        top = file.get("model_weights", file)
        for name in map(_text, top.attrs["layer_names"]):
            paths = map(_text, top[name].attrs["weight_names"])
            if arrays := {re.sub(r".*/|:\d+$", "", path): top[name][path][...] for path in paths}:
                layers[name] = arrays
        return layers, _text(top.attrs.get("keras_version", ""))


def _folded(conv: _Arrays, norm: _Arrays | None) -> Convolution:
    if not norm:
        return Convolution(conv["kernel"], conv["bias"])
    gain = norm["gamma"] / np.sqrt(norm["moving_variance"].astype(np.float64) + _EPSILON)
    bias = (conv["bias"] - norm["moving_mean"]) * gain + norm["beta"]
    return Convolution((conv["kernel"] * gain).astype(np.float32), bias.astype(np.float32))


def _number(name: str) -> int:
    return int(found[1]) if (found := re.search(r"_(\d+)$", name)) else 0


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name
