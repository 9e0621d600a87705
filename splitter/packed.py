"""Inputs such as BAM, whose records are packed in binary. A shard is a range of records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from gpushard.base import InputError, console
from gpushard.formats import fasta_fastq, format_table
from gpushard.formats.protocols import PackedFormat
from gpushard.formats.text import Lines
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.job.plan_details import PackedDetails
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    format = format_table.of_file(names[0].path)
    assert format
    options.allow_only(format.name.upper())
    module = _module(format.name)
    entries = tuple(inputs.fingerprint(job, named.path) for named in names)
    sizes = [entry.size for entry in entries]
    if sum(sizes) > 1e9:
        console.info(f"Reading {console.size(sum(sizes))} through, to count the records.")
    shards, places = [], []
    for number, count in enumerate(apportion(options.shard_count(sum(sizes)), sizes)):
        for (start, begins, byte), (stop, ends, end) in pairwise(
            module.cuts(names[number].path, count, options.shard_records)
        ):
            shards.append(Shard(number, start, stop, max(1, end - byte)))
            places.append((begins, ends))
    if not shards:
        problem = f"{names[0]} is empty: it holds a header and no records."
        shards, places = [options.empty_shard(0, 0, problem)], [(0, 0)]
    records = console.count(sum(shard.stop - shard.start for shard in shards), "record")
    console.info(f"Read as {format.name.upper()}, with {records}.")
    details = PackedDetails(format.name, places)
    return Plan("records", entries, options.given(), details, tuple(shards))


def _module(name: str) -> PackedFormat:
    format = format_table.named(name)
    assert format and format.packed
    format.require()
    return format.packed()


class PackedSource(Source):
    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(PackedDetails)
        self._format = _module(self._details.format)

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """The records as lines of text."""
        shard, path = self.plan.shards[index], self._path(index)
        lines = self._format.lines(*self._records(index))
        start = shard.start
        while start < shard.stop:
            data, held = [], 0
            for line in islice(lines, size):
                data.append(line)
                held += len(line)
                if self.batch_bytes and held > self.batch_bytes:
                    break
            if not data:
                raise InputError(f"{path} ends before its record {shard.stop:,}. It is cut off.")
            progress = (start + len(data) - shard.start) / (shard.stop - shard.start)
            yield Batch(data, len(data), progress, partial(_locate, path, start))
            start += len(data)

    def has_heading(self, index: int) -> bool:
        return True

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        places = self._details.places
        start, stop = places[index][0], places[index + self._joined - 1][1]
        tally.records = self._records(index)[2]
        self._format.copy(self._path(index), start, stop, path, alive)

    def sample(self, ends: Sequence[int]) -> Plan:
        whole = self._largest_input()
        cuts = self._format.first_cuts(Path(self.plan.paths[whole.input]), ends)
        plan = super().sample([records for records, _ in cuts[1:]])
        places = list(pairwise(place for _, place in cuts))
        return replace(plan, details=replace(self._details, places=places))

    def count_reads(self, index: int) -> int:
        return fasta_fastq.count_reads(self._format.names(*self._records(index)))

    def holds_alignments(self, index: int) -> bool:
        return True

    def output_framing(self, index: int, head: bytes) -> Lines:
        return format_table.framing_of(head)

    def _records(self, index: int) -> tuple[Path, int, int]:
        """A shard's file, the place where it begins, and its number of records."""
        shard = self.plan.shards[index]
        return self._path(index), self._details.places[index][0], shard.stop - shard.start


def _locate(path: Path, start: int, position: int) -> str:
    return f"{path}, record {start + position + 1:,}"
