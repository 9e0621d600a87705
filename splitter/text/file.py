"""One text input, which is read either directly or from the job's copy."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO, cast

from gpushard.base.storage import PIPE
from gpushard.formats import format_table
from gpushard.formats.text import BLOCK_BYTES

#: Beyond this offset, counting lines for an error message would take too long.
_MAX_BYTES_TO_COUNT_LINES = 1 << 29


@dataclass(frozen=True)
class TextFile:
    """A text input. Sizes and offsets refer to the uncompressed text."""

    #: The path that the user knows, or `PIPE`.
    origin: str
    size: int
    #: The job's seekable copy of a compressed or piped input. See `gzip_copy`.
    copy: Path | None = None

    def __str__(self) -> str:
        return "the piped input" if self.origin == PIPE else self.origin

    @property
    def plain_name(self) -> str:
        """The file's name without a compression suffix, or "stdin" for a pipe."""
        if self.origin == PIPE:
            return "stdin"
        path = PurePath(self.origin)
        return path.stem if format_table.for_file_name(path.name).compression else path.name

    def open(self) -> BinaryIO:
        """Open the uncompressed text as a seekable binary file."""
        if self.copy is None:
            return open(self.origin, "rb", buffering=0)
        from gpushard.splitter.text.gzip_copy import CopyReader

        return cast(BinaryIO, CopyReader(self.copy, self.size))

    def locate(self, offset: int) -> str:
        """Describe an offset for a message, with the line number if that is quick to find."""
        byte = f"byte {offset:,}"
        if self.copy:
            byte += " of the text"
        if offset > _MAX_BYTES_TO_COUNT_LINES:
            return f"{self}, {byte}"
        line_number = 1
        with self.open() as file:
            for block_start in range(0, offset, BLOCK_BYTES):
                line_number += file.read(min(BLOCK_BYTES, offset - block_start)).count(b"\n")
        return f"{self}, line {line_number:,} ({byte})"
