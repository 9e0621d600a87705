"""Read the shards of a plan for folders."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from gpushard.base import ChangedError, InputError, storage
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, filelists
from gpushard.job.plan_details import FolderDetails
from gpushard.splitter.folders import indexes
from gpushard.splitter.folders.scan import Scan

_MAX_NAME_BYTES = 255
#: If a link's name is too long or already in use, only this many final characters are kept.
_SHORT_NAME_LENGTH = 50
#: How far the clocks of other hosts may differ.
_CLOCK_SLACK_SECONDS = 600


class FilesSource(Source):
    """The source for folders. A Python worker gets paths, and a command gets links or paths."""

    default_expect = "nonempty"

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(FolderDetails)

    def paths(self, index: int, *, allow_missing: bool = False) -> list[Path]:
        """Return the shard's files. Raise ChangedError if a file has changed since the split."""
        folder = self._path(index)
        accepts_new_times = storage.exists(self.job.accepted_inputs)
        paths = []
        for entry in self._list_entries(range(index, index + self._joined)):
            path = folder / entry.path
            _check_unchanged(
                path, entry, allow_missing=allow_missing, allow_new_time=accepts_new_times
            )
            paths.append(path)
        return paths

    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.folders.columns import FolderColumns

        return FolderColumns(self)

    def batches(self, index: int, size: int) -> Iterator[Batch[list[Path]]]:
        paths = self.paths(index)
        for start in range(0, len(paths), size):
            batch_paths = paths[start : start + size]
            progress = (start + len(batch_paths)) / len(paths)
            yield Batch(batch_paths, len(batch_paths), progress, partial(_locate, batch_paths))

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        """Yield the shard's paths, one on each line."""
        paths = self.paths(index)
        tally.records = len(paths)
        for path in paths:
            if "\n" in str(path):
                raise InputError(f"The name {str(path)!r} has a line end in it, so use {{input}}.")
        yield b"".join(os.fsencode(path) + b"\n" for path in paths)

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        """Make one flat folder of links, because many tools do not look into subfolders."""
        targets = self.paths(index)
        tally.records = len(targets)
        if self._is_single_file(index):
            self._make_links({path: targets[0]}, alive)
            return
        path.mkdir()
        shard = self.plan.shards[index]
        links = {}
        for number, target in enumerate(targets, shard.start):
            name = self._link_name(index, target)
            if len(os.fsencode(name)) > _MAX_NAME_BYTES or path / name in links:
                name = f"{shard.input}-{number}__{target.name[-_SHORT_NAME_LENGTH:]}"
            links[path / name] = target
        self._make_links(links, alive)

    def record_arguments(self, index: int) -> Iterator[str]:
        return map(str, self.paths(index))

    def plan_subset(self, ends: Sequence[int]) -> Plan:
        plan = super().plan_subset(ends)
        shard_inputs = [shard.input for shard in self.plan.shards]
        first_shard = shard_inputs.index(plan.shards[0].input)
        entries = self._list_entries(range(first_shard, len(self.plan.shards)))
        # The new shards need their own spans of the saved list, and their own weights.
        offset, _, _ = self._details.spans[first_shard]
        shards = []
        spans = []
        for shard in plan.shards:
            shard_entries = list(islice(entries, shard.stop - shard.start))
            encoded = b"".join(filelists.encode(*entry) for entry in shard_entries)
            spans.append((offset, offset + len(encoded), filelists.checksum(encoded)))
            offset += len(encoded)
            weight = sum(entry.size + filelists.FILE_OVERHEAD_BYTES for entry in shard_entries)
            shards.append(shard._replace(weight=weight))
        return replace(plan, shards=tuple(shards), details=replace(self._details, spans=spans))

    def staged_bytes(self, index: int) -> int:
        return 0

    def name(self, index: int) -> str:
        path = self._path(index)
        if self._is_single_file(index):
            return path.name
        return path.resolve().name or "input"

    def output_name(self, index: int) -> str:
        return self.name(index) + ".txt"

    def is_outdated(self) -> bool:
        """Return whether a listed file has changed, or has an index newer than the split."""
        try:
            for index in range(len(self.plan.shards)):
                if any(map(self._has_new_index, self.paths(index))):
                    return True
        except ChangedError:
            return True
        return False

    def new_files(self) -> list[str]:
        split_time = self.job.prepared(self._details.list).parent.stat().st_mtime
        folders = (folder for root in self.plan.paths for folder, _, _ in os.walk(root))
        # Adding a file updates its folder's change time, so old folders need no scan.
        cutoff = split_time - _CLOCK_SLACK_SECONDS
        if not any(os.stat(folder).st_ctime > cutoff for folder in folders):
            return []
        listed_hashes = set(map(hash, filelists.paths(self.job, self.plan)))
        scan = self._new_scan()
        new_paths = []
        for root in self.plan.paths:
            for _, relative_path, _ in scan.files(root):
                path = os.path.join(root, relative_path)
                if hash(path) not in listed_hashes:
                    new_paths.append(path)
        return new_paths

    def check_listed_files(self) -> None:
        for index in range(len(self.plan.shards)):
            # Users delete files that are done, so a missing file is an error only when its shard
            # is computed.
            self.paths(index, allow_missing=True)

    def check_untouched(self, index: int) -> None:
        super().check_untouched(index)
        self.paths(index)

    def _list_entries(self, shard_numbers: range) -> Iterator[filelists.Entry]:
        """Yield the entries that the saved list of files has for these shards."""
        for index in shard_numbers:
            yield from filelists.read_shard_entries(self.job, self.plan, index)

    def _new_scan(self) -> Scan:
        return Scan(self.plan.options.get("glob", ()), excluded=[])

    def _make_links(self, links: dict[Path, Path], alive: Callable[[], None]) -> None:
        """Link each key of `links` to its target, and link the target's indexes beside it."""
        is_record = self._new_scan().matches
        # In a plan from an older gpushard, an index that is itself a record may belong to another
        # shard. Such an index must not be linked here as well.
        indexes_share_shard = self._details.indexes or self._is_single_file(0)
        for link, target in links.items():
            os.symlink(target, link)
            index_link_names = indexes.index_names(link.name)
            index_paths = indexes.index_names(str(target))
            for name, index_path in zip(index_link_names, index_paths, strict=False):
                index_link = link.with_name(name)
                is_name_usable = index_link not in links and len(name) <= _MAX_NAME_BYTES
                if not is_name_usable or not os.path.isfile(index_path):
                    continue
                if (
                    indexes_share_shard
                    or not is_record(os.path.basename(index_path), index_path)
                    or self._is_newer_than_split(index_path)
                ):
                    with suppress(FileExistsError):
                        os.symlink(index_path, index_link)
            alive()

    def _link_name(self, index: int, target: Path) -> str:
        """Return the name of a file's link in the staged folder.

        If any base name occurs twice in the job, every link's name includes the file's folders, as
        in `run1__reads.fast5`. The names of the results then cannot clash either.
        """
        if self._details.unique:
            return target.name
        parts = list(target.relative_to(self._path(index)).parts)
        if len(self.plan.inputs) > 1:
            parts.insert(0, str(self.plan.shards[index].input + 1))
        return "__".join(parts)

    def _has_new_index(self, path: Path) -> bool:
        return any(
            os.path.isfile(index_path) and self._is_newer_than_split(index_path)
            for index_path in indexes.index_names(str(path))
        )

    def _is_newer_than_split(self, path: str) -> bool:
        return os.stat(path).st_mtime > self.job.prepared(self._details.list).stat().st_mtime

    def _is_single_file(self, index: int) -> bool:
        """Return whether the input is a file and not a folder, as a sample of --each may be."""
        return self.plan.inputs[self.plan.shards[index].input].kind == "file"


def _check_unchanged(
    path: Path, entry: filelists.Entry, *, allow_missing: bool, allow_new_time: bool
) -> None:
    """Raise ChangedError if a file differs from its entry in the saved list."""
    try:
        status = path.stat()
    except FileNotFoundError:
        if allow_missing:
            return
        change = "it is gone. Put it back"
    else:
        if status.st_size != entry.size:
            change = f"its size was {entry.size:,} bytes and is now {status.st_size:,}. Restore it"
        elif status.st_mtime_ns != entry.mtime_ns and not allow_new_time:
            change = (
                "its modification time differs. If the file was only touched or copied, use "
                "--accept-input"
            )
        else:
            return
    raise ChangedError(
        f"The input {path} changed after it was split: {change}, or run with "
        "--rerun-changed to compute it again."
    )


def _locate(paths: list[Path], position: int) -> str:
    return str(paths[position])
