"""Shards' results, and the receipts that publish them.

A result counts only once its receipt exists. Of several attempts at one shard, the first to create
the receipt wins. A receipt is never replaced: a mark voids it, and the next has a higher number.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from gpushard.base import processes, storage
from gpushard.job.paths import Job

_RECEIPT = re.compile(r"(\d+)\.(\d+)\.(json|damaged)")
_REMARKS = re.compile(r"(\d+)\.remarks")
_RESULT = re.compile(rf"(\d+)\.{processes.OWNER}")
_FORMAT_1_KINDS = ("text", "bytes", "arrays", "tile", "folder", "hdf5", "npy")


class ResultKind(StrEnum):
    """What a result is. A command's file of a known format has that format's name instead."""

    TEXT = "text"
    BYTES = "bytes"
    ARRAYS = "arrays"
    TILE = "tile"
    FOLDER = "folder"
    CELLS = "cells"
    TABLE = "table"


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
    details: dict[str, Any] = field(default_factory=dict)  # the cells' types, or the records' order

    @property
    def fits_format_1(self) -> bool:
        return not self.details and self.kind in _FORMAT_1_KINDS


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


@dataclass
class Listing:
    """What the names in a results folder say, without any file being opened."""

    done: dict[int, int] = field(default_factory=dict)  # each shard, and its valid receipt's number
    damaged: set[int] = field(default_factory=set)  # marked, and not yet replaced
    files: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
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

    def list(self) -> Listing:
        listing = Listing()
        published: set[tuple[int, int]] = set()
        marked: set[tuple[int, int]] = set()
        for name in storage.names(self.path):
            if found := _RECEIPT.fullmatch(name):
                key = int(found[1]), int(found[2])
                (published if found[3] == "json" else marked).add(key)
            elif found := _RESULT.match(name):
                listing.files[int(found[1])].append(name)
            elif found := _REMARKS.fullmatch(name):
                listing.remarked.add(int(found[1]))
            elif name == self.job.cleaned_mark(self.number).name:
                listing.cleaned = True
        listing.done = dict(sorted(published - marked))
        listing.damaged = {shard for shard, _ in marked} - listing.done.keys()
        return listing

    def has(self, shard: int) -> bool:
        return storage.exists(self.job.receipt(self.number, shard, self._open_number(shard)))

    def read(self, shard: int, number: int) -> Receipt | None:
        """None if the receipt is gone or torn."""
        try:
            saved = storage.read_json(self.job.receipt(self.number, shard, number))
            if saved.pop("seal") == storage.digest(saved) and saved["shard"] == shard:
                return Receipt(**saved)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            pass
        return None

    def publish(self, receipt: Receipt) -> bool:
        """False if another attempt was first."""
        path = self.job.receipt(self.number, receipt.shard, self._open_number(receipt.shard))
        body = {key: value for key, value in vars(receipt).items() if key != "details" or value}
        # Not synced: a receipt that a power cut tears fails its checksum, and the shard is redone.
        return storage.create_json(path, {**body, "seal": storage.digest(body)}, durable=False)

    def mark_damaged(self, shard: int, number: int, reason: str) -> None:
        self.job.damage_mark(self.number, shard, number).write_text(reason + "\n")

    def tidy(self) -> None:
        """Remove superseded results and what dead attempts left; mark results that are gone."""
        storage.sweep(self.path)
        listing = self.list()
        if not listing.cleaned:
            for shard in listing.done.keys() - listing.files.keys():
                receipt = self.read(shard, listing.done[shard])
                if receipt is None or not storage.exists(self.path / receipt.file):
                    self.mark_damaged(shard, listing.done[shard], "the result is gone")
        for shard, files in listing.files.items():
            if len(files) > 1 or shard not in listing.done:
                self.remove_unpublished(shard, files)

    def remove_unpublished(self, shard: int, files: Sequence[str]) -> None:
        # The owners are checked before the receipt is read. In the other order, one could publish
        # its result and die in between, and we would remove a published result.
        dead = set(filter(processes.is_orphan, files))
        receipt = self.read(shard, self._open_number(shard)) if dead or len(files) > 1 else None
        for name in set(files) - {receipt.file} if receipt else dead:
            storage.remove(self.path / name)

    def remove_unless_published(self, shard: int, result: Path) -> None:
        with suppress(OSError):
            receipt = self.read(shard, self._open_number(shard))
            if receipt is None or receipt.file != result.name:
                storage.remove(result)

    def _open_number(self, shard: int) -> int:
        """The number that the shard's valid receipt has, or will have."""
        number = 0
        while storage.exists(self.job.damage_mark(self.number, shard, number)):
            number += 1
        return number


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
