"""File operations that stay correct under SIGKILL and on shared file systems."""

import ctypes
import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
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
_SYNC_BATCH_FILES = 1000
_STALE_WAITS = (0, 0.01, 0.1, 0.5, 2)  # in seconds
TEMPORARY = ".gpushard-tmp-"
#: The empty file with which gpushard, Spark and others mark a folder as complete.
SUCCESS = "_SUCCESS"
_JSON_READ_BYTES = 1 << 16
_SORTING_ENCODER = json.JSONEncoder(sort_keys=True, check_circular=False)


def temporary(folder: Path, suffix: str = "") -> Path:
    """Return an unused path in `folder`. `sweep` removes its file once this process is dead."""
    return folder / f"{TEMPORARY}{processes.unique()}{suffix}"


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a temporary path in `folder`, and afterwards remove whatever is still at that path."""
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
    """Remove a file or a whole folder, if it exists."""
    try:
        path.unlink(missing_ok=True)
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)


def retry_if_stale(action: Callable[[], T]) -> T:
    """Call `action`, and retry it after ESTALE.

    NFS reports ESTALE for a file that another host has just replaced. A new look-up finds the file.
    """
    for seconds in _STALE_WAITS:
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(seconds)
    return action()


def exists(path: Path) -> bool:
    """Return whether `path` exists, retrying after ESTALE."""
    return retry_if_stale(path.exists)


def names(folder: Path) -> list[str]:
    """List a folder without its temporary files. A missing folder counts as empty."""
    try:
        entries = retry_if_stale(lambda: os.listdir(folder))
    except FileNotFoundError:
        return []
    return [name for name in entries if not name.startswith(TEMPORARY)]


def fresh_stat(path: str | Path) -> os.stat_result:
    """Return a file's current status. Opening the file first bypasses NFS's attribute cache."""

    def stat() -> os.stat_result:
        with open(path, "rb", buffering=0) as file:
            return os.fstat(file.fileno())

    return retry_if_stale(stat)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sync_contents(path: Path) -> None:
    """Flush a file, or all of a folder's files, to disk."""
    if not path.is_dir():
        sync(path)
        return
    files = files_under(path)
    # Concurrent syncs are faster, because they can share the file system's journal commits.
    with ThreadPoolExecutor(_SYNC_THREADS) as threads:
        for start in range(0, len(files), _SYNC_BATCH_FILES):
            list(threads.map(sync, files[start : start + _SYNC_BATCH_FILES]))


def start_writing(file: BinaryIO, just_written: int) -> None:
    """Start flushing a growing file after every 32 MiB, so that the final sync is short.

    Call this after each write, with the number of bytes that were written.
    """
    end = file.tell()
    if end // _FLUSH_BYTES != (end - just_written) // _FLUSH_BYTES:
        start = max(0, end - just_written - _FLUSH_BYTES)
        os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)


def reserve(file: BinaryIO, size: int) -> bool:
    """Allocate `size` bytes for a file. Return False if the file system cannot allocate ahead.

    This avoids `os.posix_fallocate`, which would then write every block, as it does on NFS 3.
    """
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
    while fallocate(file.fileno(), 0, 0, size) != 0:
        number = ctypes.get_errno()
        if number in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
            return False
        if number != errno.EINTR:
            raise OSError(number, os.strerror(number), file.name)
    return True


def read_json(path: Path | str) -> Any:
    """Parse a JSON file, retrying after ESTALE."""

    def read() -> bytes:
        # A file object would cost more than the reading, and a job may have a million receipts.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(partial(os.read, descriptor, _JSON_READ_BYTES), b""))
        finally:
            os.close(descriptor)

    return json.loads(retry_if_stale(read))


def read_each(folder: Path, make: Callable[..., T]) -> Iterator[T]:
    """Yield `make(**content)` for each JSON file in a folder. Skip incomplete or vanished files."""
    for name in names(folder):
        with suppress(FileNotFoundError, ValueError, TypeError):
            yield make(**read_json(folder / name))


def create_json(path: Path, value: object, *, durable: bool = True) -> bool:
    """Create a JSON file atomically. Return False, and write nothing, if `path` already exists.

    If several processes race, exactly one gets True. `durable` syncs the content to disk first.
    """
    with _json_draft(path, value, durable=durable) as draft:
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
                    "needs. Use --job to put the job folder elsewhere. The input and output can "
                    "stay where they are."
                ) from error
            raise
    return True


def replace_json(path: Path, value: object, *, durable: bool = True) -> None:
    """Create or replace a JSON file atomically. `durable` syncs the content to disk first."""
    with _json_draft(path, value, durable=durable) as draft:
        os.replace(draft, path)


@contextmanager
def _json_draft(path: Path, value: object, *, durable: bool) -> Iterator[Path]:
    """Write `value` to a temporary file beside `path`, and yield the temporary path."""
    with drafting(path.parent) as draft:
        with open(draft, "xb") as file:
            file.write(json.dumps(value).encode() + b"\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield draft


def chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's content in pieces of up to `CHUNK` bytes."""
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def read_ranges(stream: BinaryIO, ranges: Iterable[range]) -> Iterator[bytes]:
    """Yield the given byte ranges of a stream in pieces of up to `CHUNK` bytes."""
    for byte_range in ranges:
        stream.seek(byte_range.start)
        for start in byte_range[::CHUNK]:
            yield stream.read(min(CHUNK, byte_range.stop - start))


def files_under(path: Path) -> list[Path]:
    """Return the sorted files at any depth in a folder. For a file, return `[path]`."""
    if not path.is_dir():
        return [path]
    return sorted(Path(root, name) for root, _, files in os.walk(path) for name in files)


def measure(path: Path) -> tuple[int, str]:
    """Return the size and checksum of a file, or of a folder's files and their names."""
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
    """Return a checksum of any value that can be written as JSON."""
    return xxhash.xxh3_128_hexdigest(_SORTING_ENCODER.encode(value).encode())


def rechunked(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield the same bytes in pieces of `size`. The last piece is shorter, and may be empty."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= size:
            yield bytes(buffer[:size])
            del buffer[:size]
    yield bytes(buffer)
