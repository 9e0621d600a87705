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
_CLOCK_SLACK_SECONDS = 600


class FilesSource(Source):
    default_expect = "nonempty"

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(FolderDetails)

    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.folders.columns import FolderColumns

        return FolderColumns(self)

    def batches(self, index: int, size: int) -> Iterator[Batch[list[Path]]]:
        paths = self.paths(index)
        for start in range(0, len(paths), size):
            part = paths[start : start + size]
            progress = (start + len(part)) / len(paths)
            yield Batch(part, len(part), progress, partial(_locate, part))

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        paths = self.paths(index)
        tally.records = len(paths)
        if broken := next((path for path in paths if "\n" in str(path)), None):
            raise InputError(f"The name {str(broken)!r} has a line end in it, so use {{input}}.")
        yield b"".join(os.fsencode(path) + b"\n" for path in paths)

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        """Make one flat folder of links, as many tools do not look deeper."""
        paths = self.paths(index)
        tally.records = len(paths)
        if self._is_one_file(index):
            self._link({path: paths[0]}, alive)
            return
        path.mkdir()
        links = {}
        for number, target in enumerate(paths, self.plan.shards[index].start):
            name = self._link_name(index, target)
            if len(os.fsencode(name)) > _MAX_NAME_BYTES or path / name in links:
                name = f"{self.plan.shards[index].input}-{number}__{target.name[-50:]}"
            links[path / name] = target
        self._link(links, alive)

    def _link(self, links: dict[Path, Path], alive: Callable[[], None]) -> None:
        """Link the files, and beside each its indexes."""
        # An earlier gpushard may have put an index that is itself a record into another shard.
        is_record = Scan(self.plan.options.get("glob", ()), []).matches
        all_stay_together = self._details.indexes or self._is_one_file(0)
        for link, target in links.items():
            os.symlink(target, link)
            for name, own in zip(indexes.of(link.name), indexes.of(str(target)), strict=False):
                is_free = link.with_name(name) not in links and len(name) <= _MAX_NAME_BYTES
                is_due = all_stay_together or not is_record(os.path.basename(own), own)
                if is_free and os.path.isfile(own) and (is_due or self._is_new(own)):
                    with suppress(FileExistsError):
                        os.symlink(own, link.with_name(name))
            alive()

    def is_outdated(self) -> bool:
        paths = (path for index in range(len(self.plan.shards)) for path in self.paths(index))
        try:
            return any(
                os.path.isfile(o) and self._is_new(o) for p in paths for o in indexes.of(str(p))
            )
        except ChangedError:
            return True

    def _is_new(self, path: str) -> bool:
        """Whether a file was made after the split."""
        return os.stat(path).st_mtime > self.job.prepared(self._details.list).stat().st_mtime

    def _is_one_file(self, index: int) -> bool:
        """As a sample of --each may be."""
        return self.plan.inputs[self.plan.shards[index].input].kind == "file"

    def words(self, index: int) -> Iterator[str]:
        return map(str, self.paths(index))

    def sample(self, ends: Sequence[int]) -> Plan:
        plan = super().sample(ends)
        first = next(
            n for n, one in enumerate(self.plan.shards) if one.input == plan.shards[0].input
        )
        later = range(first, len(self.plan.shards))
        entries = (one for at in later for one in filelists.of_shard(self.job, self.plan, at))
        shards, spans, offset = [], [], self._details.spans[first][0]
        for shard in plan.shards:
            own = list(islice(entries, shard.stop - shard.start))
            data = b"".join(filelists.encode(*entry) for entry in own)
            spans.append((offset, offset := offset + len(data), filelists.checksum(data)))
            shards.append(shard._replace(weight=sum(e.size + filelists.OPENING_BYTES for e in own)))
        return replace(plan, shards=tuple(shards), details=replace(self._details, spans=spans))

    def staged_bytes(self, index: int) -> int:
        return 0

    def name(self, index: int) -> str:
        path = self._path(index)
        return path.name if self._is_one_file(index) else path.resolve().name or "input"

    def output_name(self, index: int) -> str:
        return self.name(index) + ".txt"

    def new_files(self) -> list[str]:
        listed = self.job.prepared(self._details.list).parent.stat().st_mtime
        folders = (place for root in self.plan.paths for place, _, _ in os.walk(root))
        # A folder's time changes when a file comes into it. The slack is for other hosts' clocks.
        if not any(os.stat(folder).st_ctime > listed - _CLOCK_SLACK_SECONDS for folder in folders):
            return []
        known = set(map(hash, filelists.paths(self.job, self.plan)))
        scan = Scan(self.plan.options.get("glob", ()), [])
        found = (
            os.path.join(root, path) for root in self.plan.paths for _, path, _ in scan.files(root)
        )
        return [path for path in found if hash(path) not in known]

    def check_listed_files(self) -> None:
        for index in range(len(self.plan.shards)):
            # A file that is gone matters only to its shard: users clear away what is done.
            self.paths(index, may_be_gone=True)

    def check_untouched(self, index: int) -> None:
        super().check_untouched(index)
        self.paths(index)

    def _link_name(self, index: int, target: Path) -> str:
        """Where base names repeat, all carry their folders, so that results cannot clash either."""
        if self._details.unique:
            return target.name
        several = [str(self.plan.shards[index].input + 1)] if len(self.plan.inputs) > 1 else []
        return "__".join([*several, *target.relative_to(self._path(index)).parts])

    def paths(self, index: int, *, may_be_gone: bool = False) -> list[Path]:
        """The shard's files, which must be as they were."""
        folder, accepted = self._path(index), storage.exists(self.job.accepted_inputs)
        paths = []
        shards = range(index, index + self._joined)
        for entry in (e for at in shards for e in filelists.of_shard(self.job, self.plan, at)):
            paths.append(folder / entry.path)
            try:
                status = paths[-1].stat()
            except FileNotFoundError:
                if may_be_gone:
                    continue
                change = "it is gone. Put it back"
            else:
                if status.st_size != entry.size:
                    change = f"its size was {entry.size:,} bytes and is now {status.st_size:,}. "
                    change += "Restore it"
                elif status.st_mtime_ns != entry.mtime_ns and not accepted:
                    change = (
                        "its time differs. If it was only touched or copied, use --accept-input"
                    )
                else:
                    continue
            raise ChangedError(
                f"The input {paths[-1]} changed after it was split: {change}, or run with "
                "--rerun-changed to compute it afresh."
            )
        return paths


def _locate(paths: list[Path], position: int) -> str:
    return str(paths[position])
