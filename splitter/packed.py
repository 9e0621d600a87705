"""Inputs whose records are packed in a binary format, such as BAM.

A shard is a range of records. The plan also holds the "place" where each shard begins and ends: a
position in the file that only the format's module understands.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from gpushard.base import InputError, console
from gpushard.formats import fasta_fastq, format_table
from gpushard.formats.protocols import PackedFormat
from gpushard.formats.text import Lines
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, Shard, inputs
from gpushard.job.plan_details import PackedDetails
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, apportion

#: Counting the records in more bytes than this is slow, so the user is told about it.
_SLOW_BYTES = 1e9


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan packed inputs. Each file is read in full, to count the records."""
    format = format_table.detect_file(names[0].path)
    assert format
    options.allow_only(format.name.upper())
    module = _format_module(format.name)
    entries = tuple(inputs.fingerprint(job, named.path) for named in names)
    sizes = [entry.size for entry in entries]
    if sum(sizes) > _SLOW_BYTES:
        console.info(f"Reading {console.size(sum(sizes))} in full, to count the records.")
    shard_counts = apportion(options.shard_count(sum(sizes)), sizes)
    shards = []
    places = []
    for number, shard_count in enumerate(shard_counts):
        cuts = module.cuts(names[number].path, shard_count, options.shard_records)
        for (start, start_place, start_byte), (stop, stop_place, stop_byte) in pairwise(cuts):
            shards.append(Shard(number, start, stop, max(1, stop_byte - start_byte)))
            places.append((start_place, stop_place))
    if not shards:
        problem = f"{names[0]} is empty: it holds a header and no records."
        shards = [options.empty_shard(0, 0, problem)]
        places = [(0, 0)]
    records = console.count(sum(shard.stop - shard.start for shard in shards), "record")
    console.info(f"Read as {format.name.upper()}, with {records}.")
    details = PackedDetails(format.name, places)
    return Plan("records", entries, options.to_json(), details, tuple(shards))


def _format_module(name: str) -> PackedFormat:
    format = format_table.find_by_name(name)
    assert format and format.packed
    format.require()
    return format.packed()


class PackedSource(Source):
    """The source for packed inputs. A command gets each shard as a file in the same format."""

    streams = False

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._details = plan.details_as(PackedDetails)
        self._format = _format_module(self._details.format)

    def batches(self, index: int, size: int) -> Iterator[Batch[list[str]]]:
        """Yield the shard's records as lines of text."""
        shard = self.plan.shards[index]
        path, place, record_count = self._record_range(index)
        lines = self._format.lines(path, place, record_count)
        header = b"".join(line + b"\n" for line in self._format.header(path).lines).decode(
            errors="replace"
        )
        start = shard.start
        while start < shard.stop:
            records = []
            total_length = 0
            for line in islice(lines, size):
                records.append(line)
                total_length += len(line)
                if self.batch_bytes and total_length > self.batch_bytes:
                    break
            if not records:
                raise InputError(f"{path} ends before its record {shard.stop:,}. It is cut off.")
            progress = (start + len(records) - shard.start) / record_count
            locate = partial(_locate, path, start)
            yield Batch(records, len(records), progress, locate, bam_header=header)
            start += len(records)

    def has_header_or_schema(self, index: int) -> bool:
        return True

    def stage(self, index: int, path: Path, tally: InputCounts, alive: Callable[[], None]) -> None:
        original, start_place, record_count = self._record_range(index)
        last_shard = index + self._joined - 1
        _, stop_place = self._details.places[last_shard]
        tally.records = record_count
        self._format.copy(original, start_place, stop_place, path, alive)

    def plan_subset(self, ends: Sequence[int], input_number: int | None = None) -> Plan:
        whole_input = self._whole_input(input_number)
        cuts = self._format.first_cuts(Path(self.plan.inputs[whole_input.input].path), ends)
        plan = super().plan_subset([record_number for record_number, _ in cuts[1:]], input_number)
        places = list(pairwise(place for _, place in cuts))
        return replace(plan, details=replace(self._details, places=places))

    def count_reads(self, index: int) -> int:
        return fasta_fastq.count_reads(self._format.names(*self._record_range(index)))

    def holds_alignments(self, index: int) -> bool:
        return True

    def output_framing(self, index: int, head: bytes) -> Lines:
        return format_table.sequence_output_framing(head)

    def _record_range(self, index: int) -> tuple[Path, int, int]:
        """Return the shard's file, the place where the shard begins, and its number of records."""
        shard = self.plan.shards[index]
        start_place, _ = self._details.places[index]
        return self._path(index), start_place, shard.stop - shard.start


def _locate(path: Path, start: int, position: int) -> str:
    """Describe, for a message, the record at `position` in a batch that begins at `start`."""
    return f"{path}, record {start + position + 1:,}"
