"""An output folder that holds each shard's result as a numbered part."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from gpushard.formats import format_table
from gpushard.job import ResultKind
from gpushard.merger.results import Result


def prepare(results: Sequence[Result], path: Path) -> Callable[[], None]:
    def write() -> None:
        path.mkdir()
        for result in (one for one in results if one.receipt.size):
            format = result.format or format_table.of_file(result.verified())
            usual = ".txt" if result.receipt.kind == ResultKind.TEXT else ".bin"
            name = f"part-{result.label}{format.suffixes[0] if format else usual}"
            shutil.copyfile(result.verified(), path / name)

    return write
