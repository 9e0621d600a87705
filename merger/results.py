"""A shard's result as the merger reads it: verified against its receipt on the way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from gpushard.base import DamagedError, storage
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.job import Job, Plan, Receipt, ResultKind
from gpushard.job.result_details import RecordDetails, TableForm
from gpushard.merger.header_decision import Evidence
from gpushard.merger.options import MergeOptions


@dataclass(frozen=True)
class ResultStart:
    """The lines at the top of a text result that may not be results."""

    comments_end: int
    header_end: int
    evidence: Evidence
    lines_below: int


@dataclass(frozen=True)
class Result:
    receipt: Receipt
    folder: Path
    record: int | None = None  # its number in the shard, if the command was run for each
    found_opening: ResultStart | None = (
        None  # where the worker could not tell, and the merger looked
    )

    @property
    def opening(self) -> ResultStart:
        if self.found_opening:
            return self.found_opening
        receipt = self.receipt
        evidence = Evidence.COUNTED if receipt.expect == "rows" else Evidence.GUESSED
        return ResultStart(
            receipt.preamble_bytes, receipt.header_bytes, evidence, receipt.records_out
        )

    @property
    def label(self) -> str:
        """For the names of files, which sort in input order."""
        return f"{self.receipt.shard:06}" + ("" if self.record is None else f"-{self.record:06}")

    def parts(self) -> list["Result"]:
        """Itself, or the result of each of its records."""
        if not isinstance(self.receipt.details, RecordDetails):
            return [self]
        whole = self.receipt.to_json()
        return [
            Result(Receipt.from_json(whole | part | {"file": str(number)}), self.path, number)
            for number, part in enumerate(self.receipt.details.records)
        ]

    @property
    def path(self) -> Path:
        return self.folder / self.receipt.file

    @cached_property
    def format(self) -> Format | None:
        """The format of the file, if it has one that we know.

        Text and bytes are looked at again, as an older gpushard knew fewer formats.
        """
        if self.receipt.kind not in (ResultKind.TEXT, ResultKind.BYTES):
            return format_table.named(self.receipt.kind)
        found = format_table.of_file(self.path) if self.receipt.size else None
        is_text = self.receipt.kind == ResultKind.TEXT
        return found if found and found.is_text == is_text and not found.concatenates else None

    @property
    def family(self) -> str:
        """Results of one family can be joined."""
        if not self.format:
            return self.receipt.kind
        if self.format.arrays or self.format.table:
            return ResultKind.TABLE
        return (self.format.text_form or self.format).name

    @property
    def has_values(self) -> bool:
        uncounted = self.receipt.kind == ResultKind.BYTES or (self.format and self.format.is_opaque)
        return bool(self.receipt.records_out or uncounted)

    def after(self, start: int) -> Iterator[bytes]:
        """The verified bytes from an offset on."""
        for chunk in self.chunks():
            if start < len(chunk):
                yield chunk[start:]
            start = max(0, start - len(chunk))

    def damage(self) -> str | None:
        try:
            return self._compare(*storage.measure(self.path))
        except FileNotFoundError:
            return "the result is gone"

    def verified(self) -> Path:
        """For a format that is not read from start to end."""
        if problem := self.damage():
            raise DamagedError(f"shard {self.receipt.shard}: {problem}")
        return self.path

    def chunks(self) -> Iterator[bytes]:
        """Raises at the end if these were not the bytes that were published."""
        hasher, size = xxhash.xxh3_128(), 0
        for chunk in storage.chunks(self.path):
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        if problem := self._compare(size, hasher.hexdigest()):
            raise DamagedError(f"shard {self.receipt.shard}: {problem}")

    def _compare(self, size: int, checksum: str) -> str | None:
        if size != self.receipt.size:
            return f"the result has {size:,} bytes and was published with {self.receipt.size:,}"
        return None if checksum == self.receipt.checksum else "the result's content was altered"


@dataclass(frozen=True)
class Merge:
    """What a writer is asked for: to write at `draft` what belongs in an output called `name`."""

    job: Job
    plan: Plan
    results: Sequence[Result]
    draft: Path
    name: str
    options: MergeOptions
    provenance: Mapping[str, object]
    in_parts: bool = False  # whether the output is a folder with a file for each shard
    header_declared: bool = False  # whether the user said how many header lines a result has
    is_trial: bool = False  # whether these are only the first few results
    text_form: TableForm | None = None  # what a loaded worker's text holds; None for a command
    is_for_comparing: bool = False  # whether only `trial` will read the output
