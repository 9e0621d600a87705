"""A worker's identity: its arguments, and the content of its scripts and models."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from gpushard.base import storage
from gpushard.base.errors import ChangedError, UsageError
from gpushard.job.generations import Identity
from gpushard.job.worker_spec import WorkerSpec, names_file
from gpushard.models import kinds as models

_SCRIPT_SUFFIXES = {".py", ".sh", ".bash", ".r", ".pl", ".rb", ".jl", ".awk", ".m", ".js", ".lua"}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


@dataclass(frozen=True)
class WorkerFile:
    """A script, model or tracked path, as it was when the run began."""

    name: str
    paths: Sequence[str]
    checksum: str
    stamp: str
    loaded_once: bool = False  # after which a change no longer affects this worker

    def check(self) -> None:
        try:
            same = _stamp(self.paths) == self.stamp or _checksum(self.paths) == self.checksum
        except FileNotFoundError:
            same = False
        if not same:
            raise ChangedError(
                f"{self.paths[0]} changed during the run, so the run stops; finished shards are "
                "kept. Restore it, or go on with --keep-results or --restart."
            )


def identify(worker: WorkerSpec, *, elsewhere: bool = False) -> tuple[Identity, list[WorkerFile]]:
    """Also the place where a worker that cannot possibly start is refused.

    With `elsewhere`, it is to run in another environment, whose programs and modules are unknown.
    """
    unknown = elsewhere and worker.looked_up is not None
    if not os.path.isdir(worker.directory):
        raise UsageError(
            f"The worker's directory {worker.directory} is gone. Name the worker anew."
        )
    arguments: dict[str, object] = {
        "--output-suffix": worker.output_suffix,
        "--output-header": worker.output_header,
        "--signature": worker.signature,
        "--columns": worker.columns,
        "--keep-columns": worker.keep_columns,
        "--precision": None if worker.precision == "float32" else worker.precision,
        **worker.extraction,
    }
    if worker.model:
        arguments["the kind of worker"] = "--model"
        files = [_file("the model", models.find(worker.path(worker.model)).files, True)]
    elif worker.python:
        arguments["the kind of worker"] = "--python"
        arguments["the function"] = worker.python.rpartition(":")[2]
        files = [] if unknown else [_file("the script", [python_file(worker)], True)]
    else:
        arguments["the kind of worker"] = "a command"
        arguments["the command"] = shlex.join(worker.command)
        files = list(_command_files(worker, unknown))
    for flag in ("--reference", "--positions"):  # by content, like the model
        if (file := arguments.pop(flag, None)) is not None:
            if not worker.path(str(file)).is_file():
                raise UsageError(f"{flag} {file}: there is no such file.")
            files.append(_file(flag, [worker.path(str(file))], True))
    for name in worker.track:
        if not worker.path(name).exists():
            raise UsageError(f"--track {name}: there is no such file or folder.")
        files.append(_file(name, [worker.path(name)]))
    given = {name: value for name, value in arguments.items() if value is not None}
    return Identity(given, {file.name: file.checksum for file in files}), files


def python_file(worker: WorkerSpec) -> Path:
    """The source of a --python worker, found without running any of it."""
    target = (worker.python or "").rpartition(":")[0]
    if names_file(target):
        if not worker.path(target).is_file():
            raise UsageError(f"--python: the file {worker.path(target)} does not exist.")
        return worker.path(target)
    top, *inner = target.split(".")
    found = PathFinder.find_spec(top, [worker.directory, *sys.path])
    if found is None and top.isidentifier():
        found = importlib.util.find_spec(top)
    for name in inner:
        places = list(found.submodule_search_locations or ()) if found else []
        found = PathFinder.find_spec(name, places)
    if found is None or not found.has_location or not found.origin:
        raise UsageError(
            f"--python: there is no module {target} in {worker.directory} or in the environment "
            "that gpushard is installed in. For a file, write FILE.py:NAME."
        )
    return Path(found.origin)


def program(worker: WorkerSpec) -> Path:
    name = worker.command[0]
    found = shutil.which(worker.path(name) if os.sep in name else name)
    if found:
        return Path(found)
    if not worker.path(name).is_file():
        advice = " Give each word apart; for a pipeline, use sh -c." if " " in name else ""
        raise UsageError(f"The command {name!r} was not found.{advice}")
    advice = "" if os.sep in name else f"write ./{name} and "
    raise UsageError(f"{name} cannot be run as it is: {advice}make it executable with chmod +x.")


def shell_scripts(command: Sequence[str]) -> list[str]:
    """The words that a shell will interpret, as in `sh -c WORD`."""
    return [
        command[at + 1]
        for at in range(1, len(command) - 1)
        if re.fullmatch(r"-[a-z]*c", command[at])
        and any(Path(word).name in _SHELLS for word in command[:at])
    ]


def _command_files(worker: WorkerSpec, program_unknown: bool) -> Iterator[WorkerFile]:
    if not program_unknown and _is_script(path := program(worker)):
        yield _file(worker.command[0], [path])
    words = list(worker.command[1:])
    for script in shell_scripts(worker.command):
        words += re.findall(r"""[^\s;|&<>()"']+""", script)
        words += re.findall(r'"([^"]+)"', script) + re.findall(r"'([^']+)'", script)
    for word in dict.fromkeys([*words, *(word.partition("=")[2] for word in words)]):
        if not word or "\n" in word or (len(word) > 255 and os.sep not in word):
            continue
        try:
            if model := models.recognise(worker.path(word)):
                yield _file(word, model.files)
            elif _is_script(worker.path(word)):
                yield _file(word, [worker.path(word)])
        except OSError:  # most words are not paths at all
            continue


def _is_script(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() in _SCRIPT_SUFFIXES or file.read(2) == b"#!"


def _file(name: str, paths: Sequence[Path], loaded_once: bool = False) -> WorkerFile:
    names = [str(path) for path in paths]
    stamp = _stamp(names)  # first, so that a change while hashing is noticed later
    return WorkerFile(name, names, _checksum(names), stamp, loaded_once)


def _checksum(paths: Sequence[str]) -> str:
    return storage.digest([storage.measure(Path(path)) for path in paths])


def _stamp(paths: Sequence[str]) -> str:
    stats = [file.stat() for path in paths for file in storage.files_under(Path(path))]
    return storage.digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
