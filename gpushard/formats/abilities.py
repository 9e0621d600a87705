"""What a format's module can offer. Its row in `kinds` says which of these it does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from gpushard.formats.arrays import Column, Selection, Slab
from gpushard.formats.volumes.volume import Put, Target, Volume


class Compression(Protocol):
    def decompressed(self, stream: BinaryIO, size: int) -> Iterator[bytes]:
        """Blocks of `size` bytes. Raises EOFError if cut off, and ValueError if damaged."""

    def lacks_end(self, head: bytes, tail: bytes) -> bool:
        """Whether a file's first and last 16 bytes show that it was cut off between blocks."""

    def compressed(self, chunks: Iterable[bytes]) -> Iterator[bytes]: ...


class ArrayFormat(Protocol):
    """A file of named arrays. An array needs only a `shape`, a `dtype`, and slices of its rows."""

    def choose(self, path: Path, inner: str | None, wanted: Sequence[str]) -> Selection:
        """The arrays that the user means by FILE:/`inner` and --dataset."""

    def opened(
        self, path: Path, members: Mapping[str, str]
    ) -> AbstractContextManager[dict[str, Any]]:
        """The chosen arrays of an input."""

    def opened_result(self, path: Path) -> AbstractContextManager[dict[str, Any]]:
        """Every array of a command's output."""

    def copy_rows(
        self,
        original: Path,
        members: Mapping[str, str],
        count: int,
        slabs: Iterable[Slab],
        path: Path,
    ) -> Iterator[None]:
        """Write a file like `original` that has only these `count` rows. Yields after each slab."""

    def join(
        self,
        columns: Mapping[str, Column],
        slabs: Iterable[Slab],
        path: Path,
        like: Path | None,
        provenance: Mapping[str, object],
    ) -> None:
        """Write an output. `like` is a result in this format, whose attributes carry over."""


class VolumeFormat(Protocol):
    def opened(self, path: Path, inner: str | None) -> AbstractContextManager[Volume]: ...

    def created(self, path: Path, format: str, target: Target) -> AbstractContextManager[Put]: ...
