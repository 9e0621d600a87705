"""Turn words that may name files into dependencies."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gpushard.base import InputError
from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependencies, Dependency, Role, has_data
from gpushard.job.watching import AbsentNames
from gpushard.models import model_table

_LONGEST_PATH, _LONGEST_NAME = 4096, 255
#: What lies here is a device or a view of the system, which differs for each process.
_NOT_FILES = re.compile(r"/(?:dev/(?!shm/)|proc/|sys/)")
_SHORT_FLAG = re.compile(r"-[A-Za-z](.+)")
_DATABASE_URL = re.compile(r"(?:\w:///|\bfile:)([^?]+)")  # sqlite:///r.db or file:r.db?mode=ro
#: The parts of a word that may differ from one shard to the next.
_PER_SHARD = re.compile(
    r"(?<!\$)\{(?:name|record|shard|worker)\}"  # a placeholder
    r"|\$\d|\$\{\d\}"  # an argument of a shell script
    r"|\$\{?GPUSHARD_\w+\}?"  # one of our environment variables
)


@dataclass(frozen=True)
class Discovered:
    """What a kind of worker finds: dependencies that are certain, and words that may be more."""

    files: Sequence[Dependency] = ()
    words: Sequence[str] = ()


def may_be_path(word: str) -> bool:
    """False only for what no file can be called."""
    if not word or "\0" in word or len(word) >= _LONGEST_PATH:
        return False
    return len(word) <= _LONGEST_NAME or max(map(len, word.split(os.sep))) <= _LONGEST_NAME


def tokens(text: str) -> list[str]:
    """Return the words and quoted texts of a program in any language."""
    return bare_tokens(re.sub(r"\b(?:for \w+|case \S+) in\b", "", text)) + quoted(text)


def bare_tokens(text: str) -> list[str]:
    return re.findall(r"""[^\s;|&<>()"']+""", text)


def quoted(text: str) -> list[str]:
    return re.findall(r'"([^"]+)"', text) + re.findall(r"'([^']+)'", text)


def parts(word: str) -> Iterator[str]:
    """Yield the word and each part that could be a path, as in --ref=a.fa,b.fa or -ra.fa."""
    yield word
    yield word.partition("=")[2]
    for part in re.split("[=,:]", word):
        yield part
        yield part.removeprefix("@")  # a file of further arguments
    if short := _SHORT_FLAG.fullmatch(word):
        yield short[1]
    if database := _DATABASE_URL.search(word):
        yield database[1]


def dependencies_of(named: Discovered, worker: WorkerSpec) -> Dependencies:
    """Each word is a dependency: with its content if it names a file, and as absent if not."""
    files = {file.name: file for file in named.files if file.role is not Role.IDENTITY}
    identity = [file for file in named.files if file.role is Role.IDENTITY]
    for file in identity:
        files.pop(file.name, None)
    known = files.keys() | {file.name for file in identity}
    absent = {word: path for word, path in _paths(named.words, worker) if word not in known}
    found = dict(AbsentNames(absent.items()).existing())
    # A checkpoint is named by the prefix of its files, which is not a file itself.
    indexes = AbsentNames((word, f"{path}.index") for word, path in absent.items())
    for word in [*found, *(word for word, _ in indexes.existing())]:
        if word.strip("./"):
            found |= _model_parts(absent[word], worker)
    for name, path in found.items():
        if name in known or not has_data(path):
            continue
        file = Dependency.of(name, [Path(path)], Role.DATA)
        if file.checksum:  # or else it has just been emptied
            files[name] = file
            absent.pop(name, None)
    return Dependencies([*identity, *files.values()], absent)


def unwatched(words: Iterable[str], worker: WorkerSpec) -> Iterator[tuple[str, str]]:
    """Yield each word that stands for a folder or for many files, with a path to track for it.

    These are not watched unasked, as they may be anyone's scratch space, or very large.
    """
    # A word without a letter, such as . or *, is seldom meant as a path.
    paths = {word: path for word, path in _paths(words, worker) if re.search(r"\w", word)}
    for word, path in AbsentNames(paths.items()).existing():
        with suppress(OSError), os.scandir(path) as entries:
            if any(entries):
                yield word, word
    for word in paths:
        pattern = _PER_SHARD.sub("*", word)
        if "*" in pattern and re.fullmatch(r"\S*\w\S*", pattern):
            matches = glob.iglob(pattern.replace("**", "*"), root_dir=worker.directory)
            if first := next(matches, None):
                yield word, os.path.dirname(first) or first
    yield from _prefixes(paths)


def _prefixes(paths: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each word that names no file but is the prefix of several, as for an index."""
    stems_in = cache(_files_by_stem)
    for word, path in paths.items():
        folder, stem = os.path.split(path)
        files = stems_in(folder).get(stem, ())
        if len(files) > 1 and not os.path.exists(path) and f"{stem}.index" not in files:
            yield f"{word}.*", os.path.join(os.path.dirname(word), min(files))


def _files_by_stem(folder: str) -> dict[str, list[str]]:
    """List a folder's names under each of their parts that a dot follows."""
    found = defaultdict(list)
    with suppress(OSError):
        for name in os.listdir(folder):
            for dot in re.finditer(r"\.", name):
                found[name[: dot.start()]].append(name)
    return found


def _paths(words: Iterable[str], worker: WorkerSpec) -> Iterator[tuple[str, str]]:
    for word in dict.fromkeys(words):
        if may_be_path(word):
            path = os.path.join(os.path.abspath(worker.directory), _expanded(word, worker))
            if not _NOT_FILES.match(path):
                yield word, path


def _expanded(word: str, worker: WorkerSpec) -> str:
    """Return a word as a shell would read it, as far as the environment tells."""
    if "$" not in word and not word.startswith("~"):
        return word
    if os.path.lexists(os.path.join(worker.directory, word)):
        return word
    word = re.sub(r"\$PWD\b|\$\{PWD\}", lambda _: worker.directory, word)
    return os.path.expanduser(os.path.expandvars(word))


def _model_parts(path: str, worker: WorkerSpec) -> dict[str, str]:
    """Return the further files of a model, such as an ONNX file's external data."""
    with suppress(OSError, InputError):  # the command will have its own word on a damaged model
        parts = model_table.other_files(Path(path))
        return {os.path.relpath(part, worker.directory): str(part) for part in parts}
    return {}
