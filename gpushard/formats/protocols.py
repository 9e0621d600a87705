"""What a format's module can offer. Its row in `kinds` says which of these it does."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from gpushard.formats.arrays import Arrays, Column, Contents, Members, Selection
from gpushard.formats.headers import Header, Part, Survey
from gpushard.formats.volumes.volume import Put, Target, Volume


class Compression(Protocol):
    def decompressed(self, stream: BinaryIO, size: int) -> Iterator[bytes]:
        """Blocks of `size` bytes. Raises EOFError if cut off, and ValueError if damaged."""

    def lacks_end(self, head: bytes, tail: bytes) -> bool:
        """Whether a file's first and last 16 bytes show that it was cut off between blocks."""

    def compressed(self, chunks: Iterable[bytes]) -> Iterator[bytes]: ...


class ArrayFormat(Protocol):
    """A file of named arrays. An array needs only a `shape`, a `dtype`, and slices of its rows."""

    def choose(
        self, path: Path, inner: str | None, wanted: Sequence[str], *, as_stored: bool
    ) -> Selection:
        """The arrays that the user means by FILE:/`inner` and --dataset."""

    def opened(self, path: Path, members: Members | None = None) -> AbstractContextManager[Arrays]:
        """The chosen arrays of an input, or without `members` every array of a result."""

    def attributes(self, array: Any) -> bytes:
        """Return an opened array's attributes, if it has any, in a form that `write` restores."""

    def check(self, columns: Mapping[str, Column]) -> None:
        """Refuse arrays that the format cannot hold."""

    def write(self, path: Path, contents: Contents) -> None: ...


class VolumeFormat(Protocol):
    def opened(self, path: Path, inner: str | None) -> AbstractContextManager[Volume]: ...

    def stored_axes(self, target: Target, wanted: str) -> str:
        """The order nearest to the wanted one. It refuses a target that the format cannot hold."""

    def created(self, path: Path, format: str, target: Target) -> AbstractContextManager[Put]: ...


class TableFormat(Protocol):
    """A file of typed columns. Schemas and tables are pyarrow's."""

    def describe(self, path: Path) -> tuple[Any, list[tuple[int, int]]]:
        """The schema, and the rows and bytes of each group of rows."""

    def read(
        self, path: Path, groups: Sequence[int] | None, columns: Sequence[str] | None
    ) -> Iterator[Any]:
        """Those groups' rows as tables of a few MB. None stands for all."""

    def can_hold(self, field: Any) -> bool: ...

    def write(self, path: Path, schema: Any, tables: Iterable[Any]) -> None: ...


class HeadedFormat(Protocol):
    """A format whose header defines what its records refer to, so that headers must be united."""

    HEADER_LINE: re.Pattern[bytes]

    def is_record(self, line: bytes) -> bool: ...

    def header(self, path: Path) -> Header: ...

    def survey(self, path: Path, above: Header | None = None) -> Survey:
        """Read every record. `above` stands in for the file's own header."""

    def unite(self, found: Sequence[Header], *, first_wins: bool) -> list[bytes]:
        """Raises if two headers conflict, unless `first_wins`."""

    def with_true_order(
        self, united: list[bytes], parts: Iterable[tuple[Header, Callable[[], dict[str, Any]]]]
    ) -> list[bytes]:
        """Each part has its own header, and a function that gives its survey's `order`."""


class PackedFormat(HeadedFormat, Protocol):
    """The binary form of a headed format. A place is a number that only the module understands."""

    def text(self, path: Path) -> Iterator[bytes]:
        """The records as lines."""

    def cuts(self, path: Path, count: int, each: int | None) -> list[tuple[int, int, int]]: ...

    def first_cuts(self, path: Path, ends: Sequence[int]) -> list[tuple[int, int]]: ...

    def lines(self, path: Path, place: int, count: int) -> Iterator[str]: ...

    def names(self, path: Path, place: int, count: int) -> Iterator[str]: ...

    def copy(
        self, path: Path, start: int, stop: int, target: Path, alive: Callable[[], None]
    ) -> None: ...

    def joined(self, top: list[bytes], parts: Iterable[Part], scratch: Path) -> Iterator[bytes]:
        """The bytes of one file. `scratch` is a folder for parts that must be converted first."""
