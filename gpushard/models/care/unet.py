"""Compute a U-Net with TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpushard.models.care.folder import Config
from gpushard.models.care.weights import Convolution, Net
from gpushard.models.runtimes.tensorflow import tf

_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softplus", "softmax", "elu")
_BLUR = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16


def compiled(nets: Sequence[Net], config: Config) -> Callable[[Any], Any]:
    """A function of an image with its channels last, whose sides are multiples of the alignment."""
    if config.activation not in ("linear", *_ACTIVATIONS):
        raise ValueError(f"its last activation, {config.activation}, is not known")

    def forward(image: Any) -> Any:
        outputs = []
        for net in nets:
            part = image if net.channel is None else image[..., net.channel : net.channel + 1]
            output = _convolved(_features(net, part, config), net.head)
            output = output + image if config.residual else output
            is_linear = config.activation == "linear"
            outputs.append(output if is_linear else getattr(tf.nn, config.activation)(output))
        return tf.concat(outputs, -1)

    shape = (1, *[None] * len(config.axes), config.channels_in)
    function = tf.function(forward, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    if function.structured_outputs.shape[-1] != config.channels_out:
        raise ValueError("its output has other channels than its configuration says")
    return lambda image: function(image[None]).numpy()[0]


def _features(net: Net, maps: Any, config: Config) -> Any:
    kept = []
    for convs in net.down:
        kept.append(maps := _through(maps, convs))
        maps = _blurred(maps) if config.blurs else tf.nn.max_pool(maps, 2, 2, "VALID")
    maps = _through(maps, net.middle)
    for convs, skipped in zip(net.up[::-1], kept[::-1], strict=True):
        for axis in range(1, len(config.axes) + 1):
            maps = _doubled(maps, axis)
        if convs[0].kernel.shape[-2] != maps.shape[-1]:  # Noise2Void 2 leaves one of these out
            maps = tf.concat([maps, skipped], -1)
        maps = _through(maps, convs)
    return maps


def _doubled(maps: Any, axis: int) -> Any:
    shape = tf.unstack(tf.shape(maps))
    shape[axis], shape[-1] = 2 * shape[axis], maps.shape[-1]
    return tf.reshape(tf.stack([maps, maps], axis + 1), shape)


def _through(maps: Any, convs: Sequence[Convolution]) -> Any:
    for conv in convs:
        maps = tf.nn.relu(_convolved(maps, conv))
    return maps


def _convolved(maps: Any, conv: Convolution) -> Any:
    return tf.nn.bias_add(tf.nn.convolution(maps, conv.kernel, padding="SAME"), conv.bias)


def _blurred(maps: Any) -> Any:
    kernel = np.tile(_BLUR[:, :, None, None], (1, 1, maps.shape[-1], 1))
    return tf.nn.depthwise_conv2d(tf.nn.max_pool(maps, 2, 1, "SAME"), kernel, (1, 2, 2, 1), "SAME")
