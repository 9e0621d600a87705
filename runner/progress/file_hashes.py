"""Compute the SHA-256 of a worker's files, for the record of a run."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpushard.base import storage
from gpushard.base.json_types import JsonObject
from gpushard.job import Job, inputs
from gpushard.job.dependencies import ABSENT, Dependency, Role


def describe(job: Job, files: Iterable[Dependency]) -> Iterator[JsonObject]:
    """Yield each file's path, size and SHA-256. The job caches them, so a resume hashes nothing."""
    for file in files:
        if file.checksum == ABSENT:
            continue
        cache = job.hashes(storage.digest([file.paths, file.checksum]))
        try:
            yield from storage.read_json(cache)
        except (OSError, ValueError):
            with suppress(OSError):
                entries = [_describe_path(Path(path), file.role) for path in file.paths]
                # A file that has changed since the run began is not what the run used, or is a log.
                if file.current_stamp() == file.stamp or file.has_same_content():
                    yield from entries
                    cache.parent.mkdir(parents=True, exist_ok=True)
                    storage.replace_json(cache, entries, durable=False)


def _describe_path(path: Path, role: Role) -> JsonObject:
    """Describe a file or folder. A data file is not hashed if it is very large."""
    members = storage.files_under(path)
    size = sum(member.stat().st_size for member in members)
    sha256 = None
    if role is not Role.DATA or size <= inputs.MAX_HASHED_BYTES:
        sha256 = _hash_folder(path, members) if path.is_dir() else _hash_file(path)
    return {"path": str(path), "bytes": size, "sha256": sha256}


def _hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_folder(folder: Path, members: Sequence[Path]) -> str:
    """Hash the lines that sha256sum prints for the folder's files, sorted by their names' bytes."""
    hasher = hashlib.sha256()
    for member in sorted(members, key=os.fsencode):
        name = os.fsencode(member.relative_to(folder))
        hasher.update(b"%b  ./%b\n" % (_hash_file(member).encode(), name))
    return hasher.hexdigest()
