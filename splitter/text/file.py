"""One text input, which is read either directly or from the job's copy."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO, cast

from gpushard.base.remote.files import RemoteFile, open_file
from gpushard.base.storage import PIPE
from gpushard.formats import format_table
from gpushard.formats.text import BLOCK_BYTES
from gpushard.job import Input

#: Beyond this offset, counting lines for an error message would take too long.
_MAX_BYTES_TO_COUNT_LINES = 1 << 29
_MAX_REMOTE_BYTES_TO_COUNT_LINES = 1 << 22


@dataclass(frozen=True)
class TextFile:
    """A text input. Sizes and offsets refer to the uncompressed text."""

    #: The path that the user knows, or `PIPE`.
    origin: str
    size: int
    #: The job's seekable copy of a compressed or piped input. See `gzip_copy`.
    copy: Path | None = None
    #: The object to read, if the input is named by URL and there is no copy.
    remote: RemoteFile | None = None

    def __str__(self) -> str:
        return "the piped input" if self.origin == PIPE else self.origin

    @property
    def plain_name(self) -> str:
        """The file's name without a compression suffix, or "stdin" for a pipe."""
        if self.origin == PIPE:
            return "stdin"
        path = PurePath(self.origin)
        return path.stem if format_table.for_file_name(path.name).compression else path.name

    @classmethod
    def of(cls, entry: Input) -> "TextFile":
        """Return the text of an input that is read directly."""
        remote = entry.file if isinstance(entry.file, RemoteFile) else None
        return cls(entry.path, entry.size, remote=remote)

    def open(self, will_read: range = range(0)) -> BinaryIO:
        """Open the uncompressed text as a seekable binary file. `will_read` is fetched ahead."""
        if self.copy is None:
            return open_file(self.remote or Path(self.origin), [[will_read]])
        from gpushard.splitter.text.gzip_copy import CopyReader

        return cast(BinaryIO, CopyReader(self.copy, self.size))

    def locate(self, offset: int) -> str:
        """Describe an offset for a message, with the line number if that is quick to find."""
        byte = f"byte {offset:,}"
        if self.copy:
            byte += " of the text"
        if offset > (
            _MAX_REMOTE_BYTES_TO_COUNT_LINES if self.remote else _MAX_BYTES_TO_COUNT_LINES
        ):
            return f"{self}, {byte}"
        line_number = 1
        with self.open() as file:
            for block_start in range(0, offset, BLOCK_BYTES):
                line_number += file.read(min(BLOCK_BYTES, offset - block_start)).count(b"\n")
        return f"{self}, line {line_number:,} ({byte})"
