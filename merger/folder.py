"""Gather results that are folders of files into one folder."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpushard.base import storage
from gpushard.base.errors import Error
from gpushard.merger.results import Part


def write(parts: Sequence[Part], path: Path, provenance: Mapping[str, object]) -> None:
    path.mkdir()
    for part in parts:
        for file in storage.files_under(part.verified()):
            name = file.relative_to(part.path)
            try:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (path / name).touch(exist_ok=False)
                if (path / name).is_dir():
                    raise FileExistsError
            except (FileExistsError, NotADirectoryError):
                raise _clash(parts, part, name) from None
            shutil.copy(file, path / name)


def _clash(parts: Sequence[Part], later: Part, name: Path) -> Error:
    earlier = next(
        part
        for part in parts
        if (part.path / name).exists() or any((part.path / up).is_file() for up in name.parents)
    )
    return Error(
        f"Shards {earlier.record.shard} and {later.record.shard} both wrote {name}. Make the "
        "command name each file after its input, or after {shard}, and run it with --restart."
    )
