"""Write an output folder that holds each shard's result as a numbered file."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from gpushard.formats import format_table
from gpushard.job import ResultKind
from gpushard.merger.results import Result


def prepare(results: Sequence[Result], path: Path) -> Callable[[], None]:
    """Return a function that copies the non-empty results into a new folder at `path`."""

    def write() -> None:
        path.mkdir()
        for result in results:
            if result.receipt.size:
                name = f"part-{result.label}{_suffix(result)}"
                shutil.copyfile(result.verified_path(), path / name)

    return write


def _suffix(result: Result) -> str:
    if format := result.format or format_table.detect_file(result.verified_path()):
        return format.suffixes[0]
    return ".txt" if result.receipt.kind == ResultKind.TEXT else ".bin"
