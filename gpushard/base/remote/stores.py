"""Call the storage behind a URL through fsspec, and turn its failures into gpushard's errors.

fsspec and the package for each scheme find the credentials, and retry failed requests.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

from gpushard.base import extras, parallel
from gpushard.base.errors import Error, InputError, StorageError, UsageError
from gpushard.base.remote import urls

T = TypeVar("T")
R = TypeVar("R")

#: The number of requests that one process has under way at once.
CONCURRENT_REQUESTS = 32
#: The keys under which fsspec's file systems report what changes with an object's content.
_VERSION_KEYS = ("ETag", "etag", "generation", "Content-MD5", "Digest", "mtime", "last_modified")

#: A lock for each process. Connecting takes a third of a second, so only one thread should do it.
_connecting: dict[int, threading.Lock] = {}


class Stamp(NamedTuple):
    """What identifies one version of an object."""

    size: int
    #: The ETag or, if the storage has none, its nearest equivalent.
    version: str


def connect(url: str) -> tuple[Any, str]:
    """Return the fsspec file system for a URL, and the URL's path within that file system."""
    scheme, _, rest = url.partition("://")
    with _connecting.setdefault(os.getpid(), threading.Lock()):
        filesystem = _open_filesystem(f"{scheme}://{rest.partition('/')[0]}", os.getpid())
    return filesystem, filesystem._strip_protocol(url)


@cache
def _open_filesystem(root: str, _owner_pid: int) -> Any:
    """Connect to a bucket or host. `_owner_pid` is a cache key, so a fork gets its own."""
    scheme = urls.scheme_of(root)
    extras.require("cloud", "fsspec", *(["s3fs"] if scheme == "s3" else []))
    import fsspec

    # A cached listing would hide that an object has changed.
    options: dict[str, object] = {"use_listings_cache": False, "skip_instance_cache": True}
    if scheme == "s3":
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 2 * CONCURRENT_REQUESTS, **configured}
        options["local_expiry_check"] = True  # See `read_range`.
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise UsageError(f"{root} cannot be opened: {error}.") from None
    with reporting_failures(root):
        return fsspec.core.url_to_fs(root, **options)[0]


def disconnect() -> None:
    """Forget all connections, so that the next call looks for credentials and settings anew."""
    _open_filesystem.cache_clear()


@contextmanager
def reporting_failures(url: str) -> Iterator[None]:
    """Convert whatever the storage's library raises to an error that names the cause."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        disconnect()
        detail = urls.without_credentials(" ".join(str(error).split()))[:300].rstrip(".")
        # botocore's NoCredentialsError and its relatives are not OSErrors.
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise InputError(
                f"Access to {url} is denied ({detail}). Check the credentials, and the rights that "
                "they give."
            ) from None
        if isinstance(error, FileNotFoundError):
            raise InputError(f"{url} does not exist ({detail}).") from None
        raise StorageError(
            f"The storage of {url} failed ({detail or type(error).__name__}). Check the server and "
            "the network, then repeat the command; finished shards are kept."
        ) from None


def look_up(url: str) -> Stamp | str | None:
    """Return an object's stamp. Return "folder" for a folder, or None if nothing is there."""
    filesystem, path = connect(url)
    with reporting_failures(url):
        try:
            info = filesystem.info(path)
        except FileNotFoundError:
            return None
    return "folder" if info["type"] == "directory" else _stamp_of(url, info)


def check_bucket(url: str) -> None:
    """Raise an error if a URL's bucket does not exist."""
    scheme, _, path = url.partition("://")
    bucket = path.partition("/")[0]
    if scheme == "s3" and look_up(f"{scheme}://{bucket}") is None:
        raise InputError(f"The bucket {bucket} of {url} does not exist.")


def list_objects(folder: str) -> dict[str, Stamp]:
    """Return the objects at any depth in a folder, by their paths within the folder."""
    filesystem, path = connect(folder)
    prefix = f"{path.rstrip('/')}/"
    with reporting_failures(folder):
        found = filesystem.find(path, detail=True)
    return {
        name.removeprefix(prefix): _stamp_of(f"{folder}/{name.removeprefix(prefix)}", info)
        for name, info in found.items()
        if name.startswith(prefix) and not _is_folder(name, info)
    }


def match(pattern: str) -> dict[str, Stamp | None]:
    """Return the stamp of each object that matches a pattern, by URL. A folder has None."""
    filesystem, path = connect(pattern)
    with reporting_failures(pattern):
        found = filesystem.glob(path, detail=True)
    # The file system's path lacks the URL's start, which is the scheme and perhaps a host.
    start = pattern.rstrip("/").removesuffix(path.rstrip("/"))
    matches: dict[str, Stamp | None] = {}
    for name, info in found.items():
        url = start + name.rstrip("/")
        matches[url] = None if _is_folder(name, info) else _stamp_of(url, info)
    return matches


def pins_reads(url: str) -> bool:
    """Return whether `read_range` fails for an object that is no longer the expected version."""
    return urls.scheme_of(url) == "s3"


def read_range(url: str, stamp: Stamp, start: int, stop: int) -> bytes:
    """Fetch a range of an object, with one request."""
    filesystem, path = connect(url)
    with reporting_failures(url):
        if not pins_reads(url):
            return bytes(filesystem.cat_file(path, start=start, end=stop))
        # With the size given, s3fs makes no request to open the file. It then compares the ETag of
        # its response with the one in `details`.
        with filesystem.open(path, "rb", size=stamp.size, cache_type="none") as file:
            file.details = {"name": path, "size": stamp.size, "ETag": f'"{stamp.version}"'}
            file.seek(start)
            return bytes(file.read(stop - start))


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, while many calls wait for the storage."""
    context = contextvars.copy_context()
    pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)

    def call(item: T) -> R:
        return context.copy().run(function, item)

    try:
        yield from parallel.mapped(call, items, pool, CONCURRENT_REQUESTS)
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(function: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `function` for the items concurrently, and return when every call has ended."""
    for _ in concurrently(function, items):
        pass


def in_background(request: Callable[..., R], *arguments: object) -> Future[R]:
    """Start a call that makes a single request, and return at once."""
    return _request_pool(os.getpid()).submit(request, *arguments)


@cache
def _request_pool(_owner_pid: int) -> ThreadPoolExecutor:
    """Return this process's threads. `_owner_pid` is a cache key, so a fork gets its own."""
    return ThreadPoolExecutor(CONCURRENT_REQUESTS)


def _is_folder(name: str, info: dict[str, Any]) -> bool:
    """Return whether an entry is a folder, or the empty object that some tools make for one."""
    return bool(
        info["type"] == "directory" or (name.endswith(("/", "_$folder$")) and not info["size"])
    )


def _stamp_of(url: str, info: dict[str, Any]) -> Stamp:
    if "?versionId=" in url:
        raise InputError(f"{url} cannot be read, because its name looks like a query. Rename it.")
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    if version is None or info["size"] is None:
        raise InputError(
            f"The storage gives no size, or no ETag or time, for {url}, so a change could not be "
            "noticed. Copy it to a disk."
        )
    return Stamp(int(info["size"]), str(version).strip('"'))
