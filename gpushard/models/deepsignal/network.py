"""The forward pass over folded weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gpushard.models.deepsignal.weights import BASES, Block, Conv, Floats, Lstm, Weights
from gpushard.models.ports import padded

Tensor = Any
_POOLED_AFTER = (3, 8)


class Network:
    """Each branch is compiled by itself, so that each can have the batch size that suits it."""

    def __init__(self, weights: Weights, signal_batch: int | None, precision: str | None) -> None:
        dtype = tf.as_dtype(precision if precision in ("float16", "bfloat16") else "float32")
        self._variant = weights.variant
        self._signal_batch = signal_batch
        self._sequence = tf.function(partial(_sequence, weights, dtype), autograph=False)
        self._signal = tf.function(partial(_signal, weights, dtype), autograph=False)

    def probabilities(self, bases: Any, events: Floats, signals: Floats, size: int) -> Floats:
        """From base codes [n, k], their means, deviations and lengths [n, k, 3], and signals."""
        count = len(bases)
        logits = np.zeros((count, 2), np.float32)
        if self._variant.sequence:
            logits += self._sequence(padded(bases, size), padded(events, size)).numpy()[:count]
        if self._variant.positions:
            step = min(size, self._signal_batch or size)
            parts = [
                self._signal(padded(signals[at : at + step], step)) for at in range(0, count, step)
            ]
            logits += np.concatenate(parts)[:count]
        # In float64, where both sigmoids do not vanish together.
        scores = 1 / (1 + np.exp(-logits.astype(np.float64)))
        result: Floats = (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)
        return result


def _sequence(weights: Weights, dtype: Any, bases: Tensor, events: Tensor) -> Tensor:
    if weights.variant.bases:
        events = tf.concat([tf.one_hot(bases, len(BASES)), events], axis=2)
    steps = tf.unstack(tf.cast(events, dtype), axis=1)
    forwards, backwards = weights.stacks
    final = tf.concat([_stack(forwards, steps), _stack(backwards, steps[::-1])], axis=1)
    return tf.matmul(tf.cast(final, tf.float32), weights.head[: final.shape[1]])


def _stack(layers: Sequence[Lstm], steps: list[Tensor]) -> Tensor:
    for layer in layers:
        steps = _lstm(layer, steps)
    return steps[-1]


def _lstm(layer: Lstm, steps: list[Tensor]) -> list[Tensor]:
    """One product a step. On a CPU that beats batching the input's products over time."""
    with tf.init_scope():  # as constants of the graph, they would be copied for each step
        both = np.concatenate([layer.input, layer.recurrent])
        first, kernel, bias = (_like(steps[0], array) for array in (layer.input, both, layer.bias))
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


def _signal(weights: Weights, dtype: Any, signals: Tensor) -> Tensor:
    first, second, third = weights.entry
    signals = tf.cast(signals, dtype)
    x = _pool(tf.nn.relu(_conv(first, signals[:, None, :, None], stride=2)), stride=2)
    x = _chain([second, third], x)
    for number, block in enumerate(weights.blocks, 1):
        x = _block(block, x)
        if number in _POOLED_AFTER:
            x = _pool(x, stride=2)
    flat = tf.reshape(x, [x.shape[0], -1])
    return tf.matmul(tf.cast(flat, tf.float32), weights.head[-flat.shape[1] :])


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
    product = tf.nn.conv2d(x, _like(x, conv.kernel[None]), [1, stride], "SAME")
    return tf.nn.bias_add(product, _like(x, conv.bias))


def _like(x: Tensor, array: Floats) -> Tensor:
    return tf.constant(array.astype(x.dtype.as_numpy_dtype))


def _pool(x: Tensor, stride: int) -> Tensor:
    return tf.nn.max_pool2d(x, [1, 3], [1, stride], "SAME")
