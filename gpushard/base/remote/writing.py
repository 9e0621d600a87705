"""Upload, move and delete objects. An upload stays invisible until it is committed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gpushard.base import storage
from gpushard.base.remote import stores

#: The size of each request of an upload, unless the file would then need too many requests.
_BLOCK_BYTES = 1 << 23
#: S3 allows 10,000 parts in an upload.
_MAX_BLOCKS = 9000


class Upload:
    """An object whose bytes are at the storage, but which does not exist there yet."""

    def __init__(self, url: str, source: BinaryIO, size: int) -> None:
        self._url = url
        filesystem, path = stores.connect(url)
        block_size = max(_BLOCK_BYTES, size // _MAX_BLOCKS)
        with stores.reporting_failures(url):
            _make_parent(filesystem, path)
            self._file = filesystem.open(path, "wb", block_size=block_size, autocommit=False)
            try:
                with self._file:
                    shutil.copyfileobj(source, self._file, storage.CHUNK)
            except BaseException:
                self.discard()
                raise

    @classmethod
    def of(cls, path: Path, url: str) -> "Upload":
        """Upload a local file."""
        with open(path, "rb") as source:
            return cls(url, source, path.stat().st_size)

    def commit(self) -> None:
        """Make the object appear, whole, in place of any earlier object."""
        with stores.reporting_failures(self._url):
            self._file.commit()

    def discard(self) -> None:
        """Free the uploaded bytes, if the storage can be reached and allows it."""
        with suppress(Exception):
            self._file.discard()


@contextmanager
def discarding_on_failure() -> Iterator[list[Upload]]:
    """Provide a list for uploads. If the block fails, the uncommitted ones are discarded."""
    uploads: list[Upload] = []
    try:
        yield uploads
    except Exception:
        stores.for_each(Upload.discard, uploads)
        raise


def put(path: Path, url: str) -> None:
    """Upload a local file and commit it, with as few requests as possible."""
    filesystem, remote_path = stores.connect(url)
    with stores.reporting_failures(url):
        _make_parent(filesystem, remote_path)
        filesystem.put_file(str(path), remote_path)


def delete(url: str) -> None:
    """Delete one object."""
    filesystem, path = stores.connect(url)
    with stores.reporting_failures(url), suppress(FileNotFoundError):
        filesystem.rm_file(path)


def move(url: str, new_url: str) -> None:
    """Give one object a new name within the same storage."""
    filesystem, path = stores.connect(url)
    _, new_path = stores.connect(new_url)
    with stores.reporting_failures(url):
        _make_parent(filesystem, new_path)
        filesystem.cp_file(path, new_path)
    delete(url)


def _make_parent(filesystem: Any, path: str) -> None:
    # fsspec's asynchronous file systems are object stores. They need no folders, and would create a
    # missing bucket instead.
    if not filesystem.async_impl:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
