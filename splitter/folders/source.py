"""Read the shards of a plan for folders."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from gpushard.base import ChangedError, InputError, UsageError, storage
from gpushard.base.remote.files import Folder
from gpushard.formats.webdataset import KEY
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Input, Job, Plan, filelists
from gpushard.job.plan_details import FolderDetails
from gpushard.splitter import keyed_batches
from gpushard.splitter.folders import indexes, stems
from gpushard.splitter.folders.scan import Scan
from gpushard.splitter.keyed_batches import Keyed, KeyedRecord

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
        self._by_stem = stems.are_grouped(plan.options)

    def paths(self, index: int) -> list[Path]:
        """Return the shard's files. Raise ChangedError if a file has changed since the split."""
        return list(self._local_paths(index))

    def listed_paths(self, index: int) -> list[Path]:
        """Implement `record_kinds.Files`."""
        return [self._path(index) / entry.path for entry in self._entries(index)]

    def tree_path(self, record: Path | KeyedRecord) -> str:
        """Implement `record_kinds.Tree`. The top of the tree is the folder with all inputs."""
        if not isinstance(record, Path):
            return keyed_batches.key_of(record)
        return os.path.relpath(self._original_path(record), self._top_folder)

    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.name_columns import NameColumns

        if self._by_stem:
            return NameColumns(self, KEY, lambda _, record: keyed_batches.key_of(record))
        return NameColumns(self, "path", self._path_within_input)

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        if self._by_stem:
            return keyed_batches.in_batches(self._keyed_records(index), size, self.batch_bytes)
        return self._path_batches(index, size)

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        """Yield the shard's paths, one on each line."""
        paths = self.paths(index)
        tally.records = self.count_records(index)
        for path in paths:
            if "\n" in str(path):
                raise InputError(f"The name {str(path)!r} has a line end in it, so use {{input}}.")
        yield b"".join(os.fsencode(path) + b"\n" for path in paths)

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        """Make one flat folder of links, because many tools do not look into subfolders."""
        targets = []
        for target in self._local_paths(index):
            targets.append(target)
            alive()
        tally.records = self.count_records(index)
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
        if self._by_stem:
            raise UsageError("{record} is one file, so with --group-by stem use {input}.")
        return map(str, self.paths(index))

    def plan_subset(self, ends: Sequence[int], input_number: int | None = None) -> Plan:
        if self._by_stem:
            ends = self._files_in_groups(ends, self._whole_input(input_number).input)
        plan = super().plan_subset(ends, input_number)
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
        if not self._may_have_new_files():
            return []
        listed_hashes = set(map(hash, filelists.paths(self.job, self.plan)))
        scan = self._new_scan()
        paths: Iterator[str] = (
            os.path.join(str(folder), found.path)
            for folder in self._current_folders()
            for found in scan.files(folder)
        )
        limit = self.plan.options.get("limit")
        if limit and sum(map(self.count_records, range(len(self.plan.shards)))) >= limit:
            paths = islice(paths, len(listed_hashes))  # The later files were left out on purpose.
        return [path for path in paths if hash(path) not in listed_hashes]

    def check_listed_files(self) -> None:
        for index in range(len(self.plan.shards)):
            # Users delete files that are done, so a missing file is an error only when its shard
            # is computed.
            self._checked_paths(index, allow_missing=True)

    def check_untouched(self, index: int) -> None:
        super().check_untouched(index)
        self.paths(index)

    # `ObjectSource` replaces the methods from here to `_locate`.

    def _may_have_new_files(self) -> bool:
        split_time = self.job.prepared(self._details.list).parent.stat().st_mtime
        folders = (folder for root in self.plan.paths for folder, _, _ in os.walk(root))
        # Adding a file updates its folder's change time, so old folders need no scan.
        cutoff = split_time - _CLOCK_SLACK_SECONDS
        return any(os.stat(folder).st_ctime > cutoff for folder in folders)

    def _current_folders(self) -> Sequence[Folder]:
        return [entry.folder for entry in self.plan.inputs if entry.kind == "folder"]

    def _root(self, index: int) -> Path:
        """Return the local path that the paths in a shard's entries are relative to."""
        return self._path(index)

    def _original_path(self, path: Path) -> Path:
        """Return where a file that a worker gets lies in relation to `_original_roots`."""
        return path

    def _original_roots(self) -> list[Path]:
        return [Path(os.path.normpath(path)) for path in self.plan.paths]

    def _local_paths(self, index: int) -> Iterator[Path]:
        """Yield a path at which each of the shard's files can be read."""
        return iter(self._checked_paths(index, allow_missing=False))

    def _contents(self, index: int) -> Iterator[bytes]:
        """Yield the bytes of each of the shard's files."""
        return map(Path.read_bytes, self._local_paths(index))

    def _locate(self, index: int, paths: Sequence[Path], position: int) -> str:
        return str(paths[position])

    def _checked_paths(self, index: int, *, allow_missing: bool) -> list[Path]:
        folder = self._path(index)
        accepts_new_times = storage.exists(self.job.accepted_inputs)
        paths = []
        for entry in self._entries(index):
            path = folder / entry.path
            _check_unchanged(
                path, entry, allow_missing=allow_missing, allow_new_time=accepts_new_times
            )
            paths.append(path)
        return paths

    def _path_batches(self, index: int, size: int) -> Iterator[Batch[list[Path]]]:
        shard = self.plan.shards[index]
        paths = self._local_paths(index)
        done = 0
        while batch_paths := list(islice(paths, size)):
            done += len(batch_paths)
            locate = partial(self._locate, index, batch_paths)
            yield Batch(batch_paths, len(batch_paths), done / (shard.stop - shard.start), locate)

    def _keyed_records(self, index: int) -> Iterator[Keyed]:
        root = self._original_roots()[self.plan.shards[index].input]
        key_prefix = "".join(f"{part}/" for part in root.relative_to(self._top_folder).parts)
        paths = [entry.path for entry in self._entries(index)]
        return stems.records(self._entry(index).name, key_prefix, paths, self._contents(index))

    def count_records(self, index: int) -> int:
        paths = [entry.path for entry in self._entries(index)]
        return len(list(stems.group_ends(paths))) if self._by_stem else len(paths)

    def _files_in_groups(self, group_counts: Sequence[int], input_number: int) -> list[int]:
        """Return how many files the first N groups of an input have, for each N."""
        ends: list[int] = []
        for index, shard in enumerate(self.plan.shards):
            if shard.input == input_number and len(ends) < max(group_counts):
                paths = [entry.path for entry in self._entries(index)]
                ends += [shard.start + end for end in stems.group_ends(paths)]
        return [ends[min(count, len(ends)) - 1] for count in group_counts]

    def _path_within_input(self, index: int, path: Path) -> str:
        if self._is_single_file(index):
            return path.name
        return str(path.relative_to(self._root(index)))

    @cached_property
    def _top_folder(self) -> Path:
        """The innermost folder that is or holds every input."""
        roots = zip(self._original_roots(), self.plan.inputs, strict=True)
        folders = [root if entry.kind == "folder" else root.parent for root, entry in roots]
        return Path(os.path.commonpath(folders))

    def _entry(self, index: int) -> Input:
        return self.plan.inputs[self.plan.shards[index].input]

    def _entries(self, index: int) -> list[filelists.Entry]:
        return list(self._list_entries(range(index, index + self._joined)))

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
        parts = list(target.relative_to(self._root(index)).parts)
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
        return self._entry(index).kind == "file"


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
        elif str(status.st_mtime_ns) != entry.version and not allow_new_time:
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
