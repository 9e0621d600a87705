"""A shard's result as the merger reads it: verified against its receipt on the way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from gpushard.base import DamagedError, storage
from gpushard.formats import kinds as formats
from gpushard.formats.kinds import Format
from gpushard.job import Plan, Receipt
from gpushard.merger.options import MergeOptions


@dataclass(frozen=True)
class Result:
    receipt: Receipt
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / self.receipt.file

    @property
    def format(self) -> Format | None:
        """The format of a command's arrays. Other results have none."""
        return formats.named(self.receipt.kind)

    def damage(self) -> str | None:
        try:
            return self._compare(*storage.measure(self.path))
        except FileNotFoundError:
            return "the result is gone"

    def verified(self) -> Path:
        """For a format that is not read from start to end."""
        if problem := self.damage():
            raise DamagedError(f"shard {self.receipt.shard}: {problem}")
        return self.path

    def chunks(self) -> Iterator[bytes]:
        """Raises at the end if these were not the bytes that were published."""
        hasher, size = xxhash.xxh3_128(), 0
        for chunk in storage.chunks(self.path):
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        if problem := self._compare(size, hasher.hexdigest()):
            raise DamagedError(f"shard {self.receipt.shard}: {problem}")

    def _compare(self, size: int, checksum: str) -> str | None:
        if size != self.receipt.size:
            return f"the result has {size:,} bytes and was published with {self.receipt.size:,}"
        return None if checksum == self.receipt.checksum else "the result's content was altered"


@dataclass(frozen=True)
class Merge:
    """What a writer is asked for: to write at `draft` what belongs in an output called `name`."""

    plan: Plan
    results: Sequence[Result]
    draft: Path
    name: str
    options: MergeOptions
    provenance: Mapping[str, object]
