"""Stream a dataset in a shuffled order that depends only on the seed and the epoch.

Shards are read in a random order, a window of them at a time, and shuffled within the window.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, count
from typing import Any

import numpy as np

from gpushard.training.task import Arrays

WINDOW_BYTES = 1 << 26
_FEWEST_IN_WINDOW = 8  # shards, so that sorted data are still mixed


class Records:
    def __init__(
        self,
        read: Callable[[int], Arrays],
        counts: Sequence[int],
        shard_bytes: float,
        *,
        held_out: float,
        batch_size: int,
        seed: int,
    ) -> None:
        """`read` gives a shard's arrays, and `counts` each shard's number of records."""
        self._read = read
        self._counts = counts
        self._batch_size = batch_size
        self._seed = seed
        self._window = max(_FEWEST_IN_WINDOW, int(WINDOW_BYTES / shard_bytes))
        held = np.diff([0, *(round(total * held_out) for total in accumulate(counts))])
        self._sizes = {True: held, False: counts - held}  # by whether they are held out
        self._kept: dict[bool, Arrays] = {}  # all of it, if it fits into one window
        self.trained, self.held_out = int(self._sizes[False].sum()), int(held.sum())
        self.steps_per_epoch = -(-self.trained // batch_size)

    def batches(self, step: int) -> Iterator[Arrays]:
        first, done = divmod(step, self.steps_per_epoch)
        for epoch in count(first):
            yield from self._batched(self._windows(epoch, done * self._batch_size))
            done = 0

    def validation(self) -> Iterator[Arrays]:
        shards = np.flatnonzero(self._sizes[True])
        starts = range(0, len(shards), self._window)
        return self._batched(self._load(shards[at:][: self._window], held=True) for at in starts)

    def _windows(self, epoch: int, skipped: int) -> Iterator[Arrays]:
        """The next is read while one is in use."""
        shards = np.flatnonzero(self._sizes[False])
        order = np.random.default_rng([self._seed, 0, epoch]).permutation(shards)
        with ThreadPoolExecutor(1) as thread:
            pending = None
            for number, own in enumerate(np.array_split(order, -(-len(order) // self._window))):
                if skipped < (size := self._sizes[False][own].sum()):
                    places = np.random.default_rng([self._seed, 1, epoch, number]).permutation(size)
                    ready, pending = pending, thread.submit(self._shuffled, own, places[skipped:])
                    yield from [ready.result()] if ready else ()
                skipped = max(0, skipped - size)
            yield from [pending.result()] if pending else ()

    def _shuffled(self, shards: Any, places: Any) -> Arrays:
        return [array[places] for array in self._load(np.sort(shards), held=False)]

    def _load(self, shards: Any, *, held: bool) -> Arrays:
        if held in self._kept:
            return self._kept[held]
        parts = []
        for shard in map(int, shards):
            places = np.random.default_rng([self._seed, 2, shard]).permutation(self._counts[shard])
            chosen = (places < self._sizes[True][shard]) == held
            parts.append([array[chosen] for array in self._read(shard)])
        arrays = [np.concatenate(column) for column in zip(*parts, strict=True)]
        if len(shards) == np.count_nonzero(self._sizes[held]):
            self._kept[held] = arrays
        return arrays

    def _batched(self, windows: Iterable[Arrays]) -> Iterator[Arrays]:
        """Only the last batch may be smaller."""
        rest: Arrays = []
        for window in windows:
            start = 0
            while start < len(window[0]):
                stop = start + self._batch_size - (len(rest[0]) if rest else 0)
                batch = [array[start:stop] for array in window]
                if rest:
                    batch = [np.concatenate(pair) for pair in zip(rest, batch, strict=True)]
                start, rest = stop, batch if len(batch[0]) < self._batch_size else []
                if not rest:
                    yield batch
        if rest:
            yield rest
