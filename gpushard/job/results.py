"""The results of shards, and the receipts that publish them.

A result counts only once its receipt exists. If there are several attempts at one shard, the first
to create the receipt wins. A receipt is never replaced. Instead a damage mark voids the receipt,
and the next receipt gets a higher number.

Each result and receipt belongs to a span: a range of shards, most often of length one.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from gpushard.base import processes, storage
from gpushard.base.json_types import JsonObject
from gpushard.job import result_details, span_selection, versions
from gpushard.job.paths import Job, receipt_name
from gpushard.job.result_details import ResultDetails

_SPAN = r"(?P<first>\d+)(?:-(?P<last>\d+))?"  # 000007, or 000007-000009
#: The name of a receipt or of a damage mark: 000007.0.json, or 000007.0.damaged
_RECEIPT_NAME = re.compile(rf"{_SPAN}\.(?P<number>\d+)\.(?P<suffix>json|damaged)")
#: The name of a shard's input warnings: 000007.remarks
_WARNINGS_NAME = re.compile(r"(?P<shard>\d+)\.remarks")
#: The start of a result's name: the span, and then the process that wrote the result.
_RESULT_NAME = re.compile(rf"{_SPAN}\.{processes.OWNER}")
#: Keys that the first job format lacks. A receipt omits such a key if it has the value given here.
_OPTIONAL_KEYS = {
    "details": {},
    "skipped": [],
    "names_records": False,
    "shards": 1,
    "preparing_seconds": 0,
}


@dataclass(frozen=True)
class Outcome:
    """A worker's description of a result that it has made."""

    #: A `ResultKind`, or the name of a file format.
    kind: str
    #: The rule of --expect that the result was checked against.
    expect: str
    records_in: int
    records_out: int
    #: How many bytes at the start of the result repeat the input's leading comments.
    preamble_bytes: int = 0
    #: The size of the preamble and the header together. The output has these bytes only once.
    header_bytes: int = 0
    #: How many blank lines of the input a Python or model worker ignored.
    blank_lines: int = 0
    starting_seconds: float = 0.0
    #: The time spent waiting for preparers. `waiting_seconds` is the time spent waiting for input.
    preparing_seconds: float = 0.0
    waiting_seconds: float = 0.0
    computing_seconds: float = 0.0
    #: The number of input warnings for each reason.
    remarks: dict[str, int] = field(default_factory=dict)
    details: ResultDetails = field(default_factory=ResultDetails)
    #: The fields of a `Skip` for each skipped record. `records_in` includes these records.
    skipped: list[list[Any]] = field(default_factory=list)
    #: Whether each result says which record it belongs to. This is set only if records were
    #: skipped.
    names_records: bool = False

    def to_json(self) -> JsonObject:
        """Return all fields as a JSON object."""
        return vars(self) | {"details": self.details.to_json()}

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        """Rebuild an instance from the output of `to_json`."""
        details = result_details.from_json(saved["kind"], saved.get("details", {}))
        values: JsonObject = saved | {"details": details}
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class Receipt(Outcome):
    """The content of the small file that publishes a result."""

    shard: int  # The first shard of the span.
    generation: int
    file: str  # The name of the result within the result folder.
    size: int
    checksum: str  # The result's checksum, which `merge` verifies.
    device: str
    host: str
    seconds: float
    shards: int = 1  # The length of the span.

    @property
    def span(self) -> range:
        """The shards that the result covers."""
        return range(self.shard, self.shard + self.shards)

    @property
    def format(self) -> int:
        """The lowest version of the job folder's format that can hold this receipt."""
        if self.preparing_seconds:
            return versions.PREPARERS
        return versions.needed_by_result(
            self.kind, self.details, is_span=self.shards > 1, has_skips=bool(self.skipped)
        )


@dataclass
class Listing:
    """What the file names in a result folder show, without any file being opened."""

    #: The spans selected for the output, in order, each with the number of its receipt.
    selected: dict[range, int] = field(default_factory=dict)
    #: The shards of the selected spans.
    done: set[int] = field(default_factory=set)
    #: Shards that are not done, because their only published spans overlap the selected spans.
    stranded: set[int] = field(default_factory=set)
    #: Shards whose results were marked as damaged and have not been replaced yet.
    damaged: set[int] = field(default_factory=set)
    #: The names of each span's results, whether published or not.
    files: dict[range, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: Shards that have a file of input warnings.
    warned: set[int] = field(default_factory=set)
    #: Whether `merge --clean` has removed the results.
    cleaned: bool = False


@dataclass(frozen=True)
class ResultFolder:
    """One numbered folder of results and receipts. A restart begins a new folder."""

    job: Job
    number: int

    @cached_property
    def path(self) -> Path:
        """The location of the folder."""
        return self.job.results(self.number)

    def receipts(self, listing: Listing | None = None) -> list[Receipt]:
        """Return the readable receipts of the selected spans, in order."""
        listing = listing or self.list()
        receipts = (self.read(span, number) for span, number in listing.selected.items())
        return [receipt for receipt in receipts if receipt is not None]

    def list(self) -> Listing:
        """List the folder, and select the spans that make up the output."""
        listing = Listing()
        # Each item of these two sets is a span and a receipt number.
        published: set[tuple[range, int]] = set()
        voided: set[tuple[range, int]] = set()
        for name in storage.names(self.path):
            if match := _RECEIPT_NAME.fullmatch(name):
                receipt_id = (_parse_span(match), int(match["number"]))
                if match["suffix"] == "json":
                    published.add(receipt_id)
                else:
                    voided.add(receipt_id)
            elif match := _RESULT_NAME.match(name):
                listing.files[_parse_span(match)].append(name)
            elif match := _WARNINGS_NAME.fullmatch(name):
                listing.warned.add(int(match["shard"]))
            elif name == self.job.cleaned_mark(self.number).name:
                listing.cleaned = True
        # Sort by receipt number, so that the dict keeps the highest valid number of each span.
        valid = dict(sorted(published - voided, key=lambda receipt_id: receipt_id[1]))
        listing.selected = {span: valid[span] for span in span_selection.select_spans(valid)}
        listing.done = {shard for span in listing.selected for shard in span}
        listing.stranded = {shard for span in valid for shard in span} - listing.done
        listing.damaged = {shard for span, _ in voided for shard in span} - listing.done
        return listing

    def has(self, span: range) -> bool:
        """Return whether every shard of the span is done.

        Listing the folder is slow. A single shard with its own receipt needs no listing. Otherwise
        the folder is listed only if a quick look-up suggests that the first shard is done.
        """
        if len(span) == 1 and storage.exists(self._receipt_path(span)):
            return True
        may_be_done = storage.exists(self.job.span_hint(self.number, span.start))
        if not may_be_done and len(span) > 1:
            first_shard = span_selection.single_shard(span.start)
            may_be_done = storage.exists(self._receipt_path(first_shard))
        return may_be_done and self.list().done.issuperset(span)

    def read(self, span: range, number: int) -> Receipt | None:
        """Read the span's numbered receipt. Return None if the file is missing or corrupt."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            # Making a Path would take as long as reading the file, and a job may have a million.
            saved = storage.read_json(f"{self.path}/{receipt_name(span, number)}")
            seal = saved.pop("seal")
            if seal == storage.digest(saved):
                receipt = Receipt.from_json(saved)
                if receipt.span == span:
                    return receipt
        return None

    def publish(self, receipt: Receipt) -> bool:
        """Save the receipt and return True. Return False if another attempt published first."""
        if receipt.shards > 1:
            if self.has(receipt.span):
                return False
            for shard in receipt.span:
                self.job.span_hint(self.number, shard).touch()
        body = {
            key: value
            for key, value in receipt.to_json().items()
            if value != _OPTIONAL_KEYS.get(key)
        }
        # The receipt is not synced to disk. If a power cut corrupts the receipt, the seal no longer
        # matches and the shard is computed again.
        sealed = {**body, "seal": storage.digest(body)}
        return storage.create_json(self._receipt_path(receipt.span), sealed, durable=False)

    def mark_damaged(self, span: range, number: int, reason: str) -> None:
        """Void the span's receipt with the given number, so that the span is computed again."""
        self.job.damage_mark(self.number, span, number).write_text(reason + "\n")

    def tidy(self) -> None:
        """Remove superseded and abandoned results, and mark missing results as damaged."""
        storage.sweep(self.path)
        listing = self.list()
        if not listing.cleaned:
            for span in listing.selected.keys() - listing.files.keys():
                receipt = self.read(span, listing.selected[span])
                if receipt is None or not storage.exists(self.path / receipt.file):
                    self.mark_damaged(span, listing.selected[span], "the result is gone")
        for span, files in listing.files.items():
            if len(files) > 1 or span not in listing.selected:
                self.remove_unpublished(span, files)

    def remove_earlier(self) -> None:
        """Remove the lower-numbered result folders, which a restart has left behind."""
        for name in storage.names(self.job.all_results):
            if name.isdigit() and int(name) < self.number:
                with suppress(OSError):
                    storage.remove(self.job.results(int(name)))

    def remove_unpublished(self, span: range, files: Sequence[str]) -> None:
        """Remove the span's results that can never be published. `files` names all its results.

        If the span has a receipt, remove every result but the published result. Otherwise remove
        the results whose writers are dead.
        """
        # Check the writers before reading the receipt. In the other order, a writer could publish
        # and die between the two steps, and a published result would be removed.
        abandoned = set(filter(processes.is_orphan, files))
        if not abandoned and len(files) <= 1:
            return
        receipt = self.read(span, self._current_receipt_number(span))
        unwanted = abandoned if receipt is None else set(files) - {receipt.file}
        for name in unwanted:
            storage.remove(self.path / name)

    def remove_unless_published(self, span: range, result: Path) -> None:
        """Remove one attempt's result, unless the span's receipt names that result."""
        with suppress(OSError):
            receipt = self.read(span, self._current_receipt_number(span))
            if receipt is None or receipt.file != result.name:
                storage.remove(result)

    def _receipt_path(self, span: range) -> Path:
        return self.job.receipt(self.number, span, self._current_receipt_number(span))

    def _current_receipt_number(self, span: range) -> int:
        """Return the number that the span's valid receipt has, or will have once it is written."""
        number = 0
        while storage.exists(self.job.damage_mark(self.number, span, number)):
            number += 1
        return number


def _parse_span(match: re.Match[str]) -> range:
    first = int(match["first"])
    last = int(match["last"] or first)
    return range(first, last + 1)


@dataclass(frozen=True)
class Failure:
    """A shard's latest failed attempt, saved for `status`."""

    shard: int
    device: str
    cause: str
    log: str | None  # The name of the attempt's log within the logs folder.
    log_tail: str
    bad_input: bool = False  # Whether the input is at fault, so that another attempt would fail.

    def save(self, job: Job, generation: int) -> None:
        """Save this failure in place of any earlier failure of the same shard."""
        storage.replace_json(job.failure(generation, self.shard), asdict(self), durable=False)


def read_failures(job: Job, generation: int) -> dict[int, Failure]:
    """Return the latest failure of each shard that has failed in the generation."""
    saved = storage.read_each(job.failures(generation), Failure)
    return {failure.shard: failure for failure in saved}
