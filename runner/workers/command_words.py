"""Read a command's words: its placeholders, and the program, scripts and models that it names."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpushard.base import UsageError
from gpushard.job import WorkerSpec
from gpushard.models import kinds as models
from gpushard.runner.workers.files import WorkerFile

# ${input} is a shell's. Those after `worker` are for tiles, and pass through for other inputs.
PLACEHOLDER = re.compile(
    r"(?<!\$)\{(input|output|output_dir|shard|worker|input[1-9]|box|[xyz][01]|n[xyz])\}"
)
_SCRIPT_SUFFIXES = {".py", ".sh", ".bash", ".r", ".pl", ".rb", ".jl", ".awk", ".m", ".js", ".lua"}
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
    if (look_up or os.sep in command[0]) and _is_script(path := _program(worker, command[0])):
        yield WorkerFile.of(command[0], [path])
    words = list(command[1:])
    for script in shell_scripts(command):
        words += re.findall(r"""[^\s;|&<>()"']+""", script)
        words += re.findall(r'"([^"]+)"', script) + re.findall(r"'([^']+)'", script)
    for word in dict.fromkeys([*words, *(word.partition("=")[2] for word in words)]):
        if not word or "\n" in word or (len(word) > 255 and os.sep not in word):
            continue
        try:
            if model := models.recognise(worker.path(word)):
                yield WorkerFile.of(word, model.files)
            elif _is_script(worker.path(word)):
                yield WorkerFile.of(word, [worker.path(word)])
        except OSError:  # most words are not paths at all
            continue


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
