"""Turn words into dependencies. A word is any string of a worker that might name a file."""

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

# Linux's limits on the length of a path, and of one name in it.
_PATH_MAX = 4096
_NAME_MAX = 255
#: Matches the paths of devices and of views of the system, which differ for each process.
_SYSTEM_PATH = re.compile(r"/(?:dev/(?!shm/)|proc/|sys/)")
#: Matches a short flag with an attached value, such as -rref.fa.
_SHORT_FLAG = re.compile(r"-[A-Za-z](.+)")
#: Matches the path in a URL such as sqlite:///r.db or file:r.db?mode=ro.
_DATABASE_URL = re.compile(r"(?:\w:///|\bfile:)([^?]+)")
#: Matches the start of a shell's `for` or `case`, whose words are not paths.
_FOR_OR_CASE = re.compile(r"\b(?:for \w+|case \S+) in\b")
#: Matches the parts of a word that may differ from one shard to the next.
_PER_SHARD = re.compile(
    r"(?<!\$)\{(?:name|record|shard|worker)\}"  # a placeholder
    r"|\$\d|\$\{\d\}"  # an argument of a shell script
    r"|\$\{?GPUSHARD_\w+\}?"  # one of gpushard's environment variables
)


@dataclass(frozen=True)
class Discovered:
    """The files that a worker certainly depends on, and the words that may name further files."""

    files: Sequence[Dependency] = ()
    words: Sequence[str] = ()


def may_be_path(word: str) -> bool:
    """Return whether a file could have this path, whether or not such a file exists."""
    if not word or "\0" in word or len(word) >= _PATH_MAX:
        return False
    if len(word) <= _NAME_MAX:
        return True
    return all(len(name) <= _NAME_MAX for name in word.split(os.sep))


def tokens(text: str) -> list[str]:
    """Return the bare tokens and the quoted texts of code in any language."""
    return bare_tokens(_FOR_OR_CASE.sub("", text)) + quoted_texts(text)


def bare_tokens(text: str) -> list[str]:
    """Split a text at white space, quotation marks and the shell's operators."""
    return re.findall(r"""[^\s;|&<>()"']+""", text)


def quoted_texts(text: str) -> list[str]:
    """Return the contents of each pair of double or single quotes."""
    return re.findall(r'"([^"]+)"', text) + re.findall(r"'([^']+)'", text)


def path_candidates(word: str) -> Iterator[str]:
    """Yield the word, and each part that could be a path, as in --ref=a.fa,b.fa or -ra.fa."""
    yield word
    yield word.partition("=")[2]
    for part in re.split("[=,:]", word):
        yield part
        yield part.removeprefix("@")  # Many programs read further arguments from @FILE.
    if short_flag := _SHORT_FLAG.fullmatch(word):
        yield short_flag[1]
    if database_url := _DATABASE_URL.search(word):
        yield database_url[1]


def dependencies_of(discovered: Discovered, worker: WorkerSpec) -> Dependencies:
    """Return the discovered files, together with a dependency for each discovered word.

    If a word names a file, the worker depends on that file's content. Any other word is recorded as
    absent, so that a file that later appears under that name counts as a change.
    """
    identity_files = [file for file in discovered.files if file.role is Role.IDENTITY]
    identity_names = {file.name for file in identity_files}
    watched_files = {
        file.name: file for file in discovered.files if file.name not in identity_names
    }
    known_names = watched_files.keys() | identity_names
    # Every other word starts as absent, and is moved to `watched_files` if it names a file.
    absent = {
        word: path
        for word, path in _absolute_paths(discovered.words, worker)
        if word not in known_names
    }
    for name, path in _existing_paths(absent, worker).items():
        if name in known_names or not has_data(path):
            continue
        file = Dependency.from_paths(name, [Path(path)], Role.DATA)
        if file.checksum:  # There is no checksum if the file was emptied a moment ago.
            watched_files[name] = file
            absent.pop(name, None)
    return Dependencies([*identity_files, *watched_files.values()], absent)


def _existing_paths(paths: Mapping[str, str], worker: WorkerSpec) -> dict[str, str]:
    """Return the entries of `paths` that exist, and the other files of any models among them."""
    existing = dict(AbsentNames(paths.items()).existing())
    # A checkpoint is named by the common prefix of its files, and that prefix is not a file itself.
    index_files = AbsentNames((word, f"{path}.index") for word, path in paths.items())
    checkpoint_words = [word for word, _ in index_files.existing()]
    for word in [*existing, *checkpoint_words]:
        if word.strip("./"):  # Words such as "." and "../" are not treated as models.
            existing |= _other_files_of_model(paths[word], worker)
    return existing


def unwatched_words(words: Iterable[str], worker: WorkerSpec) -> Iterator[tuple[str, str]]:
    """Yield each word that names a folder or many files, with a path to suggest for --track.

    These files are not watched by default, because they may be very large or in a shared scratch
    folder.
    """
    # A word without letters or digits, such as "." or "*", is seldom meant as a path.
    paths = {word: path for word, path in _absolute_paths(words, worker) if re.search(r"\w", word)}
    yield from _folder_words(paths)
    yield from _pattern_words(paths, worker)
    yield from _prefix_words(paths)


def _folder_words(paths: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield (word, path to track) for each word that names a non-empty folder."""
    for word, path in AbsentNames(paths.items()).existing():
        with suppress(OSError), os.scandir(path) as entries:
            if any(entries):
                yield word, word


def _pattern_words(words: Iterable[str], worker: WorkerSpec) -> Iterator[tuple[str, str]]:
    """Yield (word, path to track) for each pattern, such as refs/*.fa, that matches a file.

    A placeholder, as in refs/{name}.fa, counts as a wildcard.
    """
    for word in words:
        pattern = _PER_SHARD.sub("*", word)
        if "*" in pattern and re.fullmatch(r"\S*\w\S*", pattern):
            matches = glob.iglob(pattern.replace("**", "*"), root_dir=worker.directory)
            if first_match := next(matches, None):
                yield word, os.path.dirname(first_match) or first_match


def _prefix_words(paths: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield ("WORD.*", first match) for each word that is not a file but a prefix of several.

    An aligner's index is named in this way. So is a checkpoint, but checkpoints are watched.
    """
    cached_files_by_stem = cache(_files_by_stem)
    for word, path in paths.items():
        folder, stem = os.path.split(path)
        files = cached_files_by_stem(folder).get(stem, ())
        if len(files) > 1 and not os.path.exists(path) and f"{stem}.index" not in files:
            yield f"{word}.*", os.path.join(os.path.dirname(word), min(files))


def _files_by_stem(folder: str) -> dict[str, list[str]]:
    """Group a folder's file names by stem. The name "a.b.c" is listed under "a" and "a.b"."""
    files = defaultdict(list)
    with suppress(OSError):
        for name in os.listdir(folder):
            for dot in re.finditer(r"\.", name):
                files[name[: dot.start()]].append(name)
    return files


def _absolute_paths(words: Iterable[str], worker: WorkerSpec) -> Iterator[tuple[str, str]]:
    """Yield each distinct word that could name an ordinary file, with that file's absolute path."""
    for word in dict.fromkeys(words):
        if may_be_path(word):
            path = os.path.join(os.path.abspath(worker.directory), _expand(word, worker))
            if not _SYSTEM_PATH.match(path):
                yield word, path


def _expand(word: str, worker: WorkerSpec) -> str:
    """Expand ~ and environment variables as a shell would, unless a file has the literal name."""
    if "$" not in word and not word.startswith("~"):
        return word
    if os.path.lexists(os.path.join(worker.directory, word)):
        return word
    word = re.sub(r"\$PWD\b|\$\{PWD\}", lambda _: worker.directory, word)
    return os.path.expanduser(os.path.expandvars(word))


def _other_files_of_model(path: str, worker: WorkerSpec) -> dict[str, str]:
    """Return a model's other files, such as ONNX's external data, keyed by dependency name."""
    with suppress(OSError, InputError):  # The command itself will report a damaged model.
        files = model_table.other_files(Path(path))
        return {os.path.relpath(file, worker.directory): str(file) for file in files}
    return {}
