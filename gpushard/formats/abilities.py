"""What a format's module can offer. Its row in `kinds` says which of these it does."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

from gpushard.formats.arrays import Arrays, Contents, Members, Selection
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

    def opened(self, path: Path, members: Members | None = None) -> AbstractContextManager[Arrays]:
        """The chosen arrays of an input, or without `members` every array of a result."""

    def write(self, path: Path, contents: Contents) -> None: ...


class VolumeFormat(Protocol):
    def opened(self, path: Path, inner: str | None) -> AbstractContextManager[Volume]: ...

    def created(self, path: Path, format: str, target: Target) -> AbstractContextManager[Put]: ...
