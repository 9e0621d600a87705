"""The forward pass over folded weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpushard.models.deepsignal.weights import BASES, Block, Conv, Lstm, Weights

Tensor = Any
_POOLED_AFTER = (3, 8)


def probabilities(weights: Weights, bases: Tensor, events: Tensor, signals: Tensor) -> Tensor:
    """From base codes [n, k], their means, deviations and lengths [n, k, 3], and signals [n, S]."""
    branches = []
    if weights.variant.sequence:
        if weights.variant.bases:
            events = tf.concat([tf.one_hot(bases, len(BASES)), events], axis=2)
        steps = tf.unstack(events, axis=1)
        forwards, backwards = weights.stacks
        branches += [_stack(forwards, steps), _stack(backwards, steps[::-1])]
    if weights.variant.positions:
        branches.append(_signal(weights, signals))
    scores = tf.sigmoid(tf.matmul(tf.concat(branches, axis=1), weights.head))
    return scores / tf.reduce_sum(scores, axis=1, keepdims=True)


def _stack(layers: Sequence[Lstm], steps: list[Tensor]) -> Tensor:
    for layer in layers:
        steps = _lstm(layer, steps)
    return steps[-1]


def _lstm(layer: Lstm, steps: list[Tensor]) -> list[Tensor]:
    """One product a step. On a CPU that beats batching the input's products over time."""
    with tf.init_scope():  # as constants of the graph, they would be copied for each step
        first, bias = tf.constant(layer.input), tf.constant(layer.bias)
        kernel = tf.constant(np.concatenate([layer.input, layer.recurrent]))
    outputs: list[Tensor] = []
    cell = None
    for step in steps:
        if outputs:
            gates = tf.matmul(tf.concat([step, outputs[-1]], axis=1), kernel)
        else:  # the state starts at zero
            gates = tf.matmul(step, first)
        admit, candidate, keep, emit = tf.split(tf.nn.bias_add(gates, bias), 4, axis=1)
        new = tf.sigmoid(admit) * tf.tanh(candidate)
        cell = new if cell is None else tf.sigmoid(keep) * cell + new
        outputs.append(tf.sigmoid(emit) * tf.tanh(cell))
    return outputs


def _signal(weights: Weights, signals: Tensor) -> Tensor:
    first, second, third = weights.entry
    x = _pool(tf.nn.relu(_conv(first, signals[:, None, :, None], stride=2)), stride=2)
    x = _chain([second, third], x)
    for number, block in enumerate(weights.blocks, 1):
        x = _block(block, x)
        if number in _POOLED_AFTER:
            x = _pool(x, stride=2)
    return tf.reshape(x, [x.shape[0], -1])


def _block(block: Block, x: Tensor) -> Tensor:
    plain, narrow, wide, chain = tf.split(_chain([block.parallel], x), block.widths, axis=3)
    residual = _conv(block.stem, x) + _conv(block.chain[1], _chain(block.chain[:1], chain))
    branches = [
        _chain([block.pooled], _pool(x, stride=1)),
        plain,
        _chain([block.narrow], narrow),
        _chain([block.wide], wide),
        tf.nn.relu(residual),
    ]
    return tf.concat(branches, axis=3)


def _chain(convs: Sequence[Conv], x: Tensor) -> Tensor:
    for conv in convs:
        x = tf.nn.relu(_conv(conv, x))
    return x


def _conv(conv: Conv, x: Tensor, stride: int = 1) -> Tensor:
    return tf.nn.bias_add(tf.nn.conv2d(x, conv.kernel[None], [1, stride], "SAME"), conv.bias)


def _pool(x: Tensor, stride: int) -> Tensor:
    return tf.nn.max_pool2d(x, [1, 3], [1, stride], "SAME")
