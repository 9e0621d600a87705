"""Find a folder's files, at any depth and in natural order."""

import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpushard.base import InputError, storage
from gpushard.job.paths import MARKER

_DIGITS = re.compile(r"[0-9]+")
#: Numbers are padded to this many digits for sorting.
_SORTED_DIGITS = 20
#: A regular expression that matches nothing.
_NEVER = "(?!)"


def _natural_key(name: str) -> str:
    """Return a sort key that puts 2 before 10. The name itself breaks ties, such as 1 and 01."""
    padded = _DIGITS.sub(lambda digits: digits[0].zfill(_SORTED_DIGITS), name)
    return padded + "\0" + name


@dataclass
class Scan:
    """A search for files. It visits each folder only once, and skips job folders."""

    #: The --glob patterns. If there are none, every file matches.
    globs: Sequence[str]
    #: The real paths of files and folders to skip.
    excluded: Sequence[str]
    #: Given a matching folder's path, returns whether to list the folder itself, like a file.
    counts_as_file: Callable[[str], object] = lambda _: False
    #: Whether a broken link is listed. Otherwise it is an error.
    allows_broken_links: bool = False
    #: The number of entries skipped so far because their names begin with a dot.
    hidden_count: int = 0
    #: For each combination of mode and group ID seen so far, one file or folder that has it.
    example_by_access: dict[tuple[int, int], str] = field(default_factory=dict)
    #: The device and inode of each folder visited so far.
    _visited: set[tuple[int, int]] = field(default_factory=set)

    def files(self, root: str, prefix: str = "") -> Iterator[tuple[str, str, os.stat_result]]:
        """Yield the name, the path relative to `root` and the status of each matching file.

        `prefix` is for the recursion. It is the subfolder to scan, with a trailing slash.
        """
        folder = os.path.join(root, prefix)
        wants_hidden = any(part.startswith(".") for glob in self.globs for part in glob.split("/"))
        for name, is_folder in self._enter(folder):
            is_match = self.matches(name, prefix + name)
            if not is_match and not is_folder:
                continue
            path = folder + name
            if name.startswith(".") and not wants_hidden:
                self.hidden_count += 1
            elif is_folder and is_match and self.counts_as_file(path):
                if not os.path.exists(os.path.join(path, MARKER)):
                    yield name, prefix + name, os.stat(path)
            elif is_folder:
                yield from self.files(root, f"{prefix}{name}/")
            else:
                status = self._status(path)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    self.example_by_access.setdefault((status.st_mode, status.st_gid), path)
                    yield name, prefix + name, status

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
        for name in sorted(is_folder, key=_natural_key):
            if name not in excluded_names and not name.startswith(storage.TEMPORARY):
                yield name, is_folder[name]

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
