"""Resolve the inputs that the user named: files, datasets within HDF5 files, folders or a pipe.

A name may be a path or a URL, and either may be a pattern.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpushard.base import InputError, UsageError, flags
from gpushard.base.remote import files, stores, urls
from gpushard.base.remote.files import File, Folder, RemoteFile, RemoteFolder
from gpushard.base.remote.stores import Stamp
from gpushard.base.storage import PIPE
from gpushard.splitter import patterns

#: A URL or a pattern with a path within the file, such as s3://bucket/reads.h5:/signals.
_WITH_INNER_PATH = re.compile(r"(?P<file>.*\.\w+):(?P<inner>/(?!/).*)")


@dataclass(frozen=True)
class NamedInput:
    """An input that the user named."""

    #: For a remote input, this is only good for the names of the file and its folders.
    path: Path
    #: "file", "folder" or "pipe".
    kind: str
    #: The path within the file: "/signals" for the input `reads.h5:/signals`.
    inner: str | None = None
    remote: RemoteFile | RemoteFolder | None = None

    def __str__(self) -> str:
        return PIPE if self.kind == "pipe" else str(self.remote or self.path)

    @classmethod
    def at(cls, place: File | Folder) -> "NamedInput":
        """Return the input for a local or remote file or folder."""
        if isinstance(place, Path):
            return cls(place, "folder" if place.is_dir() else "file")
        kind = "folder" if isinstance(place, RemoteFolder) else "file"
        return cls(Path(place.url), kind, remote=place)

    @property
    def file(self) -> File:
        """The local or remote file, for an input that is not a folder."""
        assert not isinstance(self.remote, RemoteFolder)
        return self.remote or self.path

    @property
    def folder(self) -> Folder:
        """The local or remote folder, for an input that is a folder."""
        assert not isinstance(self.remote, RemoteFile)
        return self.remote or self.path


def real_name(name: str) -> str:
    """Return a name that is the same for all spellings of a path or URL."""
    return name.rstrip("/") if urls.is_url(name) else os.path.realpath(name)


def any_remote(names: Sequence[NamedInput]) -> bool:
    """Return whether any of the inputs is named by URL."""
    return any(named.remote for named in names)


def resolve_inputs(
    names: Sequence[str], base: str = "", outputs: Collection[str] = ()
) -> list[NamedInput]:
    """Resolve the input arguments. Reject an input that is missing, unreadable or repeated.

    A relative name begins at the folder `base`, whose own name is never taken for a pattern. A
    pattern does not match `outputs`, which are the real names of the job's outputs.
    """
    if not names:
        raise UsageError("Name an input to split.")
    spelled_out = []
    for name in names:
        name = flags.check_location("The input", name)
        spelled_out += (
            [name] if os.path.exists(os.path.join(base, name)) else patterns.expand_braces(name)
        )
    are_remote = any(map(urls.is_url, spelled_out))
    groups = files.map_files(partial(_resolve, base, outputs), spelled_out, are_remote=are_remote)
    resolved = [named for group in groups for named in group]
    first_by_key: dict[tuple[str, str | None], NamedInput] = {}
    for named in resolved:
        first = first_by_key.setdefault((real_name(str(named)), named.inner), named)
        if first is not named:
            raise UsageError(
                f"An input is named twice, as {first} and as {named}, which would repeat its "
                "records."
            )
    return resolved


def _resolve(base: str, outputs: Collection[str], name: str) -> list[NamedInput]:
    """Return the input that has this name or, if there is none, the inputs that match it."""
    if name == PIPE:
        if os.isatty(0):
            raise UsageError("The input - is standard input, but nothing is piped into it.")
        return [NamedInput(Path(PIPE), "pipe")]
    find = partial(_find_remote if urls.is_url(name) else partial(_find_local, base), outputs)
    if found := find(name):
        return found
    if match := _WITH_INNER_PATH.fullmatch(name):
        inner = "/" + match["inner"].strip("/")
        if found := find(match["file"]):
            return [replace(named, inner=inner) for named in found]
    if urls.is_url(name):
        stores.check_bucket(name)
    if patterns.has_wildcards(name):
        raise InputError(f"The input {name} does not exist, and nothing matches it as a pattern.")
    raise InputError(f"The input {name} does not exist.")


def _find_local(base: str, outputs: Collection[str], written_name: str) -> list[NamedInput]:
    name = written_name and os.path.join(base, written_name)
    if name and os.path.exists(name):
        return [_local_input(name)]
    # A name such as `reads.h5:/signals` is split at the first colon that follows an existing file.
    for colon in re.finditer(":", name):
        if os.path.isfile(file_name := name[: colon.start()]):
            return [_local_input(file_name, "/" + name[colon.end() :].strip("/"))]
    if not patterns.has_wildcards(written_name):
        return []
    matches = patterns.match_locally(base, written_name)
    return [_local_input(path) for path in patterns.in_order(name, _without(outputs, matches))]


def _without(outputs: Collection[str], matches: Iterable[str]) -> Iterator[str]:
    """Yield the matches that are not among the outputs, and do not lie within any."""
    for match in matches:
        name = real_name(match) if outputs else ""
        while name and name not in outputs:
            name = name.rpartition("/")[0]
        if not name:
            yield match


def _local_input(name: str, inner: str | None = None) -> NamedInput:
    path = Path(name).absolute()
    if not os.access(path, os.R_OK):
        raise InputError(f"The input {name} cannot be read. Check its permissions.")
    if path.is_fifo() or name == "/dev/stdin":
        return NamedInput(path, "pipe")
    if not path.is_file() and not path.is_dir():
        raise InputError(f"The input {name} is not a file, a folder or a pipe.")
    return NamedInput(path, "folder" if path.is_dir() else "file", inner)


def _find_remote(outputs: Collection[str], url: str) -> list[NamedInput]:
    wants_folders = url.endswith("/")
    plain_url = url.rstrip("/")
    if found := stores.look_up(plain_url):
        # An object and a folder can have the same name. A final slash then means the folder.
        if isinstance(found, Stamp) and not wants_folders:
            return [NamedInput.at(RemoteFile(plain_url, found))]
        folder = RemoteFolder(plain_url)
        return [NamedInput.at(folder)] if found == "folder" or folder.objects else []
    if not patterns.has_wildcards(url):
        return []
    stamps = stores.match(plain_url)
    if wants_folders:
        stamps = {match: stamp for match, stamp in stamps.items() if stamp is None}
    inputs = []
    for match in patterns.in_order(url, _without(outputs, stamps)):
        stamp = stamps[match]
        inputs.append(NamedInput.at(RemoteFile(match, stamp) if stamp else RemoteFolder(match)))
    return inputs
