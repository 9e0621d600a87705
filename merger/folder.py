"""Gather results that are folders of files into one folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from gpushard.base import Error, storage
from gpushard.merger.results import Result


def write(results: Sequence[Result], path: Path) -> None:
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
