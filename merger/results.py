"""What the merger's writers work with: shard results, and the request to merge them."""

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
    """The comments and the possible header at the start of a text result."""

    #: The offset after the leading comments.
    comments_end: int
    #: The offset after the possible header. It equals `comments_end` if there is no header.
    header_end: int
    #: Why the lines between those two offsets are thought to be a header.
    evidence: Evidence
    #: The number of lines after the possible header.
    lines_below: int


@dataclass(frozen=True)
class Result:
    """A published result. Reading it through these methods verifies it against its receipt."""

    receipt: Receipt
    folder: Path
    #: If the command ran once for each record, the record's number within the shard.
    record: int | None = None
    #: The start that the merger detected, if the worker could not recognise a header.
    detected_start: ResultStart | None = None

    @property
    def path(self) -> Path:
        """The result's file or folder, which has not been verified."""
        return self.folder / self.receipt.file

    @property
    def start(self) -> ResultStart:
        """Where the comments and the possible header of a text result end."""
        if self.detected_start:
            return self.detected_start
        receipt = self.receipt
        evidence = Evidence.COUNTED if receipt.expect == "rows" else Evidence.GUESSED
        return ResultStart(
            receipt.preamble_bytes, receipt.header_bytes, evidence, receipt.records_out
        )

    @property
    def label(self) -> str:
        """A name for files that sorts in input order, such as 000007 or 000007-000002."""
        if self.record is None:
            return f"{self.receipt.shard:06}"
        return f"{self.receipt.shard:06}-{self.record:06}"

    @cached_property
    def format(self) -> Format | None:
        """The result's file format, or None for plain text and plain bytes.

        Results of the kinds TEXT and BYTES are inspected again, because the gpushard that computed
        them may have known fewer formats.
        """
        if self.receipt.kind not in (ResultKind.TEXT, ResultKind.BYTES):
            return format_table.find_by_name(self.receipt.kind)
        format = format_table.detect_file(self.path) if self.receipt.size else None
        if not format or format.concatenates:
            return None
        is_text = self.receipt.kind == ResultKind.TEXT
        return format if format.is_text == is_text else None

    @property
    def family(self) -> str:
        """A name that is the same for results that can be joined, such as SAM and BAM results."""
        if not self.format:
            return self.receipt.kind
        if self.format.arrays or self.format.table:
            return ResultKind.TABLE
        return (self.format.text_form or self.format).name

    @property
    def has_values(self) -> bool:
        """Whether the result has records, or is of a kind whose records cannot be counted."""
        if self.receipt.kind == ResultKind.BYTES or (self.format and self.format.is_opaque):
            return True
        return self.row_count > 0

    @property
    def row_count(self) -> int:
        """The number of records. Earlier releases did not count the rows of an Arrow file."""
        if self.receipt.records_out or not (self.format and self.format.table):
            return self.receipt.records_out
        _, groups = self.format.table().describe(self.verified_path())
        return sum(rows for rows, _ in groups)

    def parts(self) -> list["Result"]:
        """Return `[self]`, or a result for each record if the command ran once per record."""
        if not isinstance(self.receipt.details, RecordDetails):
            return [self]
        shard_fields = self.receipt.to_json()
        parts = []
        for number, record_fields in enumerate(self.receipt.details.records):
            receipt = Receipt.from_json(shard_fields | record_fields | {"file": str(number)})
            parts.append(Result(receipt, folder=self.path, record=number))
        return parts

    def find_damage(self) -> str | None:
        """Read the result, and describe how it differs from its receipt. Return None if intact."""
        try:
            return self._compare_with_receipt(*storage.measure(self.path))
        except FileNotFoundError:
            return "the result is gone"

    def verified_path(self) -> Path:
        """Verify the result and return its path. Use this for formats that need seeking."""
        if problem := self.find_damage():
            raise DamagedError(f"shard {self.receipt.shard}: {problem}")
        return self.path

    def chunks(self) -> Iterator[bytes]:
        """Yield the result's bytes. If they were altered, raise DamagedError at the end."""
        hasher = xxhash.xxh3_128()
        size = 0
        for chunk in storage.chunks(self.path):
            hasher.update(chunk)
            size += len(chunk)
            yield chunk
        if problem := self._compare_with_receipt(size, hasher.hexdigest()):
            raise DamagedError(f"shard {self.receipt.shard}: {problem}")

    def chunks_from(self, offset: int) -> Iterator[bytes]:
        """Yield the bytes from `offset` on. The whole result is still verified."""
        to_skip = offset
        for chunk in self.chunks():
            if to_skip < len(chunk):
                yield chunk[to_skip:]
            to_skip = max(0, to_skip - len(chunk))

    def _compare_with_receipt(self, size: int, checksum: str) -> str | None:
        if size != self.receipt.size:
            return (
                f"the result has {size:,} bytes, but had {self.receipt.size:,} when it was "
                "published"
            )
        if checksum != self.receipt.checksum:
            return "the result's content was altered"
        return None


@dataclass(frozen=True)
class MergeRequest:
    """Everything that a writer needs to write an output."""

    job: Job
    plan: Plan
    results: Sequence[Result]
    #: Where the writer must write. The file or folder is renamed to the output afterwards.
    temp_path: Path
    #: The output's file name, which chooses the format. It is "" for standard output.
    name: str
    options: MergeOptions
    #: How the output was made, for the formats that can store such metadata.
    provenance: Mapping[str, object]
    #: Whether the output is a folder of parts.
    in_parts: bool = False
    #: Whether the user said how many header lines a result has.
    header_declared: bool = False
    #: Whether `results` holds only a run's first results, which are being checked and not merged.
    is_early_check: bool = False
    #: The form of a loaded worker's results that are stored as text. None for a command.
    text_form: TableForm | None = None
    #: Whether the output is only for `trial` to compare.
    is_for_comparing: bool = False

    @property
    def has_all_shards(self) -> bool:
        """Whether no shard is missing, as some are with --partial."""
        return not self.provenance["missing_shards"]
