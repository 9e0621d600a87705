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


def natural(name: str) -> str:
    """A sort key that puts 2 before 10. The name itself settles ties, as between 1 and 01."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name) + "\0" + name


@dataclass
class Scan:
    globs: Sequence[str]
    excluded: Sequence[str]  # real paths
    is_one: Callable[[str], object] = lambda _: False  # whether a folder counts as a file
    hidden: int = 0  # how many were passed over
    allows_broken_links: bool = False
    #: One of the files or folders that were met, for each mode and group.
    by_access: dict[tuple[int, int], str] = field(default_factory=dict)
    _seen: set[tuple[int, int]] = field(default_factory=set)

    def files(self, root: str, prefix: str = "") -> Iterator[tuple[str, str, os.stat_result]]:
        """The name, the path from `root` and the status of each file that matches."""
        folder = os.path.join(root, prefix)
        here = os.stat(folder)
        if (here.st_dev, here.st_ino) in self._seen:  # reached before, through a link
            return
        self._seen.add((here.st_dev, here.st_ino))
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries}
        if MARKER in is_folder:  # a job folder
            return
        self.by_access.setdefault((here.st_mode, here.st_gid), folder)
        real = os.path.realpath(folder)
        excluded = {os.path.basename(p) for p in self.excluded if os.path.dirname(p) == real}
        wants_hidden = any(part[:1] == "." for glob in self.globs for part in glob.split("/"))
        for name in sorted(is_folder, key=natural):
            if name in excluded or name.startswith(storage.TEMPORARY):
                continue
            matches = self.matches(name, prefix + name)
            if not (matches or is_folder[name]):
                continue
            if name[0] == "." and not wants_hidden:
                self.hidden += 1
            elif is_folder[name] and matches and self.is_one(folder + name):
                if not os.path.exists(os.path.join(folder, name, MARKER)):
                    yield name, prefix + name, os.stat(folder + name)
            elif is_folder[name]:
                yield from self.files(root, f"{prefix}{name}/")
            else:
                status = self._status(folder + name)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    self.by_access.setdefault((status.st_mode, status.st_gid), folder + name)
                    yield name, prefix + name, status

    def _status(self, path: str) -> os.stat_result:
        try:
            return os.stat(path)
        except FileNotFoundError:
            if self.allows_broken_links:
                return os.lstat(path)
            raise InputError(
                f"{path} is a broken link. Mend it, or leave it out with --glob."
            ) from None

    def matches(self, name: str, path: str) -> bool:
        by_name, by_path = self._matchers
        return bool(not self.globs or by_name(name) or by_path(path))

    @cached_property
    def _matchers(self) -> list[Callable[[str], object]]:
        return [self._matcher(with_slash=False), self._matcher(with_slash=True)]

    def _matcher(self, *, with_slash: bool) -> Callable[[str], object]:
        globs = [glob.removeprefix("**/") for glob in self.globs]
        patterns = [fnmatch.translate(glob) for glob in globs if ("/" in glob) == with_slash]
        return re.compile("|".join(patterns) or "(?!)").match
