"""Find repeats among any number of items, by keeping a sample of the items' hashes.

The sample is chosen by the hash, so it has either both of two equal items or neither.
"""

import numpy as np

_MAX_SAMPLED_ITEMS = 1 << 19


class HashSample:
    """A sample of items in bounded memory. Each item has a hash, and a number as its tag."""

    def __init__(self) -> None:
        self._hashes = np.empty(0, np.uint64)
        self._tags = np.empty(0, np.int32)
        #: The items whose hashes are at most this value are in the sample.
        self._max_hash = np.uint64(2**64 - 1)

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, hashes: np.ndarray, tags: np.ndarray | int) -> None:
        """Add some items, with a tag for each or one tag for all."""
        is_sampled = hashes <= self._max_hash
        new_tags = np.broadcast_to(tags, hashes.shape)[is_sampled]
        self._hashes = np.concatenate([self._hashes, hashes[is_sampled]])
        self._tags = np.concatenate([self._tags, new_tags.astype(np.int32)])
        while len(self._hashes) > _MAX_SAMPLED_ITEMS:
            self._max_hash >>= np.uint64(1)
            stays = self._hashes <= self._max_hash
            self._hashes = self._hashes[stays]
            self._tags = self._tags[stays]

    def repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each repeat in the sample, the tag of the earlier item and of the later."""
        order = np.argsort(self._hashes, kind="stable")
        earlier = np.flatnonzero(np.diff(self._hashes[order]) == 0)
        return self._tags[order[earlier]], self._tags[order[earlier + 1]]
