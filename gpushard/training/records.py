"""Stream a dataset in a shuffled order that depends only on the seed and the epoch.

The shards are put in a random order and grouped into windows that fit in memory. The records are
then shuffled within each window.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Protocol

import numpy as np

from gpushard.training.task import Arrays

_WINDOW_BYTES = 1 << 26
#: A window has at least this many shards, so that sorted data are still mixed.
_MIN_SHARDS_PER_WINDOW = 8
# Each purpose has a stream of random numbers of its own. The stream's number is part of the seed.
_SHARD_ORDER_STREAM = 0
_RECORD_ORDER_STREAM = 1
_HOLD_OUT_STREAM = 2


class Select(Protocol):
    """A function that says which records of a shard belong to one part of a `Division`."""

    def __call__(self, shard: int, *, held_out: bool) -> np.ndarray:
        """Return a mask of the shard's held-out records, or of its training records."""


@dataclass(frozen=True)
class Division:
    """Which records are trained on, and which are held out. A record may be in neither part."""

    # The size of each part in each shard.
    training_counts: np.ndarray
    held_out_counts: np.ndarray
    select: Select


def divide_at_random(counts: Sequence[int], held_out: float, seed: int) -> Division:
    """Hold out a random fraction of the records. `counts` gives the size of each shard."""
    # Running totals are rounded, so that the rounding errors of the shards do not add up.
    held_out_totals = [round(total * held_out) for total in accumulate(counts)]
    held_out_counts = np.diff([0, *held_out_totals])

    def select(shard: int, *, held_out: bool) -> np.ndarray:
        rng = np.random.default_rng([seed, _HOLD_OUT_STREAM, shard])
        is_held_out: np.ndarray = rng.permutation(counts[shard]) < held_out_counts[shard]
        return is_held_out if held_out else ~is_held_out

    return Division(counts - held_out_counts, held_out_counts, select)


class Records:
    """A dataset's training records and held-out records, in batches.

    Args:
        read: Returns the arrays of the shard with a given index.
        division: Which records are in each of the two parts.
        shard_bytes: The mean size of a shard in memory.
        batch_size: The number of records in a batch.
        seed: The seed for the shuffling.
    """

    def __init__(
        self,
        read: Callable[[int], Arrays],
        division: Division,
        shard_bytes: float,
        *,
        batch_size: int,
        seed: int,
    ) -> None:
        self._read = read
        self._select = division.select
        self._batch_size = batch_size
        self._seed = seed
        self._shards_per_window = max(_MIN_SHARDS_PER_WINDOW, int(_WINDOW_BYTES / shard_bytes))
        self._held_out_counts = division.held_out_counts
        self._training_counts = division.training_counts
        # If all training records or all held-out records fit in one window, they are read only
        # once. The key says whether the records are the held-out ones.
        self._cache: dict[bool, Arrays] = {}
        self.training_total = int(self._training_counts.sum())
        self.held_out_total = int(self._held_out_counts.sum())
        self.steps_per_epoch = math.ceil(self.training_total / batch_size)

    def batches(self, first_step: int) -> Iterator[Arrays]:
        """Yield the training batches from `first_step` on, epoch after epoch, without end."""
        first_epoch, steps_done = divmod(first_step, self.steps_per_epoch)
        records_done = steps_done * self._batch_size
        for epoch in count(first_epoch):
            yield from self._cut_into_batches(self._shuffled_windows(epoch, records_done))
            records_done = 0

    def validation(self) -> Iterator[Arrays]:
        """Return the batches of held-out records, in the order of the input."""
        shards = np.flatnonzero(self._held_out_counts)
        size = self._shards_per_window
        windows = (
            self._load(shards[start : start + size], held_out=True)
            for start in range(0, len(shards), size)
        )
        return self._cut_into_batches(windows)

    def _shuffled_windows(self, epoch: int, records_to_skip: int) -> Iterator[Arrays]:
        """Yield an epoch's windows, skipping the first `records_to_skip` records.

        The next window is read in the background.
        """
        shards = np.flatnonzero(self._training_counts)
        shuffled_shards = self._rng(_SHARD_ORDER_STREAM, epoch).permutation(shards)
        window_count = math.ceil(len(shards) / self._shards_per_window)
        with ThreadPoolExecutor(1) as thread:
            previous = None
            for number, window_shards in enumerate(np.array_split(shuffled_shards, window_count)):
                size = self._training_counts[window_shards].sum()
                if records_to_skip >= size:
                    records_to_skip -= size
                    continue
                order = self._rng(_RECORD_ORDER_STREAM, epoch, number).permutation(size)
                loading = thread.submit(self._load_in_order, window_shards, order[records_to_skip:])
                records_to_skip = 0
                if previous:
                    yield previous.result()
                previous = loading
            if previous:
                yield previous.result()

    def _load_in_order(self, shards: np.ndarray, order: np.ndarray) -> Arrays:
        """Load the training records of some shards, and select and arrange them by `order`."""
        return [array[order] for array in self._load(np.sort(shards), held_out=False)]

    def _load(self, shards: np.ndarray, *, held_out: bool) -> Arrays:
        """Return either the held-out records or the training records of some shards."""
        if held_out in self._cache:
            return self._cache[held_out]
        parts = []
        for shard in map(int, shards):
            is_selected = self._select(shard, held_out=held_out)
            parts.append([array[is_selected] for array in self._read(shard)])
        arrays = [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
        counts = self._held_out_counts if held_out else self._training_counts
        if len(shards) == np.count_nonzero(counts):
            self._cache[held_out] = arrays
        return arrays

    def _cut_into_batches(self, windows: Iterable[Arrays]) -> Iterator[Arrays]:
        """Yield full batches, which may span several windows. Only the last may be smaller."""
        unfinished: Arrays = []
        for window in windows:
            start = 0
            while start < len(window[0]):
                records_so_far = len(unfinished[0]) if unfinished else 0
                stop = start + self._batch_size - records_so_far
                batch = [array[start:stop] for array in window]
                start = stop
                if unfinished:
                    batch = [np.concatenate(pair) for pair in zip(unfinished, batch, strict=True)]
                if len(batch[0]) < self._batch_size:
                    unfinished = batch
                else:
                    unfinished = []
                    yield batch
        if unfinished:
            yield unfinished

    def _rng(self, stream: int, *indices: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, stream, *indices])
