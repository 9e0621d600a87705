"""Plan folders of files. The split saves a list of the files, and each shard is a range of it."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from os.path import splitext
from pathlib import Path
from typing import BinaryIO

from gpushard.base import UsageError, console, permissions
from gpushard.base.remote import files, urls
from gpushard.base.remote.files import RemoteFile
from gpushard.job import Input, Job, Plan, Shard, filelists, inputs
from gpushard.job.filelists import FILE_OVERHEAD_BYTES
from gpushard.job.plan_details import FolderDetails, ObjectDetails
from gpushard.splitter.folders import indexes, stems
from gpushard.splitter.folders.scan import Found, Scan
from gpushard.splitter.input_names import NamedInput, any_remote, real_name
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
    #: For each file, whether it must stay with the file before it. That holds for an index and its
    #: data file, and with --group-by stem for the files of one stem.
    stays_with_previous: bytearray = field(default_factory=bytearray)
    has_indexes: bool = False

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
    options.allow_only("folders", "glob", "group_by")
    by_stem = stems.are_grouped(options.to_json())
    if by_stem and any(named.kind != "folder" for named in names):
        raise UsageError("--group-by stem applies to the files of a folder, not to a named file.")
    # A file that is named by itself must not be found again in a named folder.
    excluded = [*options.exclude, *(str(named) for named in names if named.kind == "file")]
    scan = Scan(options.glob or (), list(map(real_name, excluded)), by_stem=by_stem)
    _check_not_nested(names)
    folder.mkdir(parents=True)
    base_names = _NameHashes()
    with open(folder / "files", "x+b") as list_file:
        listings = [_write_listing(scan, named, list_file, base_names) for named in names]
        permissions.close_like(job.root, map(Path, scan.example_by_access.values()))
        shards, spans = _cut(listings, list_file, options, by_stem=by_stem)
    if shards:
        report_empty(
            [named for named, found in zip(names, listings, strict=True) if not found.file_count]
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
    details_class = ObjectDetails if any_remote(names) else FolderDetails
    details = details_class(
        list=f"{folder.relative_to(job.all_prepared)}/files",
        spans=spans,
        unique=base_names.are_unique(),
        indexes=any(listing.has_indexes for listing in listings),
    )
    plan = Plan("files", entries, options.to_json(), details, tuple(shards))
    if not by_stem:
        _warn_if_stems_are_cut(job, plan)
    return plan


def _check_not_nested(names: Sequence[NamedInput]) -> None:
    """Reject a remote folder within another. On a disk, the scan visits each folder only once."""
    folders = sorted(f"{named}/" for named in names if named.remote and named.kind == "folder")
    for outer, inner in pairwise(folders):
        if urls.is_within(inner, outer):
            raise UsageError(f"The input {inner} lies in {outer}, which would repeat its files.")


def _warn_if_stems_are_cut(job: Job, plan: Plan) -> None:
    """Warn about the first two files, such as 1.jpg and 1.txt, that a cut has separated."""
    last_path = ""
    for index, shard in enumerate(plan.shards):
        entries = filelists.read_shard_entries(job, plan, index)
        if not entries:
            continue
        first_path = entries[0].path
        if shard.start and splitext(first_path)[0] == splitext(last_path)[0]:
            console.warn(
                f"{last_path} and {first_path} have the same stem, but lie in different shards. If "
                "such files belong together, split into a new --job with --group-by stem."
            )
            return
        last_path = entries[-1].path


def _input_entry(job: Job, named: NamedInput, listing: _Listing) -> Input:
    if named.kind == "file":
        return inputs.fingerprint(job, named.file)
    return inputs.describe_folder(job, named.folder, listing.total_bytes)


def _write_listing(
    scan: Scan, named: NamedInput, list_file: BinaryIO, base_names: _NameHashes
) -> _Listing:
    """Append one input's files to `list_file`, and add their names to `base_names`."""
    listing = _Listing(array("q", [list_file.tell()]))
    previous_path = ""
    for found in _files_of(scan, named):
        path = found.path
        if named.remote and path:
            files.local_path_for(Path(), named, path)  # This rejects a name such as ../a.
        is_index = indexes.belong_together(previous_path, path)
        shares_stem = scan.by_stem and previous_path and _same_key(previous_path, path)
        listing.has_indexes |= is_index
        listing.stays_with_previous.append(bool(is_index or shares_stem))
        previous_path = path
        written = list_file.write(filelists.encode(found.size, found.version, path))
        listing.offsets.append(listing.offsets[-1] + written)
        listing.weights.append(listing.weights[-1] + found.size + FILE_OVERHEAD_BYTES)
        base_names.add(found.name or named.path.name)
    return listing


def _files_of(scan: Scan, named: NamedInput) -> Iterable[Found]:
    """Return a folder's files. A named file is its own only member, with an empty path."""
    if named.kind != "file":
        return scan.files(named.folder)
    if isinstance(named.file, RemoteFile):
        return [Found("", *named.file.stamp, named.path)]
    status = named.path.stat()
    return [Found("", status.st_size, str(status.st_mtime_ns), named.path)]


def _same_key(first_path: str, second_path: str) -> bool:
    return stems.key_of(first_path) == stems.key_of(second_path)


def _cut(
    listings: Sequence[_Listing], list_file: BinaryIO, options: SplitOptions, *, by_stem: bool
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
        if by_stem and options.shard_records:
            starts = (start for start, stays in enumerate(listing.stays_with_previous) if not stays)
            bounds = [*islice(starts, 0, None, options.shard_records), listing.file_count]
        else:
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
    """Move each cut that lies between files that belong together to after those files."""
    allowed = set()
    for cut in bounds:
        while cut < listing.file_count and listing.stays_with_previous[cut]:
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
