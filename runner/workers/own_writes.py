"""Evidence that a worker itself writes one of the files that it names, as it would a log.

That a file changes while the worker runs proves nothing, as someone else may be copying it.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import processes, storage
from gpushard.job.dependencies import ABSENT, Dependency, Role, has_data
from gpushard.job.watching import Watch


def note_open_files(watch: Watch) -> None:
    """Mark the touched files that this process, or one below it, has open for writing."""
    touched = watch.touched_data()
    if not touched:
        return
    modes = list(_open_files([os.getpid(), *processes.descendants()]))
    for file in touched:
        path = os.path.realpath(file.paths[0])
        # Databases and memory maps are opened for both reading and writing even to be read.
        writing = {os.O_WRONLY, os.O_RDWR} if file.checksum == ABSENT else {os.O_WRONLY}
        if any(place == path and mode in writing for place, mode in modes):
            watch.mark_written([file.name])


def _open_files(pids: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Yield the path and access mode of each file that these processes have open."""
    for pid in pids:
        with suppress(OSError):  # the process may end at any moment
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    about = Path(f"/proc/{pid}/fdinfo/{number}").read_text()
                    if flags := re.search(r"flags:\s*(\d+)", about):
                        mode = int(flags[1], 8) & os.O_ACCMODE
                        yield os.readlink(f"/proc/{pid}/fd/{number}"), mode


@dataclass(frozen=True)
class StandIns:
    """A command that names private copies of some files. Only the command can change those."""

    command: list[str]
    copies: dict[str, Dependency]  # by the name of the file that each stands in for

    def touched(self) -> set[str]:
        return {name for name, copy in self.copies.items() if copy.stamp_now() != copy.stamp}

    def changed(self) -> set[str]:
        return {name for name in self.touched() if not self.copies[name].has_same_content()}


@contextmanager
def stand_ins(
    command: Sequence[str], files: Sequence[Dependency], logs: Mapping[str, Path], *, padded: bool
) -> Iterator[StandIns]:
    """Put a stand-in beside each file. One for a file that was absent at first is absent too.

    `logs` are files that the command only writes. It is turned away from those as well, so that
    they get no line twice. A `padded` copy ends in a further newline, so that it shows if the
    command writes the same content again.
    """
    prefix = storage.temporary(Path()).name + "-"
    paths = {name: path for name, path in logs.items() if has_data(path)}
    paths |= {file.name: Path(file.paths[0]) for file in files}
    # A name that a variable holds cannot be replaced.
    paths = {name: path for name, path in paths.items() if os.path.basename(name) == path.name}
    words = list(command)
    for name in paths:
        new_name = os.path.join(os.path.dirname(name), prefix + os.path.basename(name))
        words = [_renamed(word, name, new_name) for word in words]
    folders = {path.parent for path in paths.values()}
    try:
        for folder in folders:
            storage.sweep(folder)
        copies = {}
        for file in files:
            if file.name in paths:
                with suppress(OSError):  # without a copy there is no evidence, and the run stops
                    copies[file.name] = _copy(file, prefix, padded=padded)
        yield StandIns(words, copies)
    finally:
        for folder in folders:
            for path in folder.glob(f"{prefix}*"):  # a program may add more, such as a journal
                storage.remove(path)


def _copy(file: Dependency, prefix: str, *, padded: bool) -> Dependency:
    original = Path(file.paths[0])
    copy = original.with_name(prefix + original.name)
    if file.checksum != ABSENT and original.exists():
        shutil.copy2(original, copy)
        if padded:
            with open(copy, "ab") as opened:
                opened.write(b"\n")
    return Dependency.of(file.name, [copy], Role.DATA)


def _renamed(word: str, name: str, new_name: str) -> str:
    """Replace the name wherever it is a whole path, or follows a short flag as in -oNAME."""
    start = r"(?:(?<![\w./$-])|(?<=^-\w)|(?<=\s-\w))"
    return re.sub(rf"{start}{re.escape(name)}(?![\w./-])", lambda _: new_name, word)
