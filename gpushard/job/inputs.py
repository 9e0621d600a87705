"""What the plan remembers of each input, and whether the file on disk is still that one."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

import xxhash

from gpushard.base import ChangedError, InputError, storage
from gpushard.job.paths import Job

#: The `kind` of an input that is a folder holding one array, as Zarr and N5 are.
ARRAY_FOLDER = "store"
#: A file that is larger than this is only ever sampled.
HASHED_WHOLE = 4 << 30
_SAMPLES = 64
_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class Input:
    path: str
    relative: str  # to the job folder, for when the two are moved together
    size: int
    mtime_ns: int
    sample: str
    kind: str = (
        "file"  # or pipe; folder, whose files are checked with their shards; or ARRAY_FOLDER
    )


def fingerprint(job: Job, path: Path) -> Input:
    """Describe a file as it is now. One of up to 4 MiB is hashed whole, a larger one in parts."""
    if path.is_dir():
        return _array_folder(job, path)
    stat, digest = sample(path)
    return Input(str(path), os.path.relpath(path, job.root), stat.st_size, stat.st_mtime_ns, digest)


def sample(path: Path) -> tuple[os.stat_result, str]:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        last = max(0, stat.st_size - _SAMPLE_BYTES)
        for offset in sorted({last * step // (_SAMPLES - 1) for step in range(_SAMPLES)}):
            hasher.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return stat, hasher.hexdigest()


def folder(job: Job, path: Path, size: int = 0) -> Input:
    """Describe a folder of files. The files themselves are checked with their shards."""
    return Input(str(path), os.path.relpath(path, job.root), size, 0, "", "folder")


def _array_folder(job: Job, path: Path) -> Input:
    """A Zarr or N5 array, by its files' names, sizes and newest time, and some of their content."""
    files = storage.files_under(path)
    hasher, size, newest = xxhash.xxh3_128(), 0, 0
    for number, file in enumerate(files):
        stat = file.stat()
        size, newest = size + stat.st_size, max(newest, stat.st_mtime_ns)
        hasher.update(b"%b\0%d\0" % (os.fsencode(file.relative_to(path)), stat.st_size))
        if number % -(-len(files) // _SAMPLES) == 0:
            with open(file, "rb") as opened:
                hasher.update(opened.read(_SAMPLE_BYTES))
    relative = os.path.relpath(path, job.root)
    return Input(str(path), relative, size, newest, hasher.hexdigest(), ARRAY_FOLDER)


def current(job: Job, planned: Sequence[Input]) -> tuple[Input, ...]:
    """The inputs as last accepted, each at the place where it is found today."""
    if storage.exists(job.accepted_inputs):
        try:
            planned = [Input(**entry) for entry in storage.read_json(job.accepted_inputs)]
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{job.accepted_inputs} is damaged. Delete it and run with --accept-input."
            ) from error
    return tuple(_located(job, entry) for entry in planned)


def _located(job: Job, entry: Input) -> Input:
    moved = os.path.normpath(job.root / entry.relative)
    if entry.kind == "pipe" or os.path.exists(entry.path) or not os.path.exists(moved):
        return entry
    return replace(entry, path=moved)


def verify(job: Job, known: Sequence[Input], *, accept: bool = False) -> tuple[Input, ...]:
    """Refuse inputs that changed. With `accept`, adopt those that differ only in their time."""
    found = tuple(_verified(job, entry, accept) for entry in known)
    if accept:
        storage.replace_json(job.accepted_inputs, [asdict(entry) for entry in found])
    return found


def _verified(job: Job, entry: Input, accept: bool) -> Input:
    if entry.kind == "pipe":
        return entry
    if entry.kind == "folder" and os.path.isdir(entry.path):
        return replace(entry, relative=os.path.relpath(entry.path, job.root))
    try:
        now = fingerprint(job, Path(entry.path))
    except FileNotFoundError:
        raise ChangedError(
            f"The input {entry.path} is gone. Put it back, or if it was moved, "
            "run with -i NEW_PATH --accept-input."
        ) from None
    if now.size != entry.size:
        change = f"its size was {entry.size:,} bytes and is now {now.size:,}"
    elif now.sample != entry.sample:
        change = "its size is the same but its content differs"
    elif now.mtime_ns == entry.mtime_ns or accept:
        return now
    else:
        raise ChangedError(
            f"The input {entry.path} was modified at {_when(now)}; the plan is for that of "
            f"{_when(entry)}. Its size and sampled content are the same. If it was only touched "
            "or copied, run with --accept-input; if it was edited, with --rerun-changed."
        )
    raise ChangedError(
        f"The input {entry.path} changed after it was split: {change}. Restore it, split it "
        "into a new folder with --job, or run with --rerun-changed to compute it afresh."
    )


def check_untouched(job: Job, entry: Input) -> None:
    """The cheap check, made after a shard has been read and before its result counts."""
    if entry.kind != "file":
        return
    with suppress(FileNotFoundError):
        stat = storage.fresh_stat(entry.path)
        if (stat.st_size, stat.st_mtime_ns) == (entry.size, entry.mtime_ns):
            return
    _verified(job, entry, accept=False)


class ArrayFolderWatch:
    """The cheap check for a Zarr or N5 array, whose files are too many to list after each tile."""

    def __init__(self, job: Job, entry: Input) -> None:
        self._job = job
        self._entry = entry
        self._verified_at = -1  # the newest change time within it, when it was last verified

    def check_untouched(self, read: Iterable[Path]) -> None:
        """`read` has the files that a tile may have been read from. Not all of them need exist."""
        root = Path(self._entry.path)
        # A file that is removed or replaced shows in the time of its folder.
        paths = {root / above for path in read for above in (path, *path.parents)}
        if 0 <= _newest_change(paths) <= self._verified_at:
            return
        newest = _newest_change([root, *root.rglob("*")])
        _verified(self._job, self._entry, accept=False)
        self._verified_at = newest


def _newest_change(paths: Iterable[Path]) -> int:
    newest = -1
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            newest = max(newest, path.stat().st_ctime_ns)
    return newest


def _when(entry: Input) -> str:
    return datetime.fromtimestamp(entry.mtime_ns / 1e9).isoformat(" ", "milliseconds")
