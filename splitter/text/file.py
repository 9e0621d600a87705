"""One text input, read either where it lies or from the job's copy of it."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO, cast

from gpushard.base.storage import PIPE
from gpushard.formats import format_table
from gpushard.formats.text import BLOCK

_COUNT_LINES_UP_TO = 1 << 29


@dataclass(frozen=True)
class TextFile:
    origin: str  # as the user knows it
    size: int
    copy: Path | None = None

    def __str__(self) -> str:
        return "the piped input" if self.origin == PIPE else self.origin

    @property
    def plain_name(self) -> str:
        path = PurePath(self.origin)
        compressed = format_table.for_name(path.name).compression
        return "stdin" if self.origin == PIPE else path.stem if compressed else path.name

    def open(self) -> BinaryIO:
        if self.copy is None:
            return open(self.origin, "rb", buffering=0)
        from gpushard.splitter.text.gzip_copy import CopyReader

        return cast(BinaryIO, CopyReader(self.copy, self.size))

    def locate(self, offset: int) -> str:
        """A place in the text; with its line number, unless counting up to it would take long."""
        byte = f"byte {offset:,}" + (" of the text" if self.copy else "")
        if offset > _COUNT_LINES_UP_TO:
            return f"{self}, {byte}"
        with self.open() as file:
            lines = sum(
                file.read(min(BLOCK, offset - at)).count(b"\n") for at in range(0, offset, BLOCK)
            )
        return f"{self}, line {lines + 1:,} ({byte})"
