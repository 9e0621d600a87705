"""The list of a folder's files, as `split` fixed it. Each entry is `SIZE TIME PATH` and a NUL."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from gpushard.base import InputError
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.plan_details import FolderDetails

OPENING_BYTES = 1024  # what a file costs, however small it is


class Entry(NamedTuple):
    size: int
    mtime_ns: int
    path: str  # within the input folder; empty if the input is that one file


def encode(size: int, mtime_ns: int, path: str) -> bytes:
    return b"%d %d %b\0" % (size, mtime_ns, os.fsencode(path))


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def of_shard(job: Job, plan: Plan, index: int) -> list[Entry]:
    details = plan.details_as(FolderDetails)
    path = job.prepared(details.list)
    start, stop, expected = details.spans[index]
    try:
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
    except FileNotFoundError:
        data = b""
    if checksum(data) != expected:
        raise InputError(f"The job's list of files, {path}, is damaged. Split into a new --job.")
    fields = (entry.split(b" ", 2) for entry in data.split(b"\0")[:-1])
    return [Entry(int(size), int(time), os.fsdecode(name)) for size, time, name in fields]


def paths(job: Job, plan: Plan) -> Iterator[str]:
    """Every file of a plan for folders; nothing for another kind of plan."""
    if not isinstance(plan.details, FolderDetails):
        return
    for index, shard in enumerate(plan.shards):
        folder = plan.inputs[shard.input].path
        yield from (
            os.path.join(folder, one.path).rstrip("/") for one in of_shard(job, plan, index)
        )
