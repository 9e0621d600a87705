"""Find the scripts and modules that a command or a script calls, without running any of them."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role
from gpushard.runner.workers.discovery import imports
from gpushard.runner.workers.discovery.words import bare_tokens, quoted, tokens

_SUFFIXES = {".py", ".sh", ".bash", ".r", ".pl", ".rb", ".jl", ".awk", ".m", ".js", ".lua"}
_MOST_BYTES = 1 << 24  # beyond which a script is taken to hold an archive
#: The system's own scripts, such as zcat, differ between the hosts of a cluster.
_SYSTEM_FOLDERS = ("/usr/", "/bin/", "/sbin/")
_PYTHON_IMPORT = re.compile(r"\b(?:from ([\w.]+) )?import ([\w., ]+)")
_PERL_MODULE = re.compile(r"(?:\b(?:use|require) +|(?<!\S)-M)([A-Z]\w*(?:::\w+)*)")
#: What follows the last variable or substitution in a path, as in $HERE/step.py.
_AFTER_VARIABLE = re.compile(r"(?:.*\$[^/]*)?/*(.*)")


def is_script(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() in _SUFFIXES or file.read(2) == b"#!"


def reached_by_name(
    command: Sequence[str], worker: WorkerSpec, *, look_up: bool
) -> Iterator[Dependency]:
    """Yield the code that a command finds through a search path, and what that code calls."""
    found = [
        path
        for module in _python_modules(command)
        for path in imports.source_of(module, imports.search_path(worker.path("")))
    ]
    for word in command[1:]:
        found += _perl_modules(word, [worker.path("")])
    named = {os.path.relpath(path, worker.directory): path for path in found}
    if look_up:
        words = dict.fromkeys(token for word in command[1:] for token in bare_tokens(word))
        named |= {f"{word} on PATH": path for word in words if (path := _on_path(word))}
    for name, path in named.items():
        yield Dependency.of(name, [path], Role.CODE)
        yield from called_by(path, worker)


def called_by(script: Path, worker: WorkerSpec) -> Iterator[Dependency]:
    """Yield the user's modules that a script imports and the scripts it names, at any remove."""
    scripts = [script]
    for path in scripts:  # which grows as it is read
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES).decode(errors="replace")
        if path.suffix == ".py" or "python" in text.partition("\n")[0]:
            yield from imports.watched(path, worker)
            words = [word for string in quoted(text) for word in bare_tokens(string)]
            if imports.is_installed(path.resolve()):
                words = []
        else:
            words = tokens(text)
        folders = [worker.path(""), path.resolve().parent]
        called = [other for word in dict.fromkeys(words) for other in _named(word, folders)]
        for other in [*called, *_perl_modules(text, folders)]:
            if not any(map(other.samefile, scripts)):
                scripts.append(other)
                yield Dependency.of(os.path.relpath(other, worker.directory), [other], Role.CODE)


def _named(word: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield each script that a word may mean, as a path or from a folder that a variable holds."""
    relative = _AFTER_VARIABLE.match(word)
    names = dict.fromkeys([word, relative[1] if relative else word])
    for path in (folder / name for folder in folders for name in names):
        with suppress(OSError, ValueError):  # most words are not paths at all
            is_systems = str(path).startswith(_SYSTEM_FOLDERS) and not path.suffix
            if is_script(path) and not is_systems:
                yield path


def _on_path(word: str) -> Path | None:
    found = None if os.sep in word else shutil.which(word)
    if found and not found.startswith(_SYSTEM_FOLDERS) and is_script(Path(found)):
        return Path(found)
    return None


def _python_modules(command: Sequence[str]) -> Iterator[str]:
    """Yield the modules of `python -m NAME` and of `python -c 'import NAME'`."""
    words = [token for word in command[1:] for token in bare_tokens(word)]
    for flag, name in pairwise(words):
        if flag == "-m" and os.sep not in name:
            yield f"{name}.__main__"
    for word in command[1:]:
        for package, names in _PYTHON_IMPORT.findall(word):
            for name in re.findall(r"[\w.]+", names):
                yield f"{package}.{name}".strip(".")


def _perl_modules(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    for name in dict.fromkeys(_PERL_MODULE.findall(text)):
        file = name.replace("::", os.sep) + ".pm"
        places = (folder / below / file for folder in folders for below in ("", "lib"))
        yield from filter(os.path.isfile, places)
