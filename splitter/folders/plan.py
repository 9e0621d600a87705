"""Plan folders of files. The split saves a list of the files, and each shard is a range of it."""

import os
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from gpushard.base import console, permissions
from gpushard.job import Input, Job, Plan, Shard, filelists, inputs
from gpushard.job.filelists import FILE_OVERHEAD_BYTES
from gpushard.job.plan_details import FolderDetails
from gpushard.splitter.folders import indexes
from gpushard.splitter.folders.scan import Scan
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, apportion, report_empty

_HASH_BUCKETS = 256


@dataclass
class _Listing:
    """The files of one input. Both arrays have an item for each file, and one item for the end."""

    #: Where each file's entry begins in the saved list.
    offsets: "array[int]"
    #: The total weight of the files before each file. A file's weight is its size plus
    #: `FILE_OVERHEAD_BYTES`.
    weights: "array[int]" = field(default_factory=lambda: array("q", [0]))
    #: The positions where a cut would separate a data file from its index.
    forbidden_cuts: set[int] = field(default_factory=set)

    @property
    def file_count(self) -> int:
        return len(self.weights) - 1

    @property
    def total_bytes(self) -> int:
        return self.weights[-1] - self.file_count * FILE_OVERHEAD_BYTES


class _NameHashes:
    """The hashes of file names, stored compactly to find repeats without a set of all names."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(_HASH_BUCKETS)]

    def add(self, name: str) -> None:
        self._buckets[hash(name) % _HASH_BUCKETS].append(hash(name))

    def are_unique(self) -> bool:
        return all(len(set(bucket)) == len(bucket) for bucket in self._buckets)


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Scan the input folders, save the list of their files in `folder`, and cut that list."""
    options.allow_only("folders", "glob")
    # A file that is named by itself must not be found again in a named folder.
    excluded = [*options.exclude, *(str(named) for named in names if named.kind == "file")]
    scan = Scan(options.glob or (), list(map(os.path.realpath, excluded)))
    folder.mkdir(parents=True)
    base_names = _NameHashes()
    with open(folder / "files", "x+b") as list_file:
        listings = [_write_listing(scan, named, list_file, base_names) for named in names]
        permissions.close_like(job.root, map(Path, scan.example_by_access.values()))
        shards, spans = _cut(listings, list_file, options)
    if shards:
        report_empty(
            [named for named, files in zip(names, listings, strict=True) if not files.file_count]
        )
    else:
        content = f"no file that matches {' or '.join(scan.globs)}" if scan.globs else "no file"
        problem = (
            f"The folder {names[0]} is empty: it holds {content}, or only files that belong to "
            "another input."
        )
        shards = [options.empty_shard(0, 0, problem)]
        spans = [(0, 0, filelists.checksum(b""))]
    file_count = sum(listing.file_count for listing in listings)
    found = f"Found {console.count(file_count, 'file')}"
    if scan.hidden_count:
        console.notice(f"{found}, leaving out {scan.hidden_count:,} whose names begin with a dot.")
    else:
        console.info(f"{found}.")
    entries = tuple(
        _input_entry(job, named, listing) for named, listing in zip(names, listings, strict=True)
    )
    details = FolderDetails(
        list=f"{folder.relative_to(job.all_prepared)}/files",
        spans=spans,
        unique=base_names.are_unique(),
        indexes=any(listing.forbidden_cuts for listing in listings),
    )
    return Plan("files", entries, options.to_json(), details, tuple(shards))


def _input_entry(job: Job, named: NamedInput, listing: _Listing) -> Input:
    if named.kind == "file":
        return inputs.fingerprint(job, named.path)
    return inputs.describe_folder(job, named.path, listing.total_bytes)


def _write_listing(
    scan: Scan, named: NamedInput, list_file: BinaryIO, base_names: _NameHashes
) -> _Listing:
    """Append one input's files to `list_file`, and add their names to `base_names`."""
    listing = _Listing(array("q", [list_file.tell()]))
    files: Iterable[tuple[str, str, os.stat_result]]
    if named.kind == "file":
        files = [(named.path.name, "", named.path.stat())]
    else:
        files = scan.files(str(named))
    previous_path = ""
    for name, path, status in files:
        if indexes.belong_together(previous_path, path):
            listing.forbidden_cuts.add(listing.file_count)
        previous_path = path
        written = list_file.write(filelists.encode(status.st_size, status.st_mtime_ns, path))
        listing.offsets.append(listing.offsets[-1] + written)
        listing.weights.append(listing.weights[-1] + status.st_size + FILE_OVERHEAD_BYTES)
        base_names.add(name)
    return listing


def _cut(
    listings: Sequence[_Listing], list_file: BinaryIO, options: SplitOptions
) -> tuple[list[Shard], list[tuple[int, int, str]]]:
    """Return the shards, and for each shard the start, end and checksum of its part of the list."""
    total_shards = options.shard_count(sum(listing.total_bytes for listing in listings))
    shard_counts = apportion(total_shards, [listing.weights[-1] for listing in listings])
    shards = []
    spans = []
    list_file.seek(0)
    for number, (listing, shard_count) in enumerate(zip(listings, shard_counts, strict=True)):
        if not listing.file_count:
            continue
        bounds = options.record_bounds(listing.file_count) or _even_bounds(listing, shard_count)
        for start, stop in pairwise(_avoid_forbidden_cuts(listing, bounds)):
            weight = listing.weights[stop] - listing.weights[start]
            shards.append(Shard(number, start, stop, weight))
            start_offset = listing.offsets[start]
            stop_offset = listing.offsets[stop]
            checksum = filelists.checksum(list_file.read(stop_offset - start_offset))
            spans.append((start_offset, stop_offset, checksum))
    return shards, spans


def _avoid_forbidden_cuts(listing: _Listing, bounds: list[int]) -> list[int]:
    """Move each cut that lies between a data file and its index to after both files."""
    allowed = set()
    for cut in bounds:
        while cut in listing.forbidden_cuts:
            cut += 1
        allowed.add(cut)
    return sorted(allowed)


def _even_bounds(listing: _Listing, shard_count: int) -> list[int]:
    """Return the first file of each shard, followed by the number of files.

    Each shard takes an equal share of the remaining weight, so that one huge file does not
    unbalance the later shards.
    """
    weights = listing.weights
    bounds = [0]
    for shards_left in range(min(shard_count, listing.file_count), 1, -1):
        start = bounds[-1]
        target = weights[start] + (weights[-1] - weights[start]) / shards_left
        stop = bisect_left(weights, target, start)
        if target - weights[stop - 1] < weights[stop] - target:
            stop -= 1  # The cut before this file is nearer to the target.
        # This shard and every later shard need at least one file.
        latest_stop = listing.file_count - (shards_left - 1)
        bounds.append(min(max(stop, start + 1), latest_stop))
    return [*bounds, listing.file_count]
