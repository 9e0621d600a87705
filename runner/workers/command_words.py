"""Read a command's words: its placeholders, and the program, scripts and models that it names."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from gpushard.base import UsageError, console
from gpushard.job import WorkerSpec
from gpushard.models import kinds as models
from gpushard.runner.workers import imports
from gpushard.runner.workers.files import WorkerFile

# ${input} is a shell's. Those after `worker` are for tiles, and pass through for other inputs.
PLACEHOLDER = re.compile(
    r"(?<!\$)\{(input|output|output_dir|shard|worker|input[1-9]|box|t0|[xyz][01]|n[xyz])\}"
)
_SCRIPT_SUFFIXES = {".py", ".sh", ".bash", ".r", ".pl", ".rb", ".jl", ".awk", ".m", ".js", ".lua"}
_LOG_SUFFIXES = {".log", ".err", ".out"}
# What follows a redirection, tee, or a flag such as --log-file is written, not read.
_WRITES = r">+|\btee (?:-\S+ )*|\s--?(?:[\w-]*[-_])?log(?:[-_]?(?:file|path|to))?[= ]"
_WRITTEN = re.compile(rf"""(?:{_WRITES})\s*("[^"]+"|'[^']+'|[^\s;|&)]+)""")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


def placeholders(command: Sequence[str]) -> set[str]:
    return {name for word in command for name in PLACEHOLDER.findall(word)}


def shell_scripts(command: Sequence[str]) -> list[str]:
    """The words that a shell will interpret, as in `sh -c WORD`."""
    return [
        command[at + 1]
        for at in range(1, len(command) - 1)
        if re.fullmatch(r"-[a-z]*c", command[at])
        and any(Path(word).name in _SHELLS for word in command[:at])
    ]


def files(worker: WorkerSpec, command: Sequence[str], *, look_up: bool) -> Iterator[WorkerFile]:
    """Scripts and models belong to the identity. Imports and other files are watched."""
    found: list[WorkerFile] = []
    if (look_up or os.sep in command[0]) and _is_script(path := _program(worker, command[0])):
        found += [WorkerFile.of(command[0], [path]), *_called(path, worker)]
    words = list(command[1:])
    for script in shell_scripts(command):
        words += _words(script)
    logs = {match[1].strip("\"'") for match in _WRITTEN.finditer(" ".join(command))}
    for word in dict.fromkeys([*words, *(word.partition("=")[2] for word in words)]):
        if not word or "\n" in word or (len(word) > 255 and os.sep not in word):
            continue
        with suppress(OSError):  # most words are not paths at all
            path = worker.path(word)
            if model := models.recognise(path):
                found.append(WorkerFile.of(word, model.files))
            elif _is_script(path):
                found += [WorkerFile.of(word, [path]), *_called(path, worker)]
            elif word not in logs:
                found += data_files(word, worker)
    for flag, name in pairwise(words):
        for path in imports.source_of(name, [worker.path("")]) if flag == "-m" else ():
            found.append(
                WorkerFile.of(os.path.relpath(path, worker.directory), [path], role="code")
            )
            found += imports.watched(path, worker)
    return iter(found)


def data_files(word: str, worker: WorkerSpec) -> list[WorkerFile]:
    """The file that a word names, if any, and the files that belong to it as a model."""
    found = []
    with suppress(OSError, ValueError):
        found += _data(word, worker.path(_expanded(word, worker)), worker)
        for part in models.other_files(worker.path(word)) if word.strip("./") else ():
            found += _data(os.path.relpath(part, worker.directory), part, worker)
    return found


def _expanded(word: str, worker: WorkerSpec) -> str:
    """A word as a shell would read it, as far as the environment tells."""
    word = re.sub(r"\$PWD\b|\$\{PWD\}", lambda _: worker.directory, word)
    return os.path.expanduser(os.path.expandvars(word))


def _data(word: str, path: Path, worker: WorkerSpec) -> list[WorkerFile]:
    """A folder is not watched unasked, as it may be anyone's scratch space, or very large."""
    said = {worker.path(name) for name in (*worker.common.track, *worker.common.no_track)}
    if path.is_dir() and word.strip("./") and path not in said and any(path.iterdir()):
        console.say(
            f"The folder {word} is not watched. If results depend on it, add --track {word}."
        )
    is_data = path.suffix not in _LOG_SUFFIXES and _has_data(path)
    return [WorkerFile.of(word, [path], role="data")] if is_data else []


def _words(script: str) -> list[str]:
    quoted = re.findall(r'"([^"]+)"', script) + re.findall(r"'([^']+)'", script)
    script = re.sub(r"\b(?:for \w+|case \S+) in\b", "", script)
    return re.findall(r"""[^\s;|&<>()"']+""", script) + quoted


def _called(script: Path, worker: WorkerSpec) -> Iterator[WorkerFile]:
    """The user's modules that a Python script imports, or the scripts that another one names."""
    with open(script, "rb") as file:
        text = file.read(1 << 20).decode(errors="replace")
    if script.suffix == ".py" or "python" in text.partition("\n")[0]:
        yield from imports.watched(script, worker)
        return
    for word in dict.fromkeys(
        word for word in _words(text) if Path(word).suffix in _SCRIPT_SUFFIXES
    ):
        with suppress(OSError, ValueError):
            if (path := worker.path(word)).is_file():
                yield WorkerFile.of(word, [path], role="code")
                yield from imports.watched(path, worker) if path.suffix == ".py" else ()


def _has_data(path: Path) -> bool:
    """An empty file is a flag or a new log, and no result can depend on what it holds."""
    return path.is_file() and path.stat().st_size > 0 and os.access(path, os.R_OK)


def _is_script(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() in _SCRIPT_SUFFIXES or file.read(2) == b"#!"


def _program(worker: WorkerSpec, name: str) -> Path:
    found = shutil.which(worker.path(name) if os.sep in name else name)
    if found:
        return Path(found)
    if not worker.path(name).is_file():
        advice = " Give each word apart; for a pipeline, use sh -c." if " " in name else ""
        raise UsageError(f"The command {name!r} was not found.{advice}")
    advice = "" if os.sep in name else f"write ./{name} and "
    raise UsageError(f"{name} cannot be run as it is: {advice}make it executable with chmod +x.")
