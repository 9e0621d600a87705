"""What an input offers to a command: a shard as a stream or a file, and facts about it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpushard.base import UsageError
from gpushard.formats.text import Lines
from gpushard.interfaces.reading import Reader

if TYPE_CHECKING:
    pass


@dataclass
class InputCounts:
    """What a command was given, to hold its output against."""

    records: int = 0
    blank_lines: int = 0
    terminated: bool = True  # whether the last line had its line end


class Stager(Reader):
    """Gives a command its input."""

    streams = True  # whether a command can read a shard as it is made; if not, it is staged first

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        """A shard as a command reads it, counted into `tally` on the way."""
        raise NotImplementedError("only for a source that streams")

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        """Make a command's {input} at `path`, and call `alive` after each step."""
        with open(path, "wb") as file:
            for block in self.stream(index, tally):
                file.write(block)
                alive()

    def words(self, index: int) -> Iterator[str]:
        """A shard's records, each as a command's {record}."""
        raise UsageError("{record} needs an input that is text, or a folder.")

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        """Those of a command that only this kind of input has. `staged` is its {input}."""
        return {}

    def output_framing(self, index: int, head: bytes) -> Lines:
        """How to count the results in a command's output that begins with `head`."""
        return Lines()

    def count_reads(self, index: int) -> int | None:
        """The number of different read names in a shard, if its records have such names."""
        return None

    def holds_alignments(self, index: int) -> bool:
        """Whether a read may have several records that are not reads themselves, as in BAM."""
        return False

    def staged_bytes(self, index: int) -> int:
        """About how much room `stage` needs."""
        return self.plan.shards[index].weight

    def name(self, index: int) -> str:
        return self._path(index).name

    def output_name(self, index: int) -> str:
        return self.name(index)

    def preamble(self, index: int) -> tuple[bytes, bool]:
        """The lines above the header or first record, and whether there is a header."""
        return b"", False

    def has_heading(self, index: int) -> bool:
        """Whether a shard has a header or a schema to give a command, even if it has no records."""
        return False
