"""The list of an input folder's files, which `split` saves in the job folder.

Each entry is `SIZE VERSION PATH`, followed by a NUL byte.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

import xxhash

from gpushard.base import InputError
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.plan_details import FolderDetails

#: The cost of opening a file, in bytes of work. Even an empty file costs this much.
FILE_OVERHEAD_BYTES = 1024


class Entry(NamedTuple):
    """One file of the list."""

    size: int
    #: The modification time in nanoseconds, or the ETag of a remote file.
    version: str
    path: str  # Relative to the input folder. Empty if the input is this file itself.


def encode(size: int, version: str, path: str) -> bytes:
    """Return the bytes of one entry of the list."""
    return b"%d %b %b\0" % (size, quote(version).encode(), os.fsencode(path))


def checksum(data: bytes) -> str:
    """Return the checksum of one shard's part of the list."""
    return xxhash.xxh3_64_hexdigest(data)


def read_shard_entries(job: Job, plan: Plan, index: int) -> list[Entry]:
    """Read the entries of the shard numbered `index`, and verify their checksum."""
    details = plan.details_as(FolderDetails)
    path = job.prepared(details.list)
    start, stop, expected_checksum = details.spans[index]
    try:
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
    except FileNotFoundError:
        data = b""
    if checksum(data) != expected_checksum:
        raise InputError(f"The job's list of files, {path}, is damaged. Split into a new --job.")
    encoded_entries = data.split(b"\0")[:-1]  # Nothing follows the last NUL.
    fields = (entry.split(b" ", 2) for entry in encoded_entries)
    return [Entry(int(size), unquote(version), os.fsdecode(name)) for size, version, name in fields]


def paths(job: Job, plan: Plan) -> Iterator[str]:
    """Yield the full path of every listed file. Yield nothing if the plan is not for folders."""
    if not isinstance(plan.details, FolderDetails):
        return
    for index, shard in enumerate(plan.shards):
        folder = plan.inputs[shard.input].path
        for entry in read_shard_entries(job, plan, index):
            yield os.path.join(folder, entry.path).rstrip("/")
