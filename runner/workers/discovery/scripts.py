"""Find the scripts and modules that a command or a script calls, without running any of them."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role
from gpushard.runner.workers.discovery import imports
from gpushard.runner.workers.discovery.words import bare_tokens, quoted_texts, tokens

_SCRIPT_SUFFIXES = {".py", ".sh", ".bash", ".r", ".pl", ".rb", ".jl", ".awk", ".m", ".js", ".lua"}
#: Only this much of a script is read. Anything further is assumed to be an embedded archive.
_MAX_SCRIPT_BYTES = 1 << 24
#: The system's own scripts, such as zcat, are ignored. They differ between the hosts of a cluster.
_SYSTEM_FOLDERS = ("/usr/", "/bin/", "/sbin/")
#: Matches `import a, b` or `from package import a, b`.
_PYTHON_IMPORT = re.compile(r"\b(?:from ([\w.]+) )?import ([\w., ]+)")
#: Matches `use A::B`, `require A::B` or `-MA::B`.
_PERL_MODULE = re.compile(r"(?:\b(?:use|require) +|(?<!\S)-M)([A-Z]\w*(?:::\w+)*)")
#: Matches `include "name"` or `import "name"`.
_JQ_MODULE = re.compile(r'\b(?:include|import) +"([\w./-]+)"')
_PROGRAM_NAME = re.compile(r"[\w.+-]{1,255}")
#: Matches a path up to the end of its last variable or substitution: "$HERE/" in "$HERE/step.py".
_VARIABLE_FOLDER = re.compile(r"^.*\$[^/]*/*")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def is_script(path: Path) -> bool:
    """Return whether a path is a readable file with a script's suffix or a #! line."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return _has_script_suffix(path) or file.read(2) == b"#!"


def found_by_search_path(
    command: Sequence[str], worker: WorkerSpec, *, look_up: bool
) -> Iterator[Dependency]:
    """Yield the code that a command finds by searching, and everything that this code calls.

    Python's, Perl's and jq's module paths are always searched, as for `python -m NAME`. Scripts on
    PATH are included only if `look_up` is True.
    """
    text = "\n".join(command[1:])
    words = bare_tokens(text)
    folders = _with_named_folders([Path(worker.directory)], words)
    # The caller has already found the scripts that are named relative to the working directory.
    other_folders = folders[1:]
    paths = [*_python_modules(text, folders), *_perl_and_jq_modules(text, folders)]
    for word in dict.fromkeys(words):
        if _has_script_suffix(Path(word)):
            paths += _scripts_named(word, other_folders)
        if word.endswith(".jq") and os.path.isfile(worker.path(word)):
            yield from called_by(worker.path(word), worker, look_up=False)
    paths_by_name = _by_relative_path(paths, worker)
    if look_up:
        paths_by_name |= _scripts_on_path(words)
    for name, path in paths_by_name.items():
        yield Dependency.from_paths(name, [path], Role.CODE)
        yield from called_by(path, worker, look_up=look_up)


def called_by(script: Path, worker: WorkerSpec, *, look_up: bool) -> Iterator[Dependency]:
    """Yield the user's modules and scripts that `script` imports or mentions, even indirectly."""
    scripts = [script]
    for path in scripts:  # The list grows during the loop.
        with open(path, "rb") as file:
            text = file.read(_MAX_SCRIPT_BYTES).decode(errors="replace")
        if path.suffix == ".py" or re.match(r"#!.*python", text):
            yield from imports.imported_by(path, worker)
            if imports.is_installed(path.resolve()):
                continue
            text = "\n".join(quoted_texts(text))  # Python names other scripts only in strings.
        for name, mentioned in _mentioned_code(text, path, worker, look_up=look_up).items():
            is_known = any(mentioned.samefile(known) for known in scripts)
            if not is_known:
                scripts.append(mentioned)
                yield Dependency.from_paths(name, [mentioned], Role.CODE)


def _mentioned_code(
    text: str, script: Path, worker: WorkerSpec, *, look_up: bool
) -> dict[str, Path]:
    """Return the code files that a script's text may refer to, keyed by dependency name."""
    words = list(dict.fromkeys(tokens(text)))
    nearby_folders = [Path(worker.directory), script.resolve().parent]
    all_folders = _with_named_folders(nearby_folders, words)
    paths = [*_python_modules(text, all_folders), *_perl_and_jq_modules(text, all_folders)]
    for word in words:
        folders = all_folders if _has_script_suffix(Path(word)) else nearby_folders
        paths += _scripts_named(word, folders)
    paths_by_name = _by_relative_path(paths, worker)
    if look_up:
        paths_by_name |= _scripts_on_path(bare_tokens(_COMMENT_LINE.sub("", text)))
    return paths_by_name


def _has_script_suffix(path: Path) -> bool:
    return path.suffix.lower() in _SCRIPT_SUFFIXES


def _by_relative_path(paths: Iterable[Path], worker: WorkerSpec) -> dict[str, Path]:
    return {os.path.relpath(path, worker.directory): path for path in paths}


def _with_named_folders(folders: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """Return `folders`, followed by each of their subfolders that appears in `words`.

    A script may change to such a folder, or join the folder's name to a file's name.
    """
    values = (word.rpartition("=")[2] for word in words)  # of NAME=VALUE, keep the value
    names = dict.fromkeys(map(_after_variables, values))
    named_folders = _existing_folders(folders, names)
    # Go down one more level, to cover code such as `"src" / "steps" / "a.py"`.
    simple_names = [name for name in names if name.isidentifier()]
    deeper_folders = _existing_folders(named_folders, simple_names)
    return list(dict.fromkeys([*folders, *named_folders, *deeper_folders]))


def _existing_folders(parents: Iterable[Path], names: Iterable[str]) -> list[Path]:
    candidates = (parent / name for parent, name in product(parents, names))
    return [candidate for candidate in candidates if os.path.isdir(candidate)]


def _after_variables(word: str) -> str:
    """Return the part of a path after its last variable: "step.py" for "$HERE/step.py"."""
    return _VARIABLE_FOLDER.sub("", word)


def _scripts_named(word: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield each script in `folders` that a word may name, with or without leading variables."""
    names = dict.fromkeys([word, _after_variables(word).lstrip("/")])
    for folder, name in product(folders, names):
        path = folder / name
        with suppress(OSError, ValueError):  # Most words are not paths at all.
            is_system_program = str(path).startswith(_SYSTEM_FOLDERS) and not path.suffix
            if is_script(path) and not is_system_program:
                yield path


def _scripts_on_path(words: Sequence[str]) -> dict[str, Path]:
    """Return the user's scripts on PATH that appear in `words`, keyed by dependency name."""
    scripts = {}
    for word in dict.fromkeys(words):
        program = shutil.which(word) if _PROGRAM_NAME.fullmatch(word) else None
        if program and not program.startswith(_SYSTEM_FOLDERS) and is_script(Path(program)):
            scripts[f"{word} on PATH"] = Path(program)
    return scripts


def _python_modules(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the user's files for `python -m NAME` and `python -c 'import NAME'`.

    The first of `folders` must be the working directory.
    """
    modules = [
        f"{name}.__main__"
        for option, name in pairwise(bare_tokens(text))
        if option == "-m" and re.fullmatch(r"[\w.]{1,200}", name)
    ]
    for package, imported in _PYTHON_IMPORT.findall(text):
        for name in re.findall(r"[\w.]+", imported):
            modules.append(f"{package}.{name}".strip("."))
    roots = dict.fromkeys([*imports.search_path(folders[0]), *folders])
    for module, root in product(dict.fromkeys(modules), roots):
        with suppress(OSError):  # The name may be too long for a file.
            yield from imports.source_files(module, [root])


def _perl_and_jq_modules(text: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the Perl and jq modules that a text loads, from each folder or its lib/ folder."""
    perl_files = [name.replace("::", os.sep) + ".pm" for name in _PERL_MODULE.findall(text)]
    jq_files = [f"{name}.jq" for name in _JQ_MODULE.findall(text)]
    for file, folder in product(dict.fromkeys(perl_files + jq_files), folders):
        for path in (folder / file, folder / "lib" / file):
            if os.path.isfile(path):
                yield path
