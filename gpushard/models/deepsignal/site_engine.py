"""What the engines that call sites and that extract them have in common."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import PrepareEach, PreparingEngine
from gpushard.job import InputWarning
from gpushard.models.deepsignal.rows import SiteArrays


class SiteFeed(Protocol):
    """A reader that turns shards into the network's inputs."""

    @property
    def preparer(self) -> Callable[[Any], object]:
        """The costly step of the reading. See `PreparingEngine`."""

    def batches(
        self, index: int, size: int, prepare_each: PrepareEach, warnings: list[InputWarning]
    ) -> Iterator[Batch[SiteArrays]]:
        """Yield a shard's sites in batches of `size`, and append to `warnings` along the way."""


class SiteEngine(PreparingEngine):
    """An engine that takes its batches, its preparer and its input warnings from a feed."""

    def __init__(self, feed: SiteFeed) -> None:
        self._feed = feed
        self._warnings: dict[int, list[InputWarning]] = {}  # by shard
        self.preparer = feed.preparer

    def prepared_batches(
        self, index: int, size: int, prepare_each: PrepareEach
    ) -> Iterator[Batch[SiteArrays]]:
        self._warnings[index] = []
        return self._feed.batches(index, size, prepare_each, self._warnings[index])

    def input_warnings(self, index: int) -> list[InputWarning]:
        return self._warnings.pop(index)
