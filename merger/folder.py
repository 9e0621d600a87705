"""Outputs that are folders: the files that shards wrote, or each shard's result as a part."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from gpushard.base import Error, UsageError, storage
from gpushard.formats import kinds as formats
from gpushard.job import ResultKind
from gpushard.merger.results import Result


def gather(results: Sequence[Result], path: Path) -> None:
    path.mkdir()
    for result in results:
        for file in storage.files_under(result.verified()):
            name = file.relative_to(result.path)
            try:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (path / name).touch(exist_ok=False)
                if (path / name).is_dir():
                    raise FileExistsError
            except (FileExistsError, NotADirectoryError):
                raise _clash(results, result, name) from None
            shutil.copy(file, path / name)


def parts(results: Sequence[Result], path: Path) -> Callable[[], None]:
    if any(
        one.receipt.kind in (ResultKind.ARRAYS, ResultKind.TABLE, ResultKind.CELLS)
        for one in results
    ):
        raise UsageError(
            "These results are columns, not files, so -o must name a file, such as out.parquet."
        )

    def write() -> None:
        path.mkdir()
        for result in (one for one in results if one.receipt.size):
            format = result.format or formats.of_file(result.verified())
            usual = ".txt" if result.receipt.kind == ResultKind.TEXT else ".bin"
            name = f"part-{result.receipt.shard:06}{format.suffixes[0] if format else usual}"
            shutil.copyfile(result.verified(), path / name)

    return write


def _clash(results: Sequence[Result], later: Result, name: Path) -> Error:
    earlier = next(
        result
        for result in results
        if (result.path / name).exists() or any((result.path / up).is_file() for up in name.parents)
    )
    return Error(
        f"Shards {earlier.receipt.shard} and {later.receipt.shard} both wrote {name}. Make the "
        "command name each file after its input, or after {shard}, and run it with --restart."
    )
