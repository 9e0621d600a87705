"""Find out whether a watched file, such as a log, is written by the worker itself.

A change to a file while the worker runs proves nothing, because someone else may be copying that
file. There are two kinds of proof: the worker has the file open for writing, or the worker changes
a private copy of the file.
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

#: Matches where a path can begin: not inside another path, or just after a short flag (-oNAME).
_PATH_START = r"(?:(?<![\w./$-])|(?<=^-\w)|(?<=\s-\w))"
#: Matches where a path can end.
_PATH_END = r"(?![\w./-])"


def note_open_files(watch: Watch) -> None:
    """Mark each touched data file that this process or a descendant has open for writing."""
    touched = watch.touched_data()
    if not touched:
        return
    open_files = set(_open_files([os.getpid(), *processes.descendants()]))
    for file in touched:
        path = os.path.realpath(file.paths[0])
        # Programs open databases and memory maps in read-write mode even if they only read them.
        # So that mode counts only for a file that was absent at first.
        writing_modes = [os.O_WRONLY]
        if file.checksum == ABSENT:
            writing_modes.append(os.O_RDWR)
        if any((path, mode) in open_files for mode in writing_modes):
            watch.mark_written([file.name])


def _open_files(pids: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Yield the path and access mode of each file that these processes have open."""
    for pid in pids:
        with suppress(OSError):  # The process may end at any moment.
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    fd_info = Path(f"/proc/{pid}/fdinfo/{fd}").read_text()
                    if flags := re.search(r"flags:\s*(\d+)", fd_info):
                        mode = int(flags[1], 8) & os.O_ACCMODE
                        yield os.readlink(f"/proc/{pid}/fd/{fd}"), mode


@dataclass(frozen=True)
class PrivateCopies:
    """Copies of some files, and a command that was rewritten to use the copies.

    No other process knows the copies' names, so only the command can change them.
    """

    command: list[str]
    #: Each copy's initial state, by the name of the original file.
    copies: dict[str, Dependency]

    def touched(self) -> set[str]:
        """Return the names of the files whose copy has a new size or new times."""
        return {name for name, copy in self.copies.items() if copy.current_stamp() != copy.stamp}

    def changed(self) -> set[str]:
        """Return the names of the files whose copy has new content."""
        return {name for name in self.touched() if not self.copies[name].has_same_content()}


@contextmanager
def private_copies(
    command: Sequence[str], files: Sequence[Dependency], logs: Mapping[str, Path], *, padded: bool
) -> Iterator[PrivateCopies]:
    """Put a private copy beside each file, and remove the copies on exit.

    Args:
        command: The command, in which the files' names are replaced.
        files: The files to copy. If a file was absent at first, its copy starts out absent too.
        logs: The files that the command only writes, by name. These names are replaced too, so
            that a repeated shard does not add its lines to a log twice.
        padded: Whether to append a newline to each copy. The content then changes even if the
            command writes the original content again.
    """
    prefix = storage.temporary(Path()).name + "-"
    paths = {name: path for name, path in logs.items() if has_data(path)}
    paths |= {file.name: Path(file.paths[0]) for file in files}
    # A file name that comes from a variable, as in $LOG, cannot be replaced.
    paths = {name: path for name, path in paths.items() if os.path.basename(name) == path.name}
    new_command = list(command)
    for name in paths:
        new_name = os.path.join(os.path.dirname(name), prefix + os.path.basename(name))
        new_command = [_replace_path(argument, name, new_name) for argument in new_command]
    folders = {path.parent for path in paths.values()}
    try:
        for folder in folders:
            storage.sweep(folder)
        copies = {}
        for file in files:
            if file.name in paths:
                with suppress(OSError):  # Without a copy there is no evidence, so the run stops.
                    copies[file.name] = _copy(file, prefix, padded=padded)
        yield PrivateCopies(new_command, copies)
    finally:
        for folder in folders:
            # The command may have added files with the same prefix, such as a database's journal.
            for path in folder.glob(f"{prefix}*"):
                storage.remove(path)


def _copy(file: Dependency, prefix: str, *, padded: bool) -> Dependency:
    """Copy a file within its folder, adding `prefix` to the name. Return the copy's state."""
    original = Path(file.paths[0])
    copy = original.with_name(prefix + original.name)
    if file.checksum != ABSENT and original.exists():
        shutil.copy2(original, copy)
        if padded:
            with open(copy, "ab") as opened:
                opened.write(b"\n")
    return Dependency.from_paths(file.name, [copy], Role.DATA)


def _replace_path(argument: str, old_path: str, new_path: str) -> str:
    """Replace `old_path` wherever it is a whole path, or follows a short flag as in -oNAME."""
    return re.sub(_PATH_START + re.escape(old_path) + _PATH_END, lambda _: new_path, argument)
