"""The interfaces that a format's module can implement.

The module itself is the implementation: each method below corresponds to a function of the module.
A format's row in `format_table` says which interfaces the format has.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol

from gpushard.base.json_types import JsonObject
from gpushard.base.remote.files import File
from gpushard.formats.arrays import Arrays, ArraySpec, Contents, Members, Selection, StoredArray
from gpushard.formats.headers import Header, Part, Survey
from gpushard.formats.volumes.volume import Put, Target, Volume

if TYPE_CHECKING:
    from gpushard.formats.arrow import Field, Schema, Table

#: Where a table file's groups of rows lie, in a form that JSON can hold and the format defines.
TableIndex = Sequence[Sequence[int]]


class Compression(Protocol):
    """A compression format, such as gzip."""

    def decompressed(self, stream: BinaryIO, size: int) -> Iterator[bytes]:
        """Yield the decompressed data in blocks of `size` bytes.

        Raise EOFError if the stream is truncated, and ValueError if it is damaged.
        """

    def lacks_end(self, head: bytes, tail: bytes) -> bool:
        """Return whether a file was truncated between two blocks.

        Decompression alone cannot detect such a truncation.

        `head` and `tail` hold at least the first and the last 16 bytes of the file.
        """

    def compressed(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the bytes of a complete compressed file that holds the chunks."""


class ArrayFormat(Protocol):
    """A format that holds named arrays, such as HDF5."""

    def choose(
        self, path: Path, inner: str | None, names: Sequence[str], *, as_stored: bool
    ) -> Selection:
        """Return the arrays of an input that the user selected.

        Args:
            path: The input file.
            inner: The path within the file, if the user wrote FILE:/INNER.
            names: The values of --dataset.
            as_stored: If True, accept arrays whose first axis does not seem to be the records.
        """

    def opened(self, path: Path, members: Members | None = None) -> AbstractContextManager[Arrays]:
        """Open the selected arrays of an input. Without `members`, open every array of a result."""

    def attributes(self, array: StoredArray) -> bytes:
        """Serialise an open array's attributes for `write`. Return b"" if there are none."""

    def check(self, columns: Mapping[str, ArraySpec]) -> None:
        """Raise UsageError if the format cannot hold these arrays."""

    def write(self, path: Path, contents: Contents) -> None:
        """Create a file with these contents."""


class VolumeFormat(Protocol):
    """A format that holds an image or a volume, such as TIFF."""

    def opened(self, path: Path, inner: str | None) -> AbstractContextManager[Volume]:
        """Open a volume. `inner` selects one volume in a file that holds several."""

    def stored_axes(self, target: Target, preferred_axes: str) -> str:
        """Return the order of axes that the format can store and is nearest to `preferred_axes`.

        Raise UsageError if the format cannot hold the target.
        """

    def created(self, path: Path, format: str, target: Target) -> AbstractContextManager[Put]:
        """Create a volume in the named format, and provide a function that writes one box."""


class TableFormat(Protocol):
    """A format that holds typed columns in groups of rows, such as Parquet."""

    def build_index(self, file: File) -> TableIndex:
        """Return what `describe` and `read` would need many reads to find. It may be empty."""

    def describe(
        self, file: File, index: TableIndex | None = None
    ) -> tuple[Schema, list[tuple[int, int]]]:
        """Return the file's schema, and the numbers of rows and bytes in each row group."""

    def read(
        self,
        file: File,
        groups: Sequence[int] | None,
        columns: Sequence[str] | None,
        index: TableIndex | None = None,
    ) -> Iterator[Table]:
        """Yield the selected row groups and columns as tables of a few MB. None selects all."""

    def can_hold(self, field: Field) -> bool:
        """Return whether the format can store a column of this field's type."""

    def write(self, path: Path, schema: Schema, tables: Iterable[Table]) -> None:
        """Write the tables, which all have this schema, to one file."""


class HeadedFormat(Protocol):
    """A format, such as VCF, whose records refer to definitions in the header.

    To join files of such a format, their headers must be united.
    """

    #: Matches the start of a header line.
    HEADER_LINE: re.Pattern[bytes]

    def is_record(self, line: bytes) -> bool:
        """Return whether a line of text begins like a record of this format."""

    def header(self, path: Path) -> Header:
        """Read a file's header."""

    def survey(self, path: Path, header_override: Header | None = None) -> Survey:
        """Read every record of a file. `header_override` replaces the file's own header."""

    def unite(self, file_headers: Sequence[Header], *, first_wins: bool) -> list[bytes]:
        """Return the lines of one header that is valid for the records of all the files.

        If two headers conflict, raise an error, or with `first_wins` keep the earlier line.
        """

    def with_true_order(
        self, united: list[bytes], parts: Iterable[tuple[Header, Callable[[], JsonObject]]]
    ) -> list[bytes]:
        """Return the united header, without any sort order that the joined records do not have.

        Args:
            united: The lines that `unite` returned.
            parts: For each file, its header and a function that returns its `Survey.order`.
        """


class PackedFormat(HeadedFormat, Protocol):
    """The binary form of a headed format, as BAM is of SAM.

    A "place" is a position in such a file, as a number that only the format's module interprets.
    """

    def text(self, path: Path) -> Iterator[bytes]:
        """Yield all records as text, in blocks of whole lines."""

    def cuts(
        self, path: Path, shard_count: int, shard_records: int | None
    ) -> list[tuple[int, int, int]]:
        """Return the start of each shard, followed by the end of the last shard.

        Each entry is a record number, a place and an approximate byte offset. If `shard_records` is
        set, each shard has about that many records. Otherwise there are up to `shard_count` shards.
        """

    def first_cuts(self, path: Path, ends: Sequence[int]) -> list[tuple[int, int]]:
        """Return the shard boundaries for a trial, each as a record number and a place.

        The first boundary is the first record. Then, for each record number in `ends`, comes the
        first read that begins at or after that number, or the end of the file if there is none.
        """

    def lines(self, path: Path, place: int, count: int) -> Iterator[str]:
        """Yield `count` records as lines of text, starting at `place`."""

    def names(self, path: Path, place: int, count: int) -> Iterator[str]:
        """Yield the read names of `count` records, starting at `place`."""

    def copy(
        self, path: Path, start: int, stop: int, target: Path, alive: Callable[[], None]
    ) -> None:
        """Write the header of `path` and its records between two places to `target`.

        `alive` is called regularly, to report progress.
        """

    def joined(
        self, header_lines: list[bytes], parts: Iterable[Part], scratch: Path
    ) -> Iterator[bytes]:
        """Yield the bytes of one file with this header and the records of all parts.

        `scratch` is a folder for temporary files, for parts that must be converted from text.
        """
