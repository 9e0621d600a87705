"""Fingerprint each input for the plan, and check later that the input has not changed."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

import xxhash

from gpushard.base import ChangedError, InputError, storage
from gpushard.base.json_types import JsonObject
from gpushard.base.remote import files, stores
from gpushard.base.remote.files import File, Folder, RemoteFile, RemoteFolder
from gpushard.base.remote.stores import Stamp
from gpushard.job.paths import Job

#: The `kind` of an input that is a folder holding one array, such as a Zarr or N5 array.
ARRAY_FOLDER = "store"
#: The size in bytes of the largest file that is ever hashed whole. Larger files are only sampled.
MAX_HASHED_BYTES = 4 << 30
#: A fingerprint hashes this many evenly spaced probes of the input, each of this size.
_PROBE_COUNT = 64
_PROBE_BYTES = 1 << 16


@dataclass(frozen=True)
class Input:
    """The fingerprint of one input, as the plan saves it."""

    #: What is read: a local path, a URL, or the path of the job's copy of a remote input.
    path: str
    #: The path relative to the job folder, which still holds if the two are moved together.
    relative: str
    size: int
    mtime_ns: int
    #: A checksum of evenly spaced parts of the content.
    sample: str
    #: "file", "pipe", "folder" or ARRAY_FOLDER. A folder's files are checked with their shards.
    kind: str = "file"
    #: For a remote input, its URL and the version that was split. See `version_of`.
    url: str = ""
    version: str = ""

    @property
    def name(self) -> str:
        """The path or URL that the user knows."""
        return self.url or self.path

    @property
    def is_read_remotely(self) -> bool:
        """Whether the input is remote, and the job has no copy of it."""
        return self.path == self.url

    @property
    def file(self) -> File:
        """The file to read."""
        if self.is_read_remotely:
            return RemoteFile(self.url, Stamp(self.size, self.version))
        return Path(self.path)

    @property
    def folder(self) -> Folder:
        """The folder to read."""
        return RemoteFolder(self.url) if self.is_read_remotely else Path(self.path)

    def to_json(self) -> JsonObject:
        """Return the fields. A local input has only those that every job format knows."""
        fields = asdict(self)
        if not self.url:
            del fields["url"], fields["version"]
        return fields


def version_of(remote: RemoteFile | RemoteFolder) -> str:
    """Return an object's ETag, or a digest of the ETags of a folder's objects."""
    if isinstance(remote, RemoteFile):
        return remote.stamp.version
    return storage.digest(dict(remote.objects))


def fingerprint(job: Job, path: File) -> Input:
    """Describe a file or an array folder as it is now."""
    if isinstance(path, RemoteFile):
        return Input(path.url, "", path.stamp.size, 0, "", "file", path.url, path.stamp.version)
    if path.is_dir():
        return _fingerprint_array_folder(job, path)
    stat, digest = hash_probes(path)
    return Input(str(path), os.path.relpath(path, job.root), stat.st_size, stat.st_mtime_ns, digest)


def hash_probes(path: Path) -> tuple[os.stat_result, str]:
    """Return a file's status, and a checksum of evenly spaced parts of the file.

    The parts cover the whole of a file of up to 4 MiB.
    """
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        last_offset = max(0, stat.st_size - _PROBE_BYTES)
        offsets = {last_offset * step // (_PROBE_COUNT - 1) for step in range(_PROBE_COUNT)}
        for offset in sorted(offsets):
            hasher.update(os.pread(file.fileno(), _PROBE_BYTES, offset))
    return stat, hasher.hexdigest()


def describe_folder(job: Job, path: Folder, size: int = 0) -> Input:
    """Describe a folder of files. The files themselves are checked with their shards."""
    if isinstance(path, RemoteFolder):
        return Input(path.url, "", size, mtime_ns=0, sample="", kind="folder", url=path.url)
    relative = os.path.relpath(path, job.root)
    return Input(str(path), relative, size, mtime_ns=0, sample="", kind="folder")


def _fingerprint_array_folder(job: Job, path: Path) -> Input:
    """Describe a Zarr or N5 array.

    The fingerprint covers the name and size of every file, the newest modification time, and the
    first bytes of some of the files.
    """
    members = storage.files_under(path)
    probe_interval = math.ceil(len(members) / _PROBE_COUNT)
    hasher = xxhash.xxh3_128()
    total_size = 0
    newest_mtime = 0
    for number, file in enumerate(members):
        stat = file.stat()
        total_size += stat.st_size
        newest_mtime = max(newest_mtime, stat.st_mtime_ns)
        hasher.update(b"%b\0%d\0" % (os.fsencode(file.relative_to(path)), stat.st_size))
        if number % probe_interval == 0:
            with open(file, "rb") as stream:
                hasher.update(stream.read(_PROBE_BYTES))
    relative = os.path.relpath(path, job.root)
    return Input(str(path), relative, total_size, newest_mtime, hasher.hexdigest(), ARRAY_FOLDER)


def current_inputs(job: Job, planned: Sequence[Input]) -> tuple[Input, ...]:
    """Return the inputs with their current paths.

    Any fingerprints that --accept-input saved take the place of the planned fingerprints.
    """
    if storage.exists(job.accepted_inputs):
        try:
            planned = [Input(**entry) for entry in storage.read_json(job.accepted_inputs)]
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{job.accepted_inputs} is damaged. Delete it and run with --accept-input."
            ) from error
    return tuple(_relocate(job, entry) for entry in planned)


def _relocate(job: Job, entry: Input) -> Input:
    """Return the entry, with a new path if the input was moved together with the job folder."""
    if entry.is_read_remotely:
        return entry
    moved_path = os.path.normpath(job.root / entry.relative)
    if entry.kind == "pipe" or os.path.exists(entry.path) or not os.path.exists(moved_path):
        return entry
    return replace(entry, path=moved_path)


def verify(job: Job, expected: Sequence[Input], *, accept: bool = False) -> tuple[Input, ...]:
    """Return the inputs' current fingerprints, or raise ChangedError if an input has changed.

    With `accept`, allow inputs that differ only in modification time, and save the new times.
    """
    check_remote(expected)
    verified = tuple(_verify_input(job, entry, accept=accept) for entry in expected)
    if accept:
        storage.replace_json(job.accepted_inputs, [entry.to_json() for entry in verified])
    return verified


def check_remote(entries: Sequence[Input], *, allow_missing: bool = False) -> None:
    """Raise ChangedError if any remote file or array is no longer the version that was split."""

    def check(entry: Input) -> None:
        if entry.kind == "file":
            current = stores.look_up(entry.url)
            if current or not allow_missing:
                RemoteFile(entry.url, Stamp(entry.size, entry.version)).compare_with(current)
            return
        folder = RemoteFolder(entry.url)
        if version_of(folder) != entry.version and (folder.objects or not allow_missing):
            raise ChangedError(
                f"The input {entry.url} changed after it was split. Restore it, split it into a "
                "new folder with --job, or run with --rerun-changed to compute the results again."
            )

    versioned = [entry for entry in entries if entry.version]
    for _ in files.map_files(check, versioned, are_remote=True):
        pass


def _verify_input(job: Job, entry: Input, *, accept: bool) -> Input:
    """Return one input's current fingerprint, or raise ChangedError if the input has changed."""
    if entry.kind == "pipe" or entry.is_read_remotely:
        return entry
    if entry.kind == "folder" and os.path.isdir(entry.path):
        return replace(entry, relative=os.path.relpath(entry.path, job.root))
    try:
        now = fingerprint(job, Path(entry.path))
    except FileNotFoundError:
        raise ChangedError(
            f"The input {entry.path} is gone. Restore it or, if it was moved, run with -i NEW_PATH "
            "--accept-input."
        ) from None
    now = replace(now, url=entry.url, version=entry.version)
    if now.size != entry.size:
        change = f"its size was {entry.size:,} bytes and is now {now.size:,}"
    elif now.sample != entry.sample:
        change = "its size is the same but its content differs"
    elif now.mtime_ns == entry.mtime_ns or accept:
        return now
    else:
        raise ChangedError(
            f"The input {entry.path} was modified at {_format_mtime(now)}, but the job was split "
            f"from the version of {_format_mtime(entry)}. Its size and sampled content are the "
            "same. If it was only touched or copied, run with --accept-input. If it was edited, "
            "run with --rerun-changed."
        )
    raise ChangedError(
        f"The input {entry.path} changed after it was split: {change}. Restore it, split it into a "
        "new folder with --job, or run with --rerun-changed to compute the results again."
    )


def check_untouched(job: Job, entry: Input) -> None:
    """Raise ChangedError if an input file's size or modification time has changed.

    This check is cheap. It is made after a shard has been read and before its result is published.
    """
    if entry.kind != "file":
        return
    if entry.is_read_remotely:
        if not stores.pins_reads(entry.url):
            check_remote([entry])
        return
    with suppress(FileNotFoundError):
        stat = storage.fresh_stat(entry.path)
        if stat.st_size == entry.size and stat.st_mtime_ns == entry.mtime_ns:
            return
    _verify_input(job, entry, accept=False)


class ArrayFolderWatch:
    """A cheap check that a Zarr or N5 array is unchanged.

    Listing all files of such an array after each tile would be too slow.
    """

    def __init__(self, job: Job, entry: Input) -> None:
        self._job = job
        self._entry = entry
        # The newest change time (ctime) within the array when the array was last verified.
        self._verified_ctime = -1

    def check_untouched(self, tile_files: Iterable[Path]) -> None:
        """Verify the whole array if any of a tile's files has changed since the last verification.

        `tile_files` are the files that the tile may have been read from. They need not all exist.
        """
        root = Path(self._entry.path)
        # Removing or replacing a file changes the time of its folder, so check the folders too.
        paths = {root / path for file in tile_files for path in (file, *file.parents)}
        tile_ctime = _newest_ctime(paths)
        any_path_exists = tile_ctime >= 0
        if any_path_exists and tile_ctime <= self._verified_ctime:
            return
        newest = _newest_ctime([root, *root.rglob("*")])
        _verify_input(self._job, self._entry, accept=False)
        self._verified_ctime = newest


def _newest_ctime(paths: Iterable[Path]) -> int:
    """Return the newest change time among the paths, or -1 if none of the paths exists."""
    newest = -1
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            newest = max(newest, path.stat().st_ctime_ns)
    return newest


def _format_mtime(entry: Input) -> str:
    return datetime.fromtimestamp(entry.mtime_ns / 1e9).isoformat(" ", "milliseconds")
