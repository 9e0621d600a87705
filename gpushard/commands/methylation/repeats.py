"""Notice that the same calls were given twice, such as in a file and in its compressed copy.

Two calls are the same if they are of the same site in the same read.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gpushard.base import console
from gpushard.base.repeats import HashSample

#: The names that stand for an unknown read.
_NO_NAME = (None, "", ".", "*")
#: An odd number with well-mixed bits. Multiplying by it spreads the low bits into the high bits.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class RepeatFinder:
    """A sample of the calls of several files."""

    def __init__(self) -> None:
        self._paths: dict[str, int] = {}
        self._sample = HashSample()  # A call's tag is the number of its file.

    def add(self, path: str, calls: pa.RecordBatch) -> None:
        """Add a batch that `formats.calls.read` has read from the file at `path`."""
        positions = calls["pos"].fill_null(-1).to_numpy()
        hashes = positions.astype(np.uint64)
        for name in ("chrom", "strand", "read_strand", "read"):
            hashes = (hashes ^ _hash_texts(calls[name])) * _MIXER
        is_named = ~pc.is_in(calls["read"], pa.array(_NO_NAME)).to_numpy(zero_copy_only=False)
        file_number = self._paths.setdefault(path, len(self._paths))
        self._sample.add(hashes[(positions >= 0) & is_named], file_number)

    def warn(self) -> None:
        """Warn if any call in the sample is repeated."""
        earlier_files, later_files = self._sample.repeats()
        if not len(later_files):
            return
        paths = list(self._paths)
        first = paths[earlier_files[0]]
        second = paths[later_files[0]]
        place = f"within {first}" if first == second else f"in {first} and in {second}"
        percent = 100 * len(later_files) / len(self._sample)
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
