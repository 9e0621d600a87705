"""Stage a shard in a private folder for {input}, and note what the command did in that folder."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from gpushard.base import StorageError, console, storage
from gpushard.base.remote import downloads
from gpushard.interfaces.staging import InputCounts
from gpushard.job import side_files
from gpushard.job.side_files import Finding
from gpushard.runner.messages import Progress
from gpushard.runner.workers.context import Context

#: The inode, size and modification time of each file and link in a folder, by path.
Contents = Mapping[str, tuple[int, int, int]]

_MAX_PATH_SHOWN = 200
#: Many tools record their command line, with its paths, in a header line that begins like this.
_HEADER_PREFIXES = (b"##", b"# ", b"@PG", b"@CO")


def stage(context: Context, shard: int, path: Path, input_counts: InputCounts) -> Contents:
    """Create the scratch folder, put a shard at `path` in it, and return the folder's contents."""
    try:
        context.scratch.mkdir(mode=0o700)
        needed = context.source.staged_bytes(shard)
        free = shutil.disk_usage(path.parent).free
        if needed > free:
            raise OSError(
                f"{console.size(needed)} are needed, but only {console.size(free)} are free"
            )
        context.source.stage(shard, path, input_counts, lambda: context.reply(Progress()))
        return _list_contents(context.scratch)
    except OSError as error:
        raise StorageError(
            f"Cannot copy a shard into {context.scratch.parent} for {{input}}: {error}. Use "
            "--scratch to choose a folder with more space, or split into smaller shards."
        ) from error


def note_traces(context: Context, staged: Contents, result: Path) -> None:
    """Record the files that the command wrote into the scratch folder, to tell the user later.

    If the result mentions a path in the scratch folder, record that path too, because it will soon
    be deleted. `staged` is what the folder held before the command started.
    """
    job = context.results.job
    generation = context.setup.generation
    current = _list_contents(context.scratch)
    written = [os.path.basename(path) for path in current if current[path] != staged.get(path)]
    side_files.save_finding(job, generation, Finding.BESIDE_INPUT, written)
    _note_path_into(context, context.scratch, result, Finding.NAMES_SCRATCH)


def note_downloads_named(context: Context, result: Path) -> None:
    """If the result mentions the temporary copy of an object, record that to tell the user."""
    if downloads.folder().exists():
        _note_path_into(context, downloads.folder(), result, Finding.NAMES_DOWNLOADS)


def _note_path_into(context: Context, folder: Path, result: Path, finding: Finding) -> None:
    job = context.results.job
    generation = context.setup.generation
    if side_files.is_saved(job, generation, finding):
        return
    for file in storage.files_under(result):
        if path := _find_path_into(folder, file):
            side_files.save_finding(job, generation, finding, [path])
            return


def _list_contents(folder: Path) -> Contents:
    if not folder.is_dir():
        return {}
    contents = {}
    for path in storage.files_under(folder):
        status = path.lstat()
        contents[str(path)] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return contents


def _find_path_into(folder: Path, file: Path) -> str | None:
    """Return the first path into `folder` that `file` mentions outside its header, or None."""
    folder_name = os.fsencode(folder.name)
    for chunk in storage.chunks(file):
        if folder_name not in chunk:
            continue
        for line in chunk.splitlines():
            if folder_name in line and not line.startswith(_HEADER_PREFIXES):
                _, _, rest_of_line = line.partition(folder_name)
                rest_of_path = re.match(rb"[\w./+-]*", rest_of_line)
                assert rest_of_path  # The pattern also matches an empty text.
                return str(folder) + rest_of_path[0].decode()[:_MAX_PATH_SHOWN]
    return None
