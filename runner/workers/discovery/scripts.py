"""Find the scripts and modules that a command or a script calls, without running any of them."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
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
_JQ_MODULE = re.compile(r'\b(?:include|import) +"([\w./-]+)"')
_PROGRAM_NAME = re.compile(r"[\w.+-]{1,255}")
#: The start of a path, through its last variable or substitution, as $HERE/ is in $HERE/step.py.
_VARIABLE_FOLDER = re.compile(r"^.*\$[^/]*/*")


def is_script(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() in _SUFFIXES or file.read(2) == b"#!"


def reached_by_name(
    command: Sequence[str], worker: WorkerSpec, *, look_up: bool
) -> Iterator[Dependency]:
    """Yield the code that a command finds through a search path, and what that code calls."""
    text = "\n".join(command[1:])
    words = bare_tokens(text)
    folders = _with_named_folders([worker.path("")], words)
    found = [*_python_modules(text, folders), *_library_modules(text, folders)]
    for word in dict.fromkeys(words):
        if Path(word).suffix.lower() in _SUFFIXES:  # one in the working directory is known already
            found += _named(word, folders[1:])
        if word.endswith(".jq") and os.path.isfile(worker.path(word)):
            yield from called_by(worker.path(word), worker, look_up=False)
    named = {os.path.relpath(path, worker.directory): path for path in found}
    if look_up:
        named |= _on_path(words)
    for name, path in named.items():
        yield Dependency.of(name, [path], Role.CODE)
        yield from called_by(path, worker, look_up=look_up)


def called_by(script: Path, worker: WorkerSpec, *, look_up: bool) -> Iterator[Dependency]:
    """Yield the user's modules that a script imports and the scripts it names, at any remove."""
    scripts = [script]
    for path in scripts:  # which grows as it is read
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES).decode(errors="replace")
        if path.suffix == ".py" or re.match(r"#!.*python", text):
            yield from imports.watched(path, worker)
            if imports.is_installed(path.resolve()):
                continue
            text = "\n".join(quoted(text))
        for name, other in _mentioned(text, path, worker, look_up=look_up).items():
            if not any(map(other.samefile, scripts)):
                scripts.append(other)
                yield Dependency.of(name, [other], Role.CODE)


def _mentioned(text: str, script: Path, worker: WorkerSpec, *, look_up: bool) -> dict[str, Path]:
    """Return the scripts and modules that a script's text may mean, by their names as files."""
    words = list(dict.fromkeys(tokens(text)))
    near = [worker.path(""), script.resolve().parent]
    folders = _with_named_folders(near, words)
    found = [*_python_modules(text, folders), *_library_modules(text, folders)]
    for word in words:
        found += _named(word, folders if Path(word).suffix.lower() in _SUFFIXES else near)
    named = {os.path.relpath(path, worker.directory): path for path in found}
    if look_up:
        without_comments = re.sub(r"(?m)^[ \t]*#.*", "", text)
        named |= _on_path(bare_tokens(without_comments))
    return named


def _with_named_folders(folders: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """Add the folders that words name, as a script may go there or join one to a file's name."""
    names = dict.fromkeys(_after_variables(word.rpartition("=")[2]) for word in words)
    places = (folder / name for folder in folders for name in names)
    found = [place for place in places if os.path.isdir(place)]
    # One further step, for "src" / "steps" / "a.py".
    deeper = (place / name for place in found for name in names if name.isidentifier())
    found += [place for place in deeper if os.path.isdir(place)]
    return list(dict.fromkeys([*folders, *found]))


def _after_variables(word: str) -> str:
    return _VARIABLE_FOLDER.sub("", word)


def _named(word: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield each script that a word may mean, as a path or from a folder that a variable holds."""
    names = dict.fromkeys([word, _after_variables(word).lstrip("/")])
    for path in (folder / name for folder in folders for name in names):
        with suppress(OSError, ValueError):  # most words are not paths at all
            is_systems = str(path).startswith(_SYSTEM_FOLDERS) and not path.suffix
            if is_script(path) and not is_systems:
                yield path


def _on_path(words: Sequence[str]) -> dict[str, Path]:
    """Return the user's scripts on PATH that these words name."""
    scripts = {}
    for word in dict.fromkeys(words):
        found = shutil.which(word) if _PROGRAM_NAME.fullmatch(word) else None
        if found and not found.startswith(_SYSTEM_FOLDERS) and is_script(Path(found)):
            scripts[f"{word} on PATH"] = Path(found)
    return scripts


def _python_modules(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the user's files for `python -m NAME` and `python -c 'import NAME'`."""
    modules = [
        f"{name}.__main__"
        for flag, name in pairwise(bare_tokens(text))
        if flag == "-m" and re.fullmatch(r"[\w.]{1,200}", name)
    ]
    for package, names in _PYTHON_IMPORT.findall(text):
        modules += (f"{package}.{name}".strip(".") for name in re.findall(r"[\w.]+", names))
    roots = dict.fromkeys([*imports.search_path(folders[0]), *folders])
    for module, root in product(dict.fromkeys(modules), roots):
        with suppress(OSError):  # the name is too long for a file
            yield from imports.source_of(module, [root])


def _library_modules(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the files of the Perl and jq modules that a text loads."""
    files = [name.replace("::", os.sep) + ".pm" for name in _PERL_MODULE.findall(text)]
    files += (f"{name}.jq" for name in _JQ_MODULE.findall(text))
    for file in dict.fromkeys(files):
        places = (folder / below / file for folder in folders for below in ("", "lib"))
        yield from filter(os.path.isfile, places)
