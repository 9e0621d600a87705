"""Watch a worker's dependencies while it runs, at a cost that suits a check for every shard."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpushard.job import baselines, dependencies
from gpushard.job.dependencies import Dependencies, Dependency, Role
from gpushard.job.paths import Job

#: With more absent names than this in one folder, a listing is quicker than a look-up of each.
_MANY_NAMES = 500


class Watch:
    def __init__(self, job: Job, generation: int, expected: Dependencies) -> None:
        self.expected = expected
        self._job = job
        self._generation = generation
        self._written: set[str] = set()
        # The latest stamp at which each file's content was found right, so a touch costs one read.
        self._good_stamps = {file.name: file.stamp for file in expected.files}
        self._absent = AbsentNames(expected.absent.items())

    def stamps(self) -> dict[str, str | None]:
        """Return the sizes and times of the files that a running worker may still read."""
        files = (file for file in self.expected.files if not file.loaded_once)
        return {file.name: file.stamp_now() for file in files if file.name not in self._written}

    def check(self, *, is_loading: bool = False) -> None:
        """Raise if any dependency has changed, but for those that the worker writes."""
        self.check_code(is_loading=is_loading)
        for file in self.changed_data():
            raise file.changed_error()

    def check_code(self, *, is_loading: bool = False) -> None:
        for file in self.expected.files:
            may_be_read = is_loading or not file.loaded_once
            if file.role is not Role.DATA and may_be_read and self._has_changed(file):
                raise file.changed_error()

    def changed_data(self) -> list[Dependency]:
        """Return the data files that have changed, and that no worker was seen to write."""
        return [file for file in self.touched_data() if self._has_changed(file)]

    def touched_data(self) -> list[Dependency]:
        """As `changed_data`, but by sizes and times alone."""
        touched = [
            file
            for file in self.expected.files
            if file.role is Role.DATA and file.stamp_now() != self._good_stamps[file.name]
        ]
        for name, path in self._absent.existing():
            if dependencies.has_data(path):
                touched.append(Dependency(name, [path], dependencies.ABSENT, None, Role.DATA))
        return [file for file in touched if not self._is_written(file.name)]

    def mark_written(self, names: Iterable[str]) -> None:
        new = set(names) - self._written
        self._written |= new
        baselines.mark_written(self._job, self._generation, new)

    def _is_written(self, name: str) -> bool:
        if name not in self._written and baselines.is_written(self._job, self._generation, name):
            self._written.add(name)
        return name in self._written

    def _has_changed(self, file: Dependency) -> bool:
        stamp = file.stamp_now()
        if file.name in self._good_stamps and stamp == self._good_stamps[file.name]:
            return False
        if not file.has_same_content():
            return True
        self._good_stamps[file.name] = stamp
        return False


class AbsentNames:
    """Finds which of very many paths exist. They are held as a tree, so most need no look-up."""

    def __init__(self, named_paths: Iterable[tuple[str, str]], folder: str = os.sep) -> None:
        """Each path is absolute, and begins with `folder`, which ends in a slash."""
        self._folder = folder
        self._entries: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._subtrees: dict[str, AbsentNames] = {}
        for name, path in named_paths:
            self._entries[path[len(folder) :].partition(os.sep)[0]].append((name, path))

    def existing(self) -> Iterator[tuple[str, str]]:
        """Yield the name and path of each that exists now."""
        for entry in self._present_entries():
            place = self._folder + entry
            if entry not in self._subtrees:
                below = [pair for pair in self._entries[entry] if len(pair[1]) > len(place) + 1]
                self._subtrees[entry] = AbsentNames(below, place + os.sep)
                self._entries[entry] = [
                    pair for pair in self._entries[entry] if len(pair[1]) <= len(place) + 1
                ]
            yield from self._entries[entry]
            yield from self._subtrees[entry].existing()

    def _present_entries(self) -> list[str]:
        entries = list(self._entries)
        if len(entries) > _MANY_NAMES and os.access(self._folder, os.R_OK):
            listed = {*os.listdir(self._folder), "", os.curdir, os.pardir}
            entries = [entry for entry in entries if entry in listed]
        return [entry for entry in entries if os.path.exists(self._folder + entry)]
