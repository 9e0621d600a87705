"""Notice that the same calls were given twice, such as in a file and in its compressed copy.

Two calls are the same if they are of the same site in the same read. A sample of the calls is kept
in bounded memory. It is chosen by a hash, so that it has either both of two such calls or neither.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gpushard.base import console

_MAX_SAMPLED_CALLS = 1 << 19
#: The names that stand for an unknown read.
_NO_NAME = (None, "", ".", "*")
#: An odd number with well-mixed bits. Multiplying by it spreads the low bits into the high bits.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class RepeatFinder:
    """A sample of the calls of several files."""

    def __init__(self) -> None:
        self._paths: dict[str, int] = {}
        #: For each sampled call, its hash and the number of its file.
        self._hashes = np.empty(0, np.uint64)
        self._files = np.empty(0, np.int32)
        #: The calls whose hashes are at most this value are in the sample.
        self._max_hash = np.uint64(2**64 - 1)

    def add(self, path: str, calls: pa.RecordBatch) -> None:
        """Add a batch that `formats.calls.read` has read from the file at `path`."""
        positions = calls["pos"].fill_null(-1).to_numpy()
        hashes = positions.astype(np.uint64)
        for name in ("chrom", "strand", "read_strand", "read"):
            hashes = (hashes ^ _hash_texts(calls[name])) * _MIXER
        is_named = ~pc.is_in(calls["read"], pa.array(_NO_NAME)).to_numpy(zero_copy_only=False)
        sampled = hashes[(hashes <= self._max_hash) & (positions >= 0) & is_named]
        file_number = self._paths.setdefault(path, len(self._paths))
        self._hashes = np.concatenate([self._hashes, sampled])
        self._files = np.concatenate([self._files, np.full(len(sampled), file_number, np.int32)])
        while len(self._hashes) > _MAX_SAMPLED_CALLS:
            self._max_hash >>= np.uint64(1)
            stays = self._hashes <= self._max_hash
            self._hashes = self._hashes[stays]
            self._files = self._files[stays]

    def warn(self) -> None:
        """Warn if any call in the sample is repeated."""
        order = np.argsort(self._hashes, kind="stable")
        repeats = np.flatnonzero(np.diff(self._hashes[order]) == 0)
        if not len(repeats):
            return
        paths = list(self._paths)
        first, second = (paths[file] for file in self._files[order[repeats[0] : repeats[0] + 2]])
        place = f"within {first}" if first == second else f"in {first} and in {second}"
        percent = 100 * len(repeats) / len(order)
        console.warn(
            f"the same calls are given twice, {place}: about {percent:.3g}% of all calls repeat a "
            "site of the same read. They were counted each time."
        )


def _hash_texts(texts: pa.Array) -> np.ndarray:
    """Return a hash of each text. A column has few distinct texts, so only those are hashed."""
    encoded = texts.fill_null("").dictionary_encode()
    distinct = encoded.dictionary.cast(pa.binary()).to_pylist()
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, distinct), np.uint64, len(distinct))
    return hashes.take(np.asarray(encoded.indices))
