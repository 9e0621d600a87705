"""deepsignal's network, written once for all runtimes in terms of folded weights.

The network has two branches. The sequence branch is a bidirectional LSTM over the bases of a k-mer.
The signal branch is a stack of inception blocks over the raw signal. Each branch gives two logits,
and the logits of the branches are added.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import (
    BASES,
    BLOCKS,
    CHANNELS,
    EVENT_FEATURES,
    POOLED_AFTER,
    UNITS,
    Weights,
)
from gpushard.models.ports import pad_rows
from gpushard.models.runtimes import has_gpu
from gpushard.models.runtimes.operations import Compiled, Floats, Operations, Tensor
from gpushard.models.runtimes.runtime_table import TORCH, Runtime
from gpushard.models.runtimes.shortcuts import Shortcut

#: A function that waits for a computation to finish, and returns the result.
Pending = Callable[[], Floats]


def sequence_branch(weights: Weights, ops: Operations, steps: Tensor) -> Tensor:
    """Return the sequence branch's part of the logits, given the features of each base."""
    forwards = ops.lstm(steps, weights.lstm_stack("fw"), reverse=False)
    backwards = ops.lstm(steps, weights.lstm_stack("bw"), reverse=True)
    return ops.project(ops.join([forwards, backwards]), "head", weights.head[: 2 * UNITS])


def signal_branch(weights: Weights, ops: Operations, signals: Tensor) -> Tensor:
    """Return the signal branch's part of the logits, given the signal around each site."""
    x = ops.as_map(signals)
    x = ops.relu(ops.convolve(x, weights.conv("entry1"), 2))
    x = ops.pool(x, stride=2)
    x = ops.relu(ops.convolve(x, weights.conv("entry2"), 1))
    x = ops.relu(ops.convolve(x, weights.conv("entry3"), 1))
    for number in range(1, BLOCKS + 1):
        x = _inception_block(weights, ops, x, f"block{number}")
        if number in POOLED_AFTER:
            x = ops.pool(x, stride=2)
    head = weights.head[-weights.variant.positions * CHANNELS :]
    return ops.project(ops.flatten(x), "head", head)


def _inception_block(weights: Weights, ops: Operations, x: Tensor, block: str) -> Tensor:
    """Apply the five parallel paths of one block, and concatenate their channels."""

    def convolve(tensor: Tensor, name: str) -> Tensor:
        return ops.convolve(tensor, weights.conv(f"{block}.{name}"), 1)

    first_layers = ("plain", "narrow1", "wide1", "chain1")
    plain, narrow, wide, chain = ops.branch(
        x, [weights.conv(f"{block}.{name}") for name in first_layers]
    )
    stem = convolve(x, "stem")
    chain = ops.relu(convolve(chain, "chain2"))
    chain = convolve(chain, "chain3")
    pooled = ops.relu(convolve(ops.pool(x, stride=1), "pooled"))
    narrow = ops.relu(convolve(narrow, "narrow2"))
    wide = ops.relu(convolve(wide, "wide2"))
    residual = ops.relu(ops.add(stem, chain))
    return ops.join([pooled, plain, narrow, wide, residual])


class CompiledNetwork:
    """The whole network, compiled for one runtime and one shape of row.

    The two branches are compiled separately, so that each can use the batch size that suits it.
    """

    def __init__(self, weights: Weights, shape: Shape, runtime: Runtime, precision: str) -> None:
        compile_branch = partial(runtime.module().compile, precision=precision)
        self._variant = weights.variant
        self._runtime = runtime
        self._pads_batches = has_gpu() or runtime.compiles_each_shape
        self._previous_batch: Pending | None = None
        if self._variant.sequence:
            feature_count = EVENT_FEATURES
            if self._variant.bases:
                feature_count += len(BASES)
            step_shape = (shape.bases, feature_count)
            self._sequence = compile_branch(partial(sequence_branch, weights), step_shape)
        if self._variant.positions:
            self._signal = compile_branch(partial(signal_branch, weights), (shape.signals,))
            if has_gpu() and runtime is TORCH:
                compile_blocks = partial(_compile_torch_blocks, weights, precision)
                self._signal = Shortcut(
                    "The fused signal branch", self._signal, compile_blocks, precision
                )

    def __call__(self, bases: np.ndarray, events: Floats, signals: Floats, size: int) -> Pending:
        """Start computing a batch, and return a function that waits for its probabilities.

        This call itself waits only for the previous batch, so that a GPU always has work queued.

        Args:
            bases: The code of each base of each k-mer, with the shape (rows, k).
            events: The features of each base, with the shape (rows, k, 3).
            signals: The signal around each site, with the shape (rows, signals).
            size: The usual batch size. On a GPU, a shorter batch is padded to this size.
        """
        lstm_size = size
        conv_size = size
        if not has_gpu():
            lstm_size = min(size, self._runtime.cpu_lstm_batch_size)
            conv_size = min(size, self._runtime.cpu_conv_batch_size)
        if self._variant.bases:
            one_hot_bases = np.eye(len(BASES), dtype=np.float32)[bases]
            events = np.concatenate([one_hot_bases, events], axis=2)
        branches = []
        if self._variant.sequence:
            branches.append(self._launch(self._sequence, events, lstm_size))
        if self._variant.positions:
            branches.append(self._launch(self._signal, signals, conv_size))
        wait = cache(lambda: _wait_for_probabilities(branches, len(bases)))
        wait_for_previous = self._previous_batch
        self._previous_batch = wait
        if wait_for_previous:
            wait_for_previous()
        return wait

    def _launch(self, branch: Compiled, rows: Floats, part_size: int) -> list[Pending]:
        """Start a branch on the rows, in parts of `part_size` rows."""
        pending = []
        for start in range(0, len(rows), part_size):
            part = rows[start : start + part_size]
            pending.append(branch(pad_rows(part, part_size) if self._pads_batches else part))
        return pending


def _compile_torch_blocks(weights: Weights, precision: str) -> Compiled:
    from gpushard.models.deepsignal.torch_blocks import SignalBranch
    from gpushard.models.runtimes import torch as runtime

    dtype = runtime.dtype_for(precision)
    return runtime.compile_function(SignalBranch(weights, dtype), dtype)


def _wait_for_probabilities(branches: list[list[Pending]], count: int) -> Floats:
    """Wait for all parts of each branch. Return the probabilities of the first `count` rows."""
    branch_logits = [np.concatenate([wait() for wait in parts])[:count] for parts in branches]
    # Work with logarithms, because both of a row's sigmoids could underflow to zero.
    logits = np.asarray(sum(branch_logits), np.float64)
    with np.errstate(invalid="ignore"):  # The caller reports NaN.
        log_scores = -np.logaddexp(0, -logits)
        scores = np.exp(log_scores - log_scores.max(axis=1, keepdims=True))
    probabilities: Floats = (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)
    return probabilities
