"""The interface through which a command receives a shard, as a stream or as a file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import UsageError
from gpushard.formats.text import Lines
from gpushard.interfaces.reading import Reader


@dataclass
class InputCounts:
    """Counts of a command's input, against which the command's output is checked."""

    records: int = 0
    blank_lines: int = 0
    #: Whether the last line had a line end.
    terminated: bool = True


class Stager(Reader):
    """A reader that can supply shards to a command."""

    #: Whether a command can read a shard through `stream`. If not, `stage` must write it first.
    streams = True

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        """Yield the bytes that a command reads for a shard, and add their counts to `tally`."""
        raise NotImplementedError("only for a source that streams")

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        """Write a shard to `path` as a command's {input}, and add its counts to `tally`.

        `alive` is called after each step, to show that the attempt has not stalled.
        """
        with open(path, "wb") as file:
            for block in self.stream(index, tally):
                file.write(block)
                alive()

    def record_arguments(self, index: int) -> Iterator[str]:
        """Yield the value of a command's {record} for each record of a shard."""
        raise UsageError("{record} needs an input that is text, or a folder.")

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        """Return the values of the placeholders that only this kind of input provides.

        `staged` is the path of the command's {input}.
        """
        return {}

    def output_framing(self, index: int, head: bytes) -> Lines:
        """Return the framing with which to count results in an output that begins with `head`."""
        return Lines()

    def count_reads(self, index: int) -> int | None:
        """Return the number of distinct read names in a shard, or None if records have no names."""
        return None

    def holds_alignments(self, index: int) -> bool:
        """Return whether the records are alignments, as in BAM, so that a read may have several."""
        return False

    def staged_bytes(self, index: int) -> int:
        """Estimate the disk space that `stage` needs for a shard."""
        return self.plan.shards[index].weight

    def name(self, index: int) -> str:
        """Return the file name for a command's {input}."""
        return self._path(index).name

    def output_name(self, index: int) -> str:
        """Return the default file name for a command's {output}."""
        return self.name(index)

    def preamble(self, index: int) -> tuple[bytes, bool]:
        """Return the comments and titles at the top of a file, and whether a header follows."""
        return b"", False

    def has_header_or_schema(self, index: int) -> bool:
        """Return whether a command receives a header or schema even for a shard without records."""
        return False
