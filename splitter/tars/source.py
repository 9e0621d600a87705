"""Read the shards of a plan for WebDataset tars. No file of a tar is ever written to a disk."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import PurePath
from typing import BinaryIO

from gpushard.base import storage
from gpushard.base.remote import files
from gpushard.base.remote.streams import ReadingOrder
from gpushard.formats import webdataset
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, Shard
from gpushard.job.plan_details import TarDetails
from gpushard.splitter import file_sets, keyed_batches
from gpushard.splitter.keyed_batches import Keyed, KeyedRecord
from gpushard.splitter.tars.plan import opened


class TarSource(Source):
    """The source for a WebDataset. A Python worker gets dicts, and a command gets a tar."""

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        details = plan.details_as(TarDetails)
        self._copies = details.copies
        # A tar leaves this dict once all of its headers have been checked.
        self._expected_extensions = dict(details.expected_extensions or {})

    def batches(self, index: int, size: int) -> Iterator[Batch[list[KeyedRecord]]]:
        return keyed_batches.in_batches(self._records(index), size, self.batch_bytes)

    def tree_path(self, record: KeyedRecord) -> str:
        """Implement `record_kinds.Tree`."""
        return keyed_batches.key_of(record).removeprefix("./")

    def as_columns(self, *, allow_nan: bool) -> Columns:
        from gpushard.splitter.name_columns import NameColumns

        return NameColumns(self, webdataset.KEY, lambda _, record: keyed_batches.key_of(record))

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        """Yield the shard as a complete tar."""
        shard = self.plan.shards[index]
        with self._open(shard, [[range(shard.start, shard.stop)]]) as stream:
            for sample in self._samples(stream, shard):
                tally.records += 1
                # Only members are sent. Most programs would stop at empty blocks between them.
                yield from storage.read_ranges(stream, sample.ranges)
        yield webdataset.END

    def plan_subset(self, ends: Sequence[int], input_number: int | None = None) -> Plan:
        whole = self._whole_input(input_number)
        with self._open(whole) as stream:
            samples = webdataset.samples(stream, whole.start, whole.stop)
            starts = [sample.start for sample in islice(samples, max(ends) + 1)]
        stops = (starts[end] if end < len(starts) else whole.stop for end in ends)
        bounds = sorted({whole.start, *stops})
        shards = (Shard(whole.input, start, stop, stop - start) for start, stop in pairwise(bounds))
        return replace(self.plan, shards=tuple(shards))

    def count_records(self, index: int) -> int:
        shard = self.plan.shards[index]
        with self._open(shard) as stream:
            return sum(1 for _ in webdataset.samples(stream, shard.start, shard.stop))

    def name(self, index: int) -> str:
        return f"{PurePath(self._path(index).stem).stem}.tar"

    def output_name(self, index: int) -> str:
        return self.name(index) + ".txt"

    def new_files(self) -> list[str]:
        return file_sets.new_files(self.plan)

    def _records(self, index: int) -> Iterator[Keyed]:
        shard = self.plan.shards[index]
        name = self.plan.inputs[shard.input].path
        with self._open(shard, [[range(shard.start, shard.stop)]]) as stream:
            for sample in self._samples(stream, shard, with_contents=True):
                progress = (sample.ranges[-1].stop - shard.start) / (shard.stop - shard.start)
                yield Keyed(sample.key, sample.contents, f"{name}, sample {sample.key}", progress)

    def _samples(
        self, stream: BinaryIO, shard: Shard, *, with_contents: bool = False
    ) -> Iterator[webdataset.Sample]:
        """Yield a shard's samples. Raise an error if one of them has files elsewhere in the tar.

        The parts of a scattered sample share no extension, so at least one part lacks the tar's
        expected extension. Only such a sample makes it necessary to read all of the tar's headers.
        """
        input_key = str(shard.input)
        samples = webdataset.samples(stream, shard.start, shard.stop, with_contents=with_contents)
        for sample in samples:
            expected = self._expected_extensions.get(input_key)
            if expected is not None and expected not in sample.contents:
                self._check_whole_tar(shard)
                self._expected_extensions.pop(input_key, None)
            yield sample

    def _check_whole_tar(self, shard: Shard) -> None:
        size = files.size_of(self._tar(shard))
        with self._open(shard, [[range(size)]]) as stream:
            webdataset.check_no_sample_is_scattered(stream, size)

    def _open(self, shard: Shard, order: ReadingOrder = ()) -> AbstractContextManager[BinaryIO]:
        return opened(self._tar(shard), self.plan.inputs[shard.input].path, order)

    def _tar(self, shard: Shard) -> files.File:
        """Return the shard's tar or, if that is compressed, its plain copy."""
        copy = self._copies.get(str(shard.input))
        return self.job.prepared(copy) if copy else self.plan.inputs[shard.input].file
