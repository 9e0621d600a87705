"""Download the objects of a worker's current shards, into a folder that is private to it."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import islice
from pathlib import Path

from gpushard.base import storage
from gpushard.base.errors import StorageError
from gpushard.base.remote import stores
from gpushard.base.remote.files import RemoteFile

_MAX_ANNOUNCED_OBJECTS = 256
_MAX_ANNOUNCED_BYTES = 1 << 24

_folder: Path | None = None
#: The requests that were started ahead for the current shard and for the next.
_announced: deque[dict[RemoteFile, Future[bytes]]] = deque(maxlen=2)


def folder_beside(scratch: Path) -> Path:
    """Return the folder for the downloads of the worker that has this scratch folder."""
    return scratch.with_name(f"{scratch.name}-objects")


def use_folder(path: Path) -> None:
    """Set the folder for this process. The caller must see to its removal."""
    global _folder
    _folder = path


def folder() -> Path:
    """Return the folder, which is created only by the first download."""
    assert _folder, "only a worker's process downloads objects"
    return _folder


def announce(files: Iterable[RemoteFile]) -> None:
    """Begin to fetch the first few of the objects that will be needed next."""
    started = {}
    total_bytes = 0
    for file in islice(files, _MAX_ANNOUNCED_OBJECTS):
        total_bytes += file.stamp.size
        if total_bytes > _MAX_ANNOUNCED_BYTES:
            break
        started[file] = stores.in_background(file.read_bytes)
    _announced.append(started)


def read_bytes(file: RemoteFile) -> bytes:
    """Return the content of an object, which may have been announced."""
    started = _take_announced(file)
    return started.result() if started else file.read_bytes()


def fetch(file: RemoteFile, path: Path) -> None:
    """Download an object to a path within the folder, unless that has been done already."""
    try:
        if not path.exists():
            folder().mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            with storage.drafting(folder()) as draft:
                if started := _take_announced(file):
                    draft.write_bytes(started.result())
                else:
                    file.download(draft)
                draft.rename(path)
    except OSError as error:
        raise StorageError(
            f"Cannot download {file} into {folder().parent}: {error}. Use --scratch to choose a "
            "folder with more space, or split into smaller shards."
        ) from error


def _take_announced(file: RemoteFile) -> Future[bytes] | None:
    for requests in list(_announced):
        if started := requests.pop(file, None):
            return started
    return None
