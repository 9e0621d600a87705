"""File operations that stay right under SIGKILL and on shared file systems."""

import ctypes
import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import xxhash

from gpushard.base import processes
from gpushard.base.errors import StorageError

T = TypeVar("T")

CHUNK = 1 << 20
PIPE = "-"  # the name of standard input
_FLUSH_BYTES = 1 << 25
_SYNC_THREADS = 32
_STALE_WAITS = (0, 0.01, 0.1, 0.5, 2)  # in seconds
TEMPORARY = ".gpushard-tmp-"


def temporary(folder: Path, suffix: str = "") -> Path:
    """An unused name in `folder`, which `sweep` clears once this process is dead."""
    return folder / f"{TEMPORARY}{processes.unique()}{suffix}"


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A temporary name in `folder`. Whatever still has that name at the end is removed."""
    draft = temporary(folder)
    try:
        yield draft
    finally:
        remove(draft)


def sweep(folder: Path) -> None:
    """Remove the temporary files of dead processes."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(TEMPORARY) and processes.is_orphan(name):
                remove(folder / name)


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)


def retry_if_stale(action: Callable[[], T]) -> T:
    """NFS says ESTALE for a file that another host has just replaced. A new look-up finds it."""
    for seconds in _STALE_WAITS:
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(seconds)
    return action()


def exists(path: Path) -> bool:
    return retry_if_stale(path.exists)


def names(folder: Path) -> list[str]:
    """What `folder` holds, temporary files aside; nothing if it is absent."""
    try:
        return [
            n for n in retry_if_stale(lambda: os.listdir(folder)) if not n.startswith(TEMPORARY)
        ]
    except FileNotFoundError:
        return []


def fresh_stat(path: str | Path) -> os.stat_result:
    """The file is opened first, which gets past NFS's cache of what another host has written."""

    def stat() -> os.stat_result:
        with open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno())

    return retry_if_stale(stat)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sync_contents(path: Path) -> None:
    """A file, or a folder's files. Several at once, so that they can share a disk's commits."""
    if not path.is_dir():
        sync(path)
        return
    files = files_under(path)
    with ThreadPoolExecutor(_SYNC_THREADS) as threads:
        for at in range(0, len(files), 1000):
            list(threads.map(sync, files[at : at + 1000]))


def start_writing(file: BinaryIO, just_written: int) -> None:
    """Every so often, start a growing file's write to disk, so that the last sync is short."""
    end = file.tell()
    if end // _FLUSH_BYTES != (end - just_written) // _FLUSH_BYTES:
        start = max(0, end - just_written - _FLUSH_BYTES)
        os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def reserve(file: BinaryIO, size: int) -> bool:
    """Set aside room for a file of that size. False where the file system cannot.

    posix_fallocate would then write every block instead, as on NFS 3.
    """
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
    while fallocate(file.fileno(), 0, 0, size):
        number = ctypes.get_errno()
        if number in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
            return False
        if number != errno.EINTR:
            raise OSError(number, os.strerror(number), file.name)
    return True


def read_json(path: Path) -> Any:
    return json.loads(retry_if_stale(path.read_bytes))


def read_each(folder: Path, make: Callable[..., T]) -> Iterator[T]:
    """A value made from the keys of each JSON file in a folder. Torn files are passed over."""
    for name in names(folder):
        with suppress(FileNotFoundError, ValueError, TypeError):
            yield make(**read_json(folder / name))


def create_json(path: Path, value: object, *, durable: bool = True) -> bool:
    """Make `path` appear whole, unless it exists. Of several callers, exactly one gets True."""
    with _json_draft(path, value, durable) as draft:
        try:
            os.link(draft, path)
        except OSError as error:
            # NFS can report failure for a link that it made: see open(2), under O_EXCL.
            if draft.stat().st_nlink == 2:
                return True
            if error.errno == errno.EEXIST:
                return False
            if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                raise StorageError(
                    f"{path.parent} is on a file system without hard links, which the job folder "
                    "needs. Put it elsewhere with --job; the input and output can stay."
                ) from error
            raise
    return True


def replace_json(path: Path, value: object, *, durable: bool = True) -> None:
    with _json_draft(path, value, durable) as draft:
        os.replace(draft, path)


@contextmanager
def _json_draft(path: Path, value: object, durable: bool) -> Iterator[Path]:
    with drafting(path.parent) as draft:
        with open(draft, "xb") as file:
            file.write(json.dumps(value).encode() + b"\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield draft


def chunks(path: Path) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def files_under(path: Path) -> list[Path]:
    """A folder's files, at any depth and in a fixed order; or just `path` if it is a file."""
    if not path.is_dir():
        return [path]
    return sorted(Path(root, name) for root, _, files in os.walk(path) for name in files)


def measure(path: Path) -> tuple[int, str]:
    """The size and checksum of a file, or of a folder's files and their names."""
    hasher = xxhash.xxh3_128()
    size = 0
    for file in files_under(path):
        if file != path:
            hasher.update(b"%b\0%d\0" % (os.fsencode(file.relative_to(path)), file.stat().st_size))
        for chunk in chunks(file):
            hasher.update(chunk)
            size += len(chunk)
    return size, hasher.hexdigest()


def digest(value: object) -> str:
    """A checksum of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def rechunked(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The same bytes in pieces of `size`. The last piece is shorter, and may be empty."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= size:
            yield bytes(held[:size])
            del held[:size]
    yield bytes(held)
