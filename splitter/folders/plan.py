"""Plan folders of files: shards are stretches of a list that is fixed at `split`."""

import os
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import count as count_from, pairwise
from pathlib import Path
from typing import BinaryIO

from gpushard.base import console, permissions
from gpushard.job import Job, Plan, Shard, filelists, inputs
from gpushard.job.filelists import OPENING_BYTES
from gpushard.job.plan_details import FolderDetails
from gpushard.splitter.folders import indexes
from gpushard.splitter.folders.scan import Scan
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion, report_empty


@dataclass
class _Listed:
    """Running totals before each file of one folder, and after the last."""

    offsets: "array[int]"
    weights: "array[int]" = field(default_factory=lambda: array("q", [0]))
    glued: set[int] = field(default_factory=set)  # no cut goes before these, for an index's sake

    @property
    def count(self) -> int:
        return len(self.weights) - 1

    @property
    def size(self) -> int:
        return self.weights[-1] - self.count * OPENING_BYTES


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    options.allow_only("folders", "glob")
    scan = Scan(options.glob or (), [os.path.realpath(path) for path in options.exclude])
    folder.mkdir(parents=True)
    # Hashes of the base names, in buckets, to find repeats without a set of them all.
    base_names = [array("q") for _ in range(256)]
    shards, spans = [], []
    with open(folder / "files", "x+b") as file:
        listed = [_list(scan, named, file, base_names) for named in names]
        permissions.close_like(job.root, map(Path, scan.by_access.values()))
        total = options.shard_count(sum(one.size for one in listed))
        counts = apportion(total, [one.weights[-1] for one in listed])
        file.seek(0)
        for number, (one, count) in enumerate(zip(listed, counts, strict=True)):
            bounds = _glued(one, _bounds(one, count, options)) if one.count else []
            for start, stop in pairwise(bounds):
                shards.append(Shard(number, start, stop, one.weights[stop] - one.weights[start]))
                first, last = one.offsets[start], one.offsets[stop]
                spans.append((first, last, filelists.checksum(file.read(last - first))))
    if shards:
        report_empty([named for named, one in zip(names, listed, strict=True) if not one.count])
    else:
        what = f"no file that matches {' or '.join(scan.globs)}" if scan.globs else "no file"
        problem = (
            f"The folder {names[0]} is empty: it holds {what}, or only those of another input."
        )
        shards, spans = [options.empty_shard(0, 0, problem)], [(0, 0, filelists.checksum(b""))]
    files = sum(one.count for one in listed)
    hidden = f", leaving out {scan.hidden:,} whose names begin with a dot" if scan.hidden else ""
    console.info(f"Found {console.count(files, 'file')}{hidden}.")
    entries = tuple(
        inputs.fingerprint(job, n.path)
        if n.kind == "file"
        else inputs.folder(job, n.path, one.size)
        for n, one in zip(names, listed, strict=True)
    )
    unique = all(len(set(bucket)) == len(bucket) for bucket in base_names)
    details = FolderDetails(
        list=f"{folder.relative_to(job.all_prepared)}/files",
        spans=spans,
        unique=unique,
        indexes=any(one.glued for one in listed),
    )
    return Plan("files", entries, options.given(), details, tuple(shards))


def _list(scan: Scan, named: Named, file: BinaryIO, base_names: "list[array[int]]") -> _Listed:
    listed = _Listed(array("q", [file.tell()]))
    alone = [(named.path.name, "", named.path.stat())]
    previous = ""
    for name, path, status in alone if named.kind == "file" else scan.files(str(named)):
        if indexes.belong_together(previous, path):
            listed.glued.add(listed.count)
        previous = path
        written = file.write(filelists.encode(status.st_size, status.st_mtime_ns, path))
        listed.offsets.append(listed.offsets[-1] + written)
        listed.weights.append(listed.weights[-1] + status.st_size + OPENING_BYTES)
        base_names[hash(name) % len(base_names)].append(hash(name))
    return listed


def _glued(listed: _Listed, bounds: list[int]) -> list[int]:
    """A cut between a file and its index moves to after both."""
    return sorted({next(at for at in count_from(cut) if at not in listed.glued) for cut in bounds})


def _bounds(listed: _Listed, count: int, options: SplitOptions) -> list[int]:
    """Each shard takes an equal share of what is left, so one huge file does not upset the rest."""
    if asked := options.record_bounds(listed.count):
        return asked
    weights, bounds = listed.weights, [0]
    for left in range(min(count, listed.count), 1, -1):
        start = bounds[-1]
        target = weights[start] + (weights[-1] - weights[start]) / left
        stop = bisect_left(weights, target, start)
        stop -= target - weights[stop - 1] < weights[stop] - target
        bounds.append(min(max(stop, start + 1), listed.count - left + 1))
    return [*bounds, listed.count]
