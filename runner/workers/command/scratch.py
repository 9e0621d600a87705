"""The private folder that holds a shard for {input}: fill it, and see what became of it."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from gpushard.base import StorageError, console, storage
from gpushard.interfaces.staging import InputCounts
from gpushard.job import side_files
from gpushard.job.side_files import Finding
from gpushard.runner.messages import Progress
from gpushard.runner.workers.context import Context

#: The inode, size and time of each file and link, by its path.
Contents = Mapping[str, tuple[int, int, int]]


def stage(context: Context, index: int, path: Path, tally: InputCounts) -> Contents:
    """Put a shard at `path`, and return what the folder then holds."""
    try:
        context.scratch.mkdir(mode=0o700)
        needed, free = context.source.staged_bytes(index), shutil.disk_usage(path.parent).free
        if needed > free:
            raise OSError(f"{console.size(needed)} are needed, {console.size(free)} free")
        context.source.stage(index, path, tally, lambda: context.reply(Progress()))
        return _contents(context.scratch)
    except OSError as error:
        raise StorageError(
            f"Cannot copy a shard into {context.scratch.parent} for {{input}}: {error}. Name "
            "a larger folder with --scratch, or split into smaller shards."
        ) from error


def note_traces(context: Context, staged: Contents, result: Path) -> None:
    """Note for the user what the command wrote into the folder, and whether its result names it."""
    job, generation = context.results.job, context.setup.generation
    now = _contents(context.scratch)
    written = [os.path.basename(path) for path in now if now[path] != staged.get(path)]
    side_files.remember(job, generation, Finding.BESIDE_INPUT, written)
    if not side_files.is_known(job, generation, Finding.NAMES_SCRATCH):
        paths = filter(
            None, (_first_path(file, context.scratch) for file in storage.files_under(result))
        )
        if path := next(paths, None):
            side_files.remember(job, generation, Finding.NAMES_SCRATCH, [path])


def _contents(folder: Path) -> Contents:
    found = {}
    for path in storage.files_under(folder) if folder.is_dir() else []:
        status = path.lstat()
        found[str(path)] = status.st_ino, status.st_size, status.st_mtime_ns
    return found


def _first_path(file: Path, folder: Path) -> str | None:
    """Return the first path in a file that leads into the folder.

    Header lines are passed over, as many tools record their command line there.
    """
    name = os.fsencode(folder.name)
    for chunk in storage.chunks(file):
        if name not in chunk:
            continue
        for line in chunk.splitlines():
            if name in line and not line.startswith((b"##", b"# ", b"@PG", b"@CO")):
                rest = re.match(rb"[\w./+-]*", line.partition(name)[2])
                return str(folder) + (rest[0].decode() if rest else "")
    return None
