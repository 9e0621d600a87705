"""Compute a U-Net with TensorFlow. Every tensor has a batch axis first, and its channels last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpushard.models.care.folder import Config
from gpushard.models.care.weights import Convolution, Net
from gpushard.models.runtimes.tensorflow import tf

if TYPE_CHECKING:
    from tensorflow import Tensor

#: The supported last activations other than "linear". Each is the name of a function in tf.nn.
_ACTIVATIONS = ("relu", "sigmoid", "tanh", "softplus", "softmax", "elu")
_BLUR_KERNEL = np.outer([1, 2, 1], [1, 2, 1]).astype(np.float32) / 16


def build(nets: Sequence[Net], config: Config) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that applies the networks to one image, and joins their channels.

    The image has its channels last, and its sides must be multiples of `config.align`.
    """
    if config.activation not in ("linear", *_ACTIVATIONS):
        raise ValueError(f"its last activation, {config.activation}, is not known")

    def forward(image: Tensor) -> Tensor:
        outputs = []
        for net in nets:
            net_input = image if net.channel is None else image[..., net.channel : net.channel + 1]
            output = _convolve(_encode_and_decode(net, net_input, config), net.head)
            if config.residual:
                output = output + image
            if config.activation != "linear":
                output = getattr(tf.nn, config.activation)(output)
            outputs.append(output)
        return tf.concat(outputs, -1)

    any_size = [None] * len(config.axes)
    input_spec = tf.TensorSpec((1, *any_size, config.channels_in))
    traced = tf.function(forward, autograph=False).get_concrete_function(input_spec)
    if traced.structured_outputs.shape[-1] != config.channels_out:
        raise ValueError("the number of its output channels does not match its configuration")
    return lambda image: traced(image[np.newaxis]).numpy()[0]


def _encode_and_decode(net: Net, maps: Tensor, config: Config) -> Tensor:
    """Apply the whole U-Net except for its head."""
    skip_connections = []
    for convolutions in net.down:
        maps = _apply_block(maps, convolutions)
        skip_connections.append(maps)
        maps = _blur_pool(maps) if config.blurs else tf.nn.max_pool(maps, 2, 2, "VALID")
    maps = _apply_block(maps, net.middle)
    for convolutions, skipped in zip(reversed(net.up), reversed(skip_connections), strict=True):
        for axis in range(1, len(config.axes) + 1):
            maps = _upsample(maps, axis)
        # Noise2Void 2 omits one skip connection. A kernel's shape shows if it is this one.
        expected_channels = convolutions[0].kernel.shape[-2]
        if expected_channels != maps.shape[-1]:
            maps = tf.concat([maps, skipped], -1)
        maps = _apply_block(maps, convolutions)
    return maps


def _upsample(maps: Tensor, axis: int) -> Tensor:
    """Double the length of one axis by repeating each value."""
    shape = tf.unstack(tf.shape(maps))
    shape[axis] = 2 * shape[axis]
    shape[-1] = maps.shape[-1]  # A plain number keeps the channels known while tracing.
    return tf.reshape(tf.stack([maps, maps], axis + 1), shape)


def _apply_block(maps: Tensor, convolutions: Sequence[Convolution]) -> Tensor:
    for convolution in convolutions:
        maps = tf.nn.relu(_convolve(maps, convolution))
    return maps


def _convolve(maps: Tensor, convolution: Convolution) -> Tensor:
    product = tf.nn.convolution(maps, convolution.kernel, padding="SAME")
    return tf.nn.bias_add(product, convolution.bias)


def _blur_pool(maps: Tensor) -> Tensor:
    """Halve a 2-D image by max-pooling with a stride of 1, then blurring with a stride of 2."""
    kernel = np.tile(_BLUR_KERNEL[:, :, None, None], (1, 1, maps.shape[-1], 1))
    pooled = tf.nn.max_pool(maps, 2, 1, "SAME")
    return tf.nn.depthwise_conv2d(pooled, kernel, (1, 2, 2, 1), "SAME")
