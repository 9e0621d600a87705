"""Find a folder's files, at any depth and in natural order."""

import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gpushard.base import InputError, storage
from gpushard.base.remote.files import File, Folder, RemoteFolder
from gpushard.formats.webdataset import split_name
from gpushard.job.paths import MARKER
from gpushard.splitter.patterns import natural_key

#: A regular expression that matches nothing.
_NEVER = "(?!)"


class Found(NamedTuple):
    """A file that a scan has found, or a folder that counts as a file."""

    #: The path within the folder that was scanned.
    path: str
    size: int
    #: See `filelists.Entry`.
    version: str
    #: The folder that was scanned, or the subfolder itself if it is remote and counts as a file.
    origin: Folder

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def place(self) -> File | Folder:
        """The file or folder that was found."""
        if isinstance(self.origin, Path):
            return self.origin / self.path
        return self.origin.file(self.path) if self.version else self.origin


@dataclass
class Scan:
    """A search for files. It visits each folder only once, and skips job folders."""

    #: The --glob patterns. If there are none, every file matches.
    globs: Sequence[str]
    #: The real paths or URLs of files and folders to skip.
    excluded: Sequence[str]
    #: Given a matching folder, returns whether to list the folder itself, like a file.
    counts_as_file: Callable[[Folder], object] = lambda _: False
    #: Whether a broken link is listed. Otherwise it is an error.
    allows_broken_links: bool = False
    #: Whether files that share a key must be neighbours, for --group-by stem.
    by_stem: bool = False
    #: The number of entries skipped so far because their names begin with a dot.
    hidden_count: int = 0
    #: For each combination of mode and group ID seen so far, one file or folder that has it.
    example_by_access: dict[tuple[int, int], str] = field(default_factory=dict)
    #: The device and inode of each folder visited so far.
    _visited: set[tuple[int, int]] = field(default_factory=set)

    def files(self, root: Folder) -> Iterator[Found]:
        """Yield each matching file. A remote folder's mark of completeness is left out."""
        if isinstance(root, Path):
            return self._local_files(root, "")
        all_found = self._remote_files(root, root, "")
        if storage.SUCCESS in self.globs:
            return all_found
        return (found for found in all_found if found.size or found.name != storage.SUCCESS)

    def _local_files(self, root: Path, prefix: str) -> Iterator[Found]:
        """Yield the files of the subfolder `prefix`, which is empty or ends with a slash."""
        folder = os.path.join(root, prefix)
        for name, is_folder in self._enter(folder):
            is_match = self.matches(name, prefix + name)
            if not is_match and not is_folder:
                continue
            path = folder + name
            if name.startswith(".") and not self._wants_hidden:
                self.hidden_count += 1
            elif is_folder and is_match and self.counts_as_file(Path(path)):
                if not os.path.exists(os.path.join(path, MARKER)):
                    yield Found(prefix + name, 0, "", root)
            elif is_folder:
                yield from self._local_files(root, f"{prefix}{name}/")
            else:
                status = self._status(path)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    self.example_by_access.setdefault((status.st_mode, status.st_gid), path)
                    yield Found(prefix + name, status.st_size, str(status.st_mtime_ns), root)

    def _remote_files(
        self, root: RemoteFolder, folder: RemoteFolder, prefix: str
    ) -> Iterator[Found]:
        """Do what `_local_files` does for `folder`, which is the subfolder `prefix` of `root`."""
        if MARKER in folder.objects:
            return
        subfolders = folder.subfolders()
        # A store can have an object and a folder of the same name.
        is_folder = {name: False for name in folder.objects if "/" not in name}
        is_folder |= dict.fromkeys(subfolders.keys() - is_folder.keys(), True)
        for name in self._in_order(is_folder):
            is_match = self.matches(name, prefix + name)
            if f"{folder}/{name}" in self.excluded or not (is_match or name in subfolders):
                continue
            if name.startswith(".") and not self._wants_hidden:
                self.hidden_count += 1
                continue
            if is_match and not is_folder[name]:
                yield Found(prefix + name, *folder.objects[name], root)
            if subfolder := subfolders.get(name):
                if is_match and self.counts_as_file(subfolder):
                    yield Found(prefix + name, 0, "", subfolder)
                else:
                    yield from self._remote_files(root, subfolder, f"{prefix}{name}/")

    def matches(self, name: str, relative_path: str) -> bool:
        """Return whether a file matches. A pattern with a slash is tested against the path."""
        if not self.globs:
            return True
        return bool(self._name_pattern.match(name) or self._path_pattern.match(relative_path))

    def _enter(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Yield the name of each entry that is not excluded, and whether the entry is a folder."""
        status = os.stat(folder)
        folder_id = (status.st_dev, status.st_ino)
        if folder_id in self._visited:  # A link has led to this folder before.
            return
        self._visited.add(folder_id)
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries}
        if MARKER in is_folder:  # This is a job folder.
            return
        self.example_by_access.setdefault((status.st_mode, status.st_gid), folder)
        real_folder = os.path.realpath(folder)
        excluded_names = {
            os.path.basename(path) for path in self.excluded if os.path.dirname(path) == real_folder
        }
        for name in self._in_order(is_folder):
            if name not in excluded_names and not name.startswith(storage.TEMPORARY):
                yield name, is_folder[name]

    def _in_order(self, is_folder: dict[str, bool]) -> list[str]:
        """Sort the names of one folder's entries."""

        def stem_first(name: str) -> tuple[str, bool, str]:
            return natural_key(split_name(name)[0]), is_folder[name], natural_key(name)

        return sorted(is_folder, key=stem_first if self.by_stem else natural_key)

    def _status(self, path: str) -> os.stat_result:
        try:
            return os.stat(path)
        except FileNotFoundError:
            if self.allows_broken_links:
                return os.lstat(path)
            raise InputError(
                f"{path} is a broken link. Fix it, or leave it out with --glob."
            ) from None

    @cached_property
    def _wants_hidden(self) -> bool:
        return any(part.startswith(".") for glob in self.globs for part in glob.split("/"))

    @cached_property
    def _name_pattern(self) -> re.Pattern[str]:
        return self._compile_globs(with_slash=False)

    @cached_property
    def _path_pattern(self) -> re.Pattern[str]:
        return self._compile_globs(with_slash=True)

    def _compile_globs(self, *, with_slash: bool) -> re.Pattern[str]:
        """Combine either the patterns that contain a slash, or the patterns that do not."""
        globs = [glob.removeprefix("**/") for glob in self.globs]
        patterns = [fnmatch.translate(glob) for glob in globs if ("/" in glob) == with_slash]
        return re.compile("|".join(patterns) or _NEVER)
