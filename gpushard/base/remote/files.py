"""Remote files and folders, and the functions that treat remote and local files alike."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar, cast

from gpushard.base.errors import ChangedError, Error, InputError, StorageError
from gpushard.base.remote import stores
from gpushard.base.remote.stores import Stamp
from gpushard.base.remote.streams import RangeStream, ReadingOrder

T = TypeVar("T")
R = TypeVar("R")

#: An object of up to this size is read whole with a single request.
_SMALL_OBJECT_BYTES = 1 << 22


@dataclass(frozen=True)
class RemoteFile:
    """One version of an object."""

    url: str
    stamp: Stamp

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        """The last part of the URL."""
        return self.url.rpartition("/")[2]

    def read_range(self, start: int, stop: int) -> bytes:
        """Fetch a range. If that fails because the object has changed, raise ChangedError."""
        try:
            data = stores.read_range(self.url, self.stamp, start, stop)
        except Error:
            self.check_unchanged()
            raise
        if len(data) != stop - start:
            self.check_unchanged()
            raise StorageError(
                f"The storage of {self.url} gave {len(data):,} bytes for a range of "
                f"{stop - start:,}. If it cannot serve ranges, copy the data to a disk."
            )
        return data

    def read_bytes(self) -> bytes:
        """Fetch the whole object."""
        return self.read_range(0, self.stamp.size) if self.stamp.size else b""

    def download(self, target: Path) -> None:
        """Copy the object to a disk."""
        target.parent.mkdir(parents=True, exist_ok=True)
        if self.stamp.size <= _SMALL_OBJECT_BYTES:
            target.write_bytes(self.read_bytes())
            return
        with open_whole(self) as source, open(target, "wb") as copy:
            shutil.copyfileobj(source, copy)

    def check_unchanged(self) -> None:
        """Raise ChangedError if the URL no longer names this version."""
        self.compare_with(stores.look_up(self.url))

    def compare_with(self, current: object) -> None:
        """Raise ChangedError unless `current`, which is at the URL now, has this file's stamp."""
        if current == self.stamp:
            return
        change = "it is gone"
        if isinstance(current, Stamp):
            change = (
                f"it had {self.stamp.size:,} bytes and the version {self.stamp.version}, and now "
                f"has {current.size:,} and {current.version}"
            )
        raise ChangedError(
            f"The input {self.url} changed after it was split: {change}. Restore it, split it into "
            "a new folder with --job, or run with --rerun-changed to compute the results again."
        )


@dataclass(frozen=True)
class RemoteFolder:
    """The objects whose URLs begin with this URL and a slash. They are listed only once."""

    url: str
    #: The value of `objects`, if it is already known.
    listing: Mapping[str, Stamp] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    @cached_property
    def objects(self) -> Mapping[str, Stamp]:
        """The stamp of each object at any depth, by the object's path within the folder."""
        return stores.list_objects(self.url) if self.listing is None else self.listing

    def file(self, relative_path: str) -> RemoteFile:
        """Return one of the listed objects."""
        return RemoteFile(f"{self.url}/{relative_path}", self.objects[relative_path])

    def subfolders(self) -> dict[str, "RemoteFolder"]:
        """Return the folders directly within this folder, by name."""
        listings: dict[str, dict[str, Stamp]] = {}
        for path, stamp in self.objects.items():
            name, slash, rest = path.partition("/")
            if slash:
                listings.setdefault(name, {})[rest] = stamp
        return {name: RemoteFolder(f"{self.url}/{name}", inner) for name, inner in listings.items()}


File = Path | RemoteFile
Folder = Path | RemoteFolder


def open_file(file: File, order: ReadingOrder = ()) -> BinaryIO:
    """Open a file without buffering. A remote file fetches the ranges of `order` ahead."""
    if isinstance(file, Path):
        return open(file, "rb", buffering=0)
    return cast(BinaryIO, RangeStream(file.read_range, file.stamp.size, order))


def open_whole(file: File) -> BinaryIO:
    """Open a file that will be read from its start to its end."""
    if isinstance(file, Path):
        return open(file, "rb")
    return open_file(file, [[range(file.stamp.size)]])


def size_of(file: File) -> int:
    """Return the size of a file in bytes."""
    return file.stat().st_size if isinstance(file, Path) else file.stamp.size


def find_in(folder: Folder, relative_path: str) -> File | None:
    """Return the file at a path within a folder, or None if there is no such file."""
    if isinstance(folder, Path):
        return folder / relative_path if (folder / relative_path).is_file() else None
    return folder.file(relative_path) if relative_path in folder.objects else None


def stays_inside(relative_path: str) -> bool:
    """Return whether a path that comes from data is a plain path to a file within a folder."""
    parts = relative_path.split("/")
    return "\0" not in relative_path and all(part not in ("", ".", "..") for part in parts)


def local_path_for(folder: Path, remote: object, relative_path: str) -> Path:
    """Return where an object of the folder `remote` belongs within a local folder."""
    if not stays_inside(relative_path):
        raise InputError(
            f"{remote}/{relative_path} has a name that no file can have. Rename the object, or "
            "leave it out with --glob."
        )
    return folder / PurePosixPath(relative_path)


def map_files(function: Callable[[T], R], items: Sequence[T], *, are_remote: bool) -> Iterator[R]:
    """Yield `function(item)` for each item. The calls overlap if they wait for remote files."""
    if are_remote and len(items) > 1:
        return stores.concurrently(function, items)
    return map(function, items)
