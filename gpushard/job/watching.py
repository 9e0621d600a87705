"""Watch a running worker's dependencies, cheaply enough to check them for every shard."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpushard.job import baselines, dependencies
from gpushard.job.dependencies import Dependencies, Dependency, Role
from gpushard.job.paths import Job

#: With more names than this in one folder, listing the folder is quicker than looking up each name.
_MANY_NAMES = 500


class Watch:
    """A comparison of the files on disk with the dependencies that a generation expects."""

    def __init__(self, job: Job, generation: int, expected: Dependencies) -> None:
        self.expected = expected
        self._job = job
        self._generation = generation
        self._written: set[str] = set()  # The names of the files that workers are known to write.
        # For each file, the latest stamp at which the content was as expected. A file that is only
        # touched is therefore hashed once, and not again for every shard.
        self._verified_stamps = {file.name: file.stamp for file in expected.files}
        self._absent = AbsentNames(expected.absent.items())

    def stamps(self) -> dict[str, str | None]:
        """Return the current stamp of each file that a running worker may still read."""
        return {
            file.name: file.current_stamp()
            for file in self.expected.files
            if not file.loaded_once and file.name not in self._written
        }

    def check(self, *, is_loading: bool = False) -> None:
        """Raise ChangedError if a dependency has changed. Files that a worker writes are exempt.

        Files that the worker reads only once are checked only if `is_loading` is True.
        """
        self.check_code(is_loading=is_loading)
        if changed := self.changed_data():
            raise changed[0].changed_error()

    def check_code(self, *, is_loading: bool = False) -> None:
        """Do the same as `check`, but ignore data files."""
        for file in self.expected.files:
            may_be_read = is_loading or not file.loaded_once
            if file.role is not Role.DATA and may_be_read and self._has_changed(file):
                raise file.changed_error()

    def changed_data(self) -> list[Dependency]:
        """Return the data files whose content changed, except for files that a worker writes."""
        return [file for file in self.touched_data() if self._has_changed(file)]

    def touched_data(self) -> list[Dependency]:
        """Return the data files whose size or time changed, except for files that a worker writes.

        The list includes files that were absent and now have content.
        """
        touched = [
            file
            for file in self.expected.files
            if file.role is Role.DATA and file.current_stamp() != self._verified_stamps[file.name]
        ]
        for name, path in self._absent.existing():
            if dependencies.has_data(path):
                touched.append(Dependency(name, [path], dependencies.ABSENT, None, Role.DATA))
        return [file for file in touched if not self._is_written(file.name)]

    def mark_written(self, names: Iterable[str]) -> None:
        """Record that the worker writes the named files, so that no worker watches them."""
        new_names = set(names) - self._written
        self._written |= new_names
        baselines.mark_written(self._job, self._generation, new_names)

    def _is_written(self, name: str) -> bool:
        """Return whether this worker or any other has been seen to write the named file."""
        if name not in self._written and baselines.is_written(self._job, self._generation, name):
            self._written.add(name)
        return name in self._written

    def _has_changed(self, file: Dependency) -> bool:
        stamp = file.current_stamp()
        if file.name in self._verified_stamps and stamp == self._verified_stamps[file.name]:
            return False
        if not file.has_same_content():
            return True
        self._verified_stamps[file.name] = stamp
        return False


class AbsentNames:
    """A very large set of paths, most of them missing, that can be checked for existence quickly.

    The paths are held as a tree. If a folder does not exist, no path below it is looked up. Each
    subtree is built only when its folder is first found to exist.
    """

    def __init__(self, named_paths: Iterable[tuple[str, str]], folder: str = os.sep) -> None:
        """Group the paths by their first component below `folder`.

        Args:
            named_paths: Pairs of a name and an absolute path. Every path begins with `folder`.
            folder: The folder that this node of the tree stands for, with a trailing slash.
        """
        self._folder = folder
        self._paths_by_child: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._subtrees: dict[str, AbsentNames] = {}
        for name, path in named_paths:
            child = path[len(folder) :].partition(os.sep)[0]
            self._paths_by_child[child].append((name, path))

    def existing(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the path for each path that exists now."""
        for child in self._existing_children():
            if child not in self._subtrees:
                self._build_subtree(child)
            yield from self._paths_by_child[child]
            yield from self._subtrees[child].existing()

    def _build_subtree(self, child: str) -> None:
        """Move the paths below `child` into a subtree, and keep the paths of `child` itself."""
        child_folder = self._folder + child + os.sep
        named_paths = self._paths_by_child[child]
        below = [(name, path) for name, path in named_paths if len(path) > len(child_folder)]
        here = [(name, path) for name, path in named_paths if len(path) <= len(child_folder)]
        self._subtrees[child] = AbsentNames(below, child_folder)
        self._paths_by_child[child] = here

    def _existing_children(self) -> list[str]:
        children = list(self._paths_by_child)
        if len(children) > _MANY_NAMES and os.access(self._folder, os.R_OK):
            listed = {*os.listdir(self._folder), "", os.curdir, os.pardir}
            children = [child for child in children if child in listed]
        return [child for child in children if os.path.exists(self._folder + child)]
