"""Shards' results, and the receipts that publish them.

A result counts only once its receipt exists. Of several attempts at one shard, the first to create
the receipt wins. A receipt is never replaced: a mark voids it, and the next has a higher number.
Each is for a span, which is a range of shards and is most often a single one.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from gpushard.base import processes, storage
from gpushard.job import result_details, span_selection, versions
from gpushard.job.json_fields import Json
from gpushard.job.paths import Job
from gpushard.job.result_details import ResultDetails

_RECEIPT = re.compile(r"(\d+)(?:-(\d+))?\.(\d+)\.(json|damaged)")
_REMARKS = re.compile(r"(\d+)\.remarks")
_RESULT = re.compile(rf"(\d+)(?:-(\d+))?\.{processes.OWNER}")
#: A receipt has these only where they differ from this.
_LATER_KEYS = {"details": {}, "skipped": [], "names_records": False, "shards": 1}


@dataclass(frozen=True)
class Outcome:
    """What a worker says of a result that it has made."""

    kind: str  # a ResultKind, or the name of a format
    expect: str
    records_in: int
    records_out: int
    preamble_bytes: int = 0  # how much of the file repeats the input's leading comments
    header_bytes: int = 0  # those and the header, to be written once
    blank_lines: int = 0  # in the input, passed over by a Python or model worker
    starting_seconds: float = 0.0
    waiting_seconds: float = 0.0
    computing_seconds: float = 0.0
    remarks: dict[str, int] = field(default_factory=dict)  # files, counted by reason
    details: ResultDetails = field(default_factory=ResultDetails)
    skipped: list[list[Any]] = field(default_factory=list)  # each a Skip; they count as records in
    names_records: bool = False  # whether the results beside those say which record each is for

    def to_json(self) -> Json:
        return vars(self) | {"details": self.details.to_json()}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        details = result_details.from_json(saved["kind"], saved.get("details", {}))
        values: Json = saved | {"details": details}
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class Receipt(Outcome):
    """The small file that makes a result count. Its checksum lets `merge` verify the result."""

    shard: int
    generation: int
    file: str
    size: int
    checksum: str
    device: str
    host: str
    seconds: float
    shards: int = 1  # from `shard` on

    @property
    def span(self) -> range:
        return range(self.shard, self.shard + self.shards)

    @property
    def format(self) -> int:
        """The lowest version of the job folder's format that can hold it."""
        return versions.of_result(
            self.kind, self.details, is_span=self.shards > 1, has_skips=bool(self.skipped)
        )


@dataclass
class Listing:
    """What the names in a results folder say, without any file being opened."""

    cover: dict[range, int] = field(default_factory=dict)  # in order, with each receipt's number
    done: set[int] = field(default_factory=set)  # the shards of the cover
    stranded: set[int] = field(default_factory=set)  # only in spans that overlap the cover
    damaged: set[int] = field(default_factory=set)  # marked, and not yet replaced
    files: dict[range, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarked: set[int] = field(default_factory=set)
    cleaned: bool = False


@dataclass(frozen=True)
class ResultFolder:
    """One numbered folder of results and receipts. A restart begins a new one."""

    job: Job
    number: int

    @property
    def path(self) -> Path:
        return self.job.results(self.number)

    def receipts(self, listing: Listing | None = None) -> list[Receipt]:
        """Those of the cover that can be read, in order."""
        spans = (listing or self.list()).cover.items()
        return [found for span, number in spans if (found := self.read(span, number))]

    def list(self) -> Listing:
        listing = Listing()
        published: set[tuple[range, int]] = set()
        marked: set[tuple[range, int]] = set()
        for name in storage.names(self.path):
            if found := _RECEIPT.fullmatch(name):
                (published if found[4] == "json" else marked).add((_span(found), int(found[3])))
            elif found := _RESULT.match(name):
                listing.files[_span(found)].append(name)
            elif found := _REMARKS.fullmatch(name):
                listing.remarked.add(int(found[1]))
            elif name == self.job.cleaned_mark(self.number).name:
                listing.cleaned = True
        valid = dict(sorted(published - marked, key=lambda pair: pair[1]))
        listing.cover = {span: valid[span] for span in span_selection.choose(valid)}
        listing.done = {shard for span in listing.cover for shard in span}
        listing.stranded = {shard for span in valid for shard in span} - listing.done
        listing.damaged = {shard for span, _ in marked for shard in span} - listing.done
        return listing

    def has(self, span: range) -> bool:
        """Whether its shards are done. The folder is listed only if a span may hold them."""
        if len(span) == 1 and storage.exists(self._receipt_path(span)):
            return True
        may_be = storage.exists(self.job.span_hint(self.number, span.start)) or (
            len(span) > 1 and storage.exists(self._receipt_path(span[:1]))
        )
        return may_be and self.list().done.issuperset(span)

    def read(self, span: range, number: int) -> Receipt | None:
        """None if the receipt is gone or torn."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            saved = storage.read_json(self.job.receipt(self.number, span, number))
            if saved.pop("seal") == storage.digest(saved):
                receipt = Receipt.from_json(saved)
                if receipt.span == span:
                    return receipt
        return None

    def publish(self, receipt: Receipt) -> bool:
        """False if another attempt was first."""
        if receipt.shards > 1:
            if self.has(receipt.span):
                return False
            for shard in receipt.span:
                self.job.span_hint(self.number, shard).touch()
        body = {k: value for k, value in receipt.to_json().items() if value != _LATER_KEYS.get(k)}
        # Not synced: a receipt that a power cut tears fails its checksum, and the shard is redone.
        sealed = {**body, "seal": storage.digest(body)}
        return storage.create_json(self._receipt_path(receipt.span), sealed, durable=False)

    def mark_damaged(self, span: range, number: int, reason: str) -> None:
        self.job.damage_mark(self.number, span, number).write_text(reason + "\n")

    def tidy(self) -> None:
        """Remove superseded results and what dead attempts left; mark results that are gone."""
        storage.sweep(self.path)
        listing = self.list()
        if not listing.cleaned:
            for span in listing.cover.keys() - listing.files.keys():
                receipt = self.read(span, listing.cover[span])
                if receipt is None or not storage.exists(self.path / receipt.file):
                    self.mark_damaged(span, listing.cover[span], "the result is gone")
        for span, files in listing.files.items():
            if len(files) > 1 or span not in listing.cover:
                self.remove_unpublished(span, files)

    def remove_earlier(self) -> None:
        """Remove the result folders that a restart has left behind."""
        for name in storage.names(self.job.all_results):
            if name.isdigit() and int(name) < self.number:
                with suppress(OSError):
                    storage.remove(self.job.results(int(name)))

    def remove_unpublished(self, span: range, files: Sequence[str]) -> None:
        # The owners are checked before the receipt is read. In the other order, one could publish
        # its result and die in between, and we would remove a published result.
        dead = set(filter(processes.is_orphan, files))
        receipt = self.read(span, self._open_number(span)) if dead or len(files) > 1 else None
        for name in set(files) - {receipt.file} if receipt else dead:
            storage.remove(self.path / name)

    def remove_unless_published(self, span: range, result: Path) -> None:
        with suppress(OSError):
            receipt = self.read(span, self._open_number(span))
            if receipt is None or receipt.file != result.name:
                storage.remove(result)

    def _receipt_path(self, span: range) -> Path:
        return self.job.receipt(self.number, span, self._open_number(span))

    def _open_number(self, span: range) -> int:
        """The number that the span's valid receipt has, or will have."""
        number = 0
        while storage.exists(self.job.damage_mark(self.number, span, number)):
            number += 1
        return number


def _span(name: re.Match[str]) -> range:
    return range(int(name[1]), int(name[2] or name[1]) + 1)


@dataclass(frozen=True)
class Failure:
    """A shard's latest failed attempt, kept for `status`."""

    shard: int
    device: str
    cause: str
    log: str | None  # a name in the logs folder
    log_tail: str
    bad_input: bool = False

    def save(self, job: Job, generation: int) -> None:
        storage.replace_json(job.failure(generation, self.shard), asdict(self), durable=False)


def failures(job: Job, generation: int) -> dict[int, Failure]:
    return {one.shard: one for one in storage.read_each(job.failures(generation), Failure)}
