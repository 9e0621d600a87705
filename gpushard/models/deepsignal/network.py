"""deepsignal's network over folded weights, described once for every runtime."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import BASES, BLOCKS, CHANNELS, UNITS, Weights
from gpushard.models.ports import padded
from gpushard.models.runtimes import has_gpu
from gpushard.models.runtimes.operations import Compiled, Floats, Operations, Tensor
from gpushard.models.runtimes.runtime_table import Runtime

_POOLED_AFTER = (3, 8)
_EVENTS = 3  # each base has a mean, a deviation and a length


def sequence_branch(weights: Weights, ops: Operations, steps: Tensor) -> Tensor:
    forwards = ops.lstm(steps, weights.stack("fw"), reverse=False)
    backwards = ops.lstm(steps, weights.stack("bw"), reverse=True)
    return ops.project(ops.join([forwards, backwards]), "head", weights.head[: 2 * UNITS])


def signal_branch(weights: Weights, ops: Operations, signals: Tensor) -> Tensor:
    def layer(x: Tensor, name: str, stride: int = 1) -> Tensor:
        return ops.relu(ops.convolve(x, weights.conv(name), stride))

    x = ops.pool(layer(ops.as_map(signals), "entry1", stride=2), stride=2)
    x = layer(layer(x, "entry2"), "entry3")
    for number in range(1, BLOCKS + 1):
        block = f"block{number}"
        firsts = [weights.conv(f"{block}.{n}") for n in ("plain", "narrow1", "wide1", "chain1")]
        plain, narrow, wide, chain = ops.branch(x, firsts)
        stem = ops.convolve(x, weights.conv(f"{block}.stem"), 1)
        chain = ops.convolve(layer(chain, f"{block}.chain2"), weights.conv(f"{block}.chain3"), 1)
        branches = [
            layer(ops.pool(x, stride=1), f"{block}.pooled"),
            plain,
            layer(narrow, f"{block}.narrow2"),
            layer(wide, f"{block}.wide2"),
            ops.relu(ops.add(stem, chain)),
        ]
        x = ops.join(branches)
        if number in _POOLED_AFTER:
            x = ops.pool(x, stride=2)
    head = weights.head[-weights.variant.positions * CHANNELS :]
    return ops.project(ops.flatten(x), "head", head)


class Forward:
    """Each branch is compiled by itself, so that each can have the batch size that suits it."""

    def __init__(self, weights: Weights, shape: Shape, runtime: Runtime, precision: str) -> None:
        compile = partial(runtime.module().compile, precision=precision)
        variant = self._variant = weights.variant
        self._pads = has_gpu() or runtime.compiles_each_shape
        self._cpu_batches = runtime.cpu_batches
        self._last: Callable[[], object] = lambda: None
        if variant.sequence:
            features = len(BASES) * variant.bases + _EVENTS
            self._sequence = compile(partial(sequence_branch, weights), (shape.bases, features))
        if variant.positions:
            self._signal = compile(partial(signal_branch, weights), (shape.signals,))

    def __call__(
        self, bases: Any, events: Floats, signals: Floats, size: int
    ) -> Callable[[], Floats]:
        """Start on base codes [n, k], their events [n, k, 3] and signals [n, S].

        Returns a function that waits for the probabilities. This call waits only for the batch
        before, so that a GPU always has one in hand.
        """
        branches = []
        steps = [size if has_gpu() else min(size, most) for most in self._cpu_batches]
        if self._variant.bases:
            events = np.concatenate([np.eye(len(BASES), dtype=np.float32)[bases], events], axis=2)
        if self._variant.sequence:
            branches.append(self._launch(self._sequence, events, steps[0]))
        if self._variant.positions:
            branches.append(self._launch(self._signal, signals, steps[1]))
        before, wait = self._last, cache(lambda: _probabilities(branches, len(bases)))
        self._last = wait
        before()
        return wait

    def _launch(self, branch: Compiled, rows: Floats, step: int) -> list[Callable[[], Floats]]:
        parts = (rows[at : at + step] for at in range(0, len(rows), step))
        return [branch(padded(part, step) if self._pads else part) for part in parts]


def _probabilities(branches: list[list[Callable[[], Floats]]], count: int) -> Floats:
    logits = sum(np.concatenate([wait() for wait in parts])[:count] for parts in branches)
    # In float64, where both sigmoids do not vanish together.
    scores = 1 / (1 + np.exp(-np.asarray(logits, np.float64)))
    result: Floats = (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)
    return result
