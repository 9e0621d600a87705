"""Implement --paired: cut two inputs at the same records.

A pair's plan has two halves, and each half is a complete plan for one input. The corresponding
record of the other input is called a record's mate.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Self

from gpushard.base import InputError, UsageError, console
from gpushard.base.json_types import JsonObject
from gpushard.formats import fasta_fastq
from gpushard.formats.text import Lines
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.record_kinds import Files
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Input, Job, Plan, Shard
from gpushard.job.plan_details import Half, PairDetails
from gpushard.splitter import input_table, partners
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.text.source import TextSource

#: Two read names, joined by a space, that differ only in the mate's number: "read7/1 read7/2".
#: The second number may be 3, because 10x Genomics numbers the second read that way.
_MATE_NAMES = re.compile(r"(.*)([./_:-])1 \1\2[23]")


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Cut the first input as the options say, and the second input at the same records."""
    if options.group_by and any(named.kind == "folder" for named in names):
        raise UsageError("For folders, --group-by cannot be used with --paired.")
    first_inner, second_inner = options.inner or (None, None)
    one_shard = replace(options, shards=1, shard_size=None, shard_records=None, group_by=None)
    halves = [
        _plan_half(job, names[0], options, first_inner, folder / "1"),
        _plan_half(job, names[1], one_shard, second_inner, folder / "2"),
    ]
    first, second = (input_table.open_source(job, half) for half in halves)
    if first.plan.kind != second.plan.kind:
        raise InputError(
            f"{names[0]} is {first.plan.kind}, and {names[1]} is {second.plan.kind}, so they "
            "cannot be paired."
        )
    has_several_files = any(shard.input > 0 for half in halves for shard in half.shards)
    if first.plan.kind in ("packed", "webdataset") or has_several_files:
        raise UsageError(
            "--paired takes two text, array or Parquet files, or two folders of files."
        )
    second_plan = _cut_like_first(first, second, must_end_together=True)
    return _join_halves(first.plan, second_plan, options.to_json())


def _plan_half(
    job: Job, named: NamedInput, options: SplitOptions, inner: str | None, folder: Path
) -> Plan:
    options = replace(options, paired=False, inner=(inner,) if inner else None)
    return input_table.make_plan(job, [named], options, folder)


def _join_halves(first: Plan, second: Plan, options: JsonObject) -> Plan:
    """Return the pair's plan. It lists the two named inputs, then the files that they link to."""
    entries = (first.inputs[0], second.inputs[0], *first.inputs[1:], *second.inputs[1:])
    shards = tuple(
        shard._replace(weight=shard.weight + mate_shard.weight)
        for shard, mate_shard in zip(first.shards, second.shards, strict=True)
    )
    halves = [Half(half.details, half.shards, len(half.inputs)) for half in (first, second)]
    return Plan(first.unit, entries, options, PairDetails(halves), shards)


def _split_halves(plan: Plan) -> Iterator[Plan]:
    """Yield the two plans that `_join_halves` joined."""
    linked_files = iter(plan.inputs[2:])
    for named, half in zip(plan.inputs, plan.details_as(PairDetails).halves, strict=False):
        entries: tuple[Input, ...] = (named, *islice(linked_files, half.inputs - 1))
        yield Plan(plan.unit, entries, plan.options, half.details, half.shards)


def _cut_like_first(first: Source, second: Source, *, must_end_together: bool) -> Plan:
    """Return a plan for the second input whose shards hold the mates of the first input's shards.

    `must_end_together` is False for a trial, where `first` covers only the start of its input.
    """
    if isinstance(first, TextSource) and isinstance(second, TextSource):
        bounds = _text_bounds(first, second, must_end_together=must_end_together)
        shards = (Shard(0, start, stop, stop - start) for start, stop in pairwise(bounds))
        return replace(second.plan, shards=tuple(shards))
    first_count = first.plan.shards[-1].stop
    second_count = second.plan.shards[-1].stop
    if must_end_together and first_count != second_count:
        raise InputError(
            f"{first.plan.paths[0]} has {first_count:,} {first.plan.unit}, and "
            f"{second.plan.paths[0]} has {second_count:,}, so they cannot be paired."
        )
    if not second_count:
        return second.plan
    if isinstance(first, Files) and isinstance(second, Files):
        file_pairs = zip(_all_paths(first), _all_paths(second), strict=False)
        if mismatch := partners.describe_mismatch(file_pairs):
            raise InputError(
                f"{mismatch}. Add the files that are missing, or rename them to match."
            )
    return second.plan_subset([shard.stop for shard in first.plan.shards])


def _all_paths(source: Files) -> Iterator[Path]:
    for index in range(len(source.plan.shards)):
        yield from source.listed_paths(index)


def _text_bounds(first: TextSource, second: TextSource, *, must_end_together: bool) -> list[int]:
    """Return the offsets at which to cut the second input, including its start and its end.

    Both inputs are read in full, so that mismatched mates are found before any computing begins.
    """
    mates = chain.from_iterable(map(second.records, range(len(second.plan.shards))))
    next_mate = next(mates, None)
    pair_count = 0
    bounds = [second.plan.shards[0].start]
    are_reads = first.layout(0).framing.marker and second.layout(0).framing.marker
    blank_lines = _UnmatchedBlankLines(first, second)
    for index in range(len(first.plan.shards)):
        for offset, record in first.records(index):
            if next_mate is None:
                raise _no_mate_error(first.locate(0, offset), second, pair_count)
            mate_offset, mate = next_mate
            if are_reads:
                name = fasta_fastq.record_id(record)
                mate_name = fasta_fastq.record_id(mate)
                if name != mate_name and not _MATE_NAMES.fullmatch(f"{name} {mate_name}"):
                    raise InputError(
                        f"The names of read {pair_count + 1:,} do not match: it is {name} at "
                        f"{first.locate(0, offset)}, and {mate_name} at "
                        f"{second.locate(0, mate_offset)}. "
                        "Both files must have the same reads in the same order."
                    )
            blank_lines.note_gaps(offset, mate_offset)
            blank_lines.first_end = offset + len(record)
            blank_lines.second_end = mate_offset + len(mate)
            next_mate = next(mates, None)
            pair_count += 1
        bounds.append(next_mate[0] if next_mate else second.plan.shards[-1].stop)
    if must_end_together:
        if next_mate:
            raise _no_mate_error(second.locate(0, next_mate[0]), first, pair_count)
        blank_lines.note_gaps(first.plan.shards[-1].stop, bounds[-1])
    if not are_reads:
        blank_lines.check()
    return bounds


class _UnmatchedBlankLines:
    """A check for blank lines that only one of two paired text inputs has.

    Blank lines are skipped. If each input has a blank line where the other has none, the record
    counts can agree although the lines between those two places get the wrong mates.
    """

    def __init__(self, first: TextSource, second: TextSource) -> None:
        self._first = first
        self._second = second
        # The offset at which each input's latest record ends. The caller keeps these up to date.
        self.first_end = first.plan.shards[0].start
        self.second_end = second.plan.shards[0].start
        # Where each input has its earliest unmatched blank line, as text for a message.
        self._first_place: str | None = None
        self._second_place: str | None = None

    def note_gaps(self, first_start: int, second_start: int) -> None:
        """Note whether blank lines come before the records that begin at these offsets."""
        first_has_gap = first_start > self.first_end
        second_has_gap = second_start > self.second_end
        if first_has_gap and not second_has_gap and not self._first_place:
            self._first_place = self._first.locate(0, self.first_end)
        if second_has_gap and not first_has_gap and not self._second_place:
            self._second_place = self._second.locate(0, self.second_end)

    def check(self) -> None:
        """Raise InputError if both inputs have an unmatched blank line."""
        if self._first_place and self._second_place:
            raise InputError(
                f"The paired inputs have blank lines in different places: {self._first_place} and "
                f"{self._second_place}. To pair the inputs line by line, use --keep-blank-lines. "
                "Otherwise, remove the blank lines."
            )


def _no_mate_error(place: str, shorter: Source, pair_count: int) -> InputError:
    return InputError(
        f"{place}: this record has no mate, as {shorter.plan.paths[0]} ends after "
        f"{console.count(pair_count, 'record')}."
    )


class PairSource(Source):
    """The source for a pair. Facts about a shard, such as its name, come from the first input."""

    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        first_plan, second_plan = _split_halves(plan)
        self._first = input_table.open_source(job, first_plan)
        self._second = input_table.open_source(job, second_plan)
        self.default_expect = self._first.default_expect

    def for_span(self, span: range) -> Self:
        joined = copy.copy(super().for_span(span))
        joined._first = self._first.for_span(span)
        joined._second = self._second.for_span(span)
        return joined

    def batches(self, index: int, size: int) -> Iterator[Batch[list[tuple[object, object]]]]:
        """Yield the shard as lists of (record, mate) tuples."""
        self._first.batch_bytes = self.batch_bytes
        self._second.batch_bytes = self.batch_bytes
        mate_batches = self._second.batches(index, size)
        mates: list[object] = []
        for batch in self._first.batches(index, size):
            start = 0
            while start < batch.count:
                if not mates:
                    mates = _records(next(mate_batches))
                part = batch.part(start, len(mates))
                # The part can be longer than was asked for, as a --group-by group stays whole.
                while len(mates) < part.count:
                    mates += _records(next(mate_batches))
                pairs = list(zip(_records(part), mates[: part.count], strict=True))
                del mates[: part.count]
                start += part.count
                yield part.with_data(pairs, originals=None)

    def plan_subset(self, ends: Sequence[int], input_number: int | None = None) -> Plan:
        first = input_table.open_source(self.job, self._first.plan_subset(ends))
        second_plan = _cut_like_first(first, self._second, must_end_together=False)
        return _join_halves(first.plan, second_plan, self.plan.options)

    def count_records(self, index: int) -> int:
        return self._first.count_records(index)

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        self._first.stage(index, path, tally, alive)
        second_path = Path(self.placeholders(index, path)["input2"])
        self._second.stage(index, second_path, InputCounts(), alive)

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        name = re.sub(r"[^\w.+-]", "_", self._second.name(index))
        if name == staged.name:
            name = f"2-{name}"
        return {"input2": str(staged.with_name(name))}

    def output_framing(self, index: int, head: bytes) -> Lines:
        return self._first.output_framing(index, head)

    def count_reads(self, index: int) -> int | None:
        return self._first.count_reads(index)

    def new_files(self) -> list[str]:
        return self._first.new_files() + self._second.new_files()

    def check_listed_files(self) -> None:
        self._first.check_listed_files()
        self._second.check_listed_files()

    def is_outdated(self) -> bool:
        return self._first.is_outdated() or self._second.is_outdated()

    def staged_bytes(self, index: int) -> int:
        return self._first.staged_bytes(index) + self._second.staged_bytes(index)

    def name(self, index: int) -> str:
        return self._first.name(index)

    def output_name(self, index: int) -> str:
        return self._first.output_name(index)

    def preamble(self, index: int) -> tuple[bytes, bool]:
        return self._first.preamble(index)

    def release(self, index: int) -> None:
        self._first.release(index)
        self._second.release(index)

    def check_untouched(self, index: int) -> None:
        self._first.check_untouched(index)
        self._second.check_untouched(index)


def _records(batch: Batch[Any]) -> list[object]:
    """Return a batch as a list of records. A batch of columns gives one dict for each row."""
    if not isinstance(batch.data, dict):
        return list(batch.data)
    return [
        {name: column[row] for name, column in batch.data.items()} for row in range(batch.count)
    ]
