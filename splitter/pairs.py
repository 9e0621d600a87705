"""Two inputs that are cut at the same records. Each half of the plan is a plan of its own."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Self

from gpushard.base import InputError, UsageError, console
from gpushard.formats import fasta_fastq
from gpushard.formats.text import Lines
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.record_kinds import Files
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Input, Job, Plan, Shard
from gpushard.job.plan_details import Half, PairDetails
from gpushard.splitter import input_table, partners
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.text.source import TextSource

_MATE_MARKS = re.compile(r"(.*)([./_:-])1 \1\2[23]")  # 10x numbers its second read 3


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    inner = options.inner or (None, None)
    whole = replace(options, shards=1, shard_size=None, shard_records=None, group_by=None)
    halves = [
        input_table.make_plan(
            job, [named], replace(how, paired=False, inner=(own,) if own else None), folder / side
        )
        for named, how, own, side in zip(names, (options, whole), inner, "12", strict=True)
    ]
    first, second = (input_table.open_source(job, half) for half in halves)
    if first.plan.kind != second.plan.kind:
        raise InputError(f"{names[0]} is {first.plan.kind}, and {names[1]} {second.plan.kind}.")
    if first.plan.kind == "packed" or any(shard.input for half in halves for shard in half.shards):
        raise UsageError(
            "--paired takes two text, array or Parquet files, or two folders of files."
        )
    return _plan_of(first.plan, _cut_like(first, second, to_the_end=True), options.given())


def _plan_of(first: Plan, second: Plan, options: dict[str, Any]) -> Plan:
    """Its inputs are the two that were named, and then the files that each links to."""
    entries = (first.inputs[0], second.inputs[0], *first.inputs[1:], *second.inputs[1:])
    shards = tuple(
        one._replace(weight=one.weight + other.weight)
        for one, other in zip(first.shards, second.shards, strict=True)
    )
    halves = [Half(half.details, half.shards, len(half.inputs)) for half in (first, second)]
    return Plan(first.unit, entries, options, PairDetails(halves), shards)


def _halves(plan: Plan) -> Iterator[Plan]:
    linked = iter(plan.inputs[2:])
    for named, half in zip(plan.inputs, plan.details_as(PairDetails).halves, strict=False):
        entries: tuple[Input, ...] = (named, *islice(linked, half.inputs - 1))
        yield Plan(plan.unit, entries, plan.options, half.details, half.shards)


def _cut_like(first: Source, second: Source, *, to_the_end: bool) -> Plan:
    """The plan of the second input, with shards that have the same records as the first's."""
    if isinstance(first, TextSource) and isinstance(second, TextSource):
        bounds = _text_bounds(first, second, to_the_end)
        shards = (Shard(0, start, stop, stop - start) for start, stop in pairwise(bounds))
        return replace(second.plan, shards=tuple(shards))
    counts = [source.plan.shards[-1].stop for source in (first, second)]
    if to_the_end and counts[0] != counts[1]:
        raise InputError(
            f"{first.plan.paths[0]} has {counts[0]:,} {first.plan.unit}, and "
            f"{second.plan.paths[0]} has {counts[1]:,}, so they cannot be paired."
        )
    if not counts[1]:
        return second.plan
    if isinstance(first, Files) and isinstance(second, Files):
        sides = (
            chain.from_iterable(map(s.paths, range(len(s.plan.shards)))) for s in (first, second)
        )
        if odd := partners.mismatch(zip(next(sides), next(sides), strict=False)):
            raise InputError(f"{odd}. Add the files that are missing, or rename them to match.")
    return second.sample([shard.stop for shard in first.plan.shards])


def _text_bounds(first: TextSource, second: TextSource, to_the_end: bool) -> list[int]:
    """Both are read through, so that no computing begins on mates that are out of step."""
    mates = chain.from_iterable(map(second.records, range(len(second.plan.shards))))
    mate, pairs, bounds = next(mates, None), 0, [second.plan.shards[0].start]
    are_reads = first.layout(0).framing.marker and second.layout(0).framing.marker
    ends = [first.plan.shards[0].start, bounds[0]]  # of each side's last record
    blanks: list[str | None] = [None, None]  # the place of each side's first unmatched blank line

    def note_blanks(*starts: int) -> None:
        if (starts[0] > ends[0]) != (starts[1] > ends[1]):
            side = int(starts[1] > ends[1])
            blanks[side] = blanks[side] or (first, second)[side].locate(0, ends[side])

    for index in range(len(first.plan.shards)):
        for offset, record in first.records(index):
            if mate is None:
                raise _unequal(first.locate(0, offset), second, pairs)
            names = (fasta_fastq.title(record), fasta_fastq.title(mate[1])) if are_reads else None
            if names and names[0] != names[1] and not _MATE_MARKS.fullmatch(" ".join(names)):
                raise InputError(
                    f"The names of read {pairs + 1:,} do not match: it is {names[0]} at "
                    f"{first.locate(0, offset)}, and {names[1]} at {second.locate(0, mate[0])}. "
                    "Both files must have the same reads in the same order."
                )
            note_blanks(offset, mate[0])
            ends[:] = offset + len(record), mate[0] + len(mate[1])
            mate, pairs = next(mates, None), pairs + 1
        bounds.append(mate[0] if mate else second.plan.shards[-1].stop)
    if mate and to_the_end:
        raise _unequal(second.locate(0, mate[0]), first, pairs)
    if to_the_end:
        note_blanks(first.plan.shards[-1].stop, bounds[-1])
    if all(blanks) and not are_reads:
        raise InputError(
            f"Only one side has a blank line at {blanks[0]}, and only the other at {blanks[1]}. To "
            "pair them line by line, say --keep-blank-lines; otherwise remove the blank lines."
        )
    return bounds


def _unequal(place: str, shorter: Source, pairs: int) -> InputError:
    return InputError(
        f"{place}: this record has no mate, as {shorter.plan.paths[0]} ends after "
        f"{console.count(pairs, 'record')}."
    )


class PairSource(Source):
    """What it is asked about its records, it answers for the first input."""

    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._first, self._second = (input_table.open_source(job, half) for half in _halves(plan))
        self.default_expect = self._first.default_expect

    def over(self, span: range) -> Self:
        joined = copy.copy(super().over(span))
        joined._first, joined._second = self._first.over(span), self._second.over(span)
        return joined

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        self._first.batch_bytes = self._second.batch_bytes = self.batch_bytes
        seconds = self._second.batches(index, size)
        mates: list[Any] = []
        for batch in self._first.batches(index, size):
            start = 0
            while start < batch.count:
                if not mates:
                    mates = list(_records(next(seconds)))
                part = batch.part(start, len(mates))
                while len(mates) < part.count:  # a group of --group-by stays whole
                    mates += _records(next(seconds))
                pairs = list(zip(_records(part), mates[: part.count], strict=True))
                del mates[: part.count]
                start += part.count
                yield part.with_data(pairs, originals=None)

    def sample(self, ends: Sequence[int]) -> Plan:
        first = input_table.open_source(self.job, self._first.sample(ends))
        second = _cut_like(first, self._second, to_the_end=False)
        return _plan_of(first.plan, second, self.plan.options)

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        self._first.stage(index, path, tally, alive)
        self._second.stage(
            index, Path(self.placeholders(index, path)["input2"]), InputCounts(), alive
        )

    def placeholders(self, index: int, staged: Path) -> dict[str, str]:
        name = re.sub(r"[^\w.+-]", "_", self._second.name(index))
        return {"input2": str(staged.with_name(f"2-{name}" if name == staged.name else name))}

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

    def check_untouched(self, index: int) -> None:
        self._first.check_untouched(index)
        self._second.check_untouched(index)


def _records(batch: Batch[Any]) -> Sequence[Any]:
    """A batch of columns gives a dict for each row."""
    if not isinstance(batch.data, dict):
        return list(batch.data)
    return [{name: column[at] for name, column in batch.data.items()} for at in range(batch.count)]
