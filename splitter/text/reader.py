"""Read the shards of a text plan."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice, pairwise

from gpushard.base import InputError
from gpushard.base.storage import PIPE
from gpushard.formats import fasta_fastq, format_table, sam
from gpushard.formats.text import BOM, Csv, FramingError, Lines, blocks
from gpushard.formats.text_layout import Layout
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.interfaces.record_kinds import first_rows
from gpushard.interfaces.source import Source
from gpushard.interfaces.staging import InputCounts
from gpushard.job import Job, Plan, Shard
from gpushard.job.plan_details import TextDetails
from gpushard.splitter.text import cuts
from gpushard.splitter.text.cuts import Cutter
from gpushard.splitter.text.file import TextFile

_BATCH_BYTES = 1 << 28


class TextReader(Source):
    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        details = plan.details_as(TextDetails)
        self._layouts = details.layouts
        self._files = [TextFile(entry.path, entry.size) for entry in plan.inputs]
        for number, (copy, size) in details.packs.items():
            self._files[int(number)] = TextFile(
                plan.inputs[int(number)].path, size, job.prepared(copy)
            )

    def name(self, index: int) -> str:
        file, format = self._file(index), format_table.named(self.layout(index).format)
        return file.plain_name + (format.suffixes[0] if format and file.origin == PIPE else "")

    def layout(self, index: int) -> Layout:
        return self._layouts[self.plan.shards[index].input]

    def preamble(self, index: int) -> tuple[bytes, bool]:
        layout = self.layout(index)
        return self._top(index)[: layout.header_start], layout.has_header

    def has_heading(self, index: int) -> bool:
        return self.layout(index).data_start > 0

    def sample(self, ends: Sequence[int]) -> Plan:
        whole = self._largest_input()
        source = TextReader(self.job, replace(self.plan, shards=(whole,)))
        layout, wanted = source.layout(0), set(ends)
        pieces = (piece for block in source.blocks(0) for piece in layout.framing.split(block))
        offsets = enumerate(accumulate(map(len, islice(pieces, max(ends)))), 1)
        targets = [whole.start + offset for number, offset in offsets if number in wanted]
        targets += [whole.stop] * (len(targets) < len(wanted))
        cutter, bounds, offset = Cutter(layout, targets, whole.start), [whole.start], whole.start
        for block in source.blocks(0):
            bounds += [offset + cut for cut in cutter.feed(block)]
            offset += len(block)
            if bounds[-1] >= targets[-1]:
                break
        else:
            bounds.append(whole.stop)
        shards = (Shard(whole.input, start, stop, stop - start) for start, stop in pairwise(bounds))
        return replace(self.plan, shards=tuple(shards))

    def output_framing(self, index: int, head: bytes) -> Lines:
        layout = self.layout(index)
        return format_table.framing_of(head) if layout.framing.marker else layout.framing

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        framing = self.layout(index).framing
        yield self._top(index)
        for block in self.blocks(index):
            records, blank = framing.count(block)
            tally.records += records
            tally.blank_lines += blank
            tally.terminated = block.endswith(b"\n")
            yield block

    def batches(self, index: int, size: int) -> Iterator[Batch[list[str]]]:
        records = self.raw_batches(index, size, self.layout(index).framing.is_skipped, True)
        return self.parsed(records, _decoded)

    def table_rows(
        self, index: int, size: int, *, whole_groups: bool = False
    ) -> Iterator[RawBatch]:
        """The rows as bytes. Those with no cell filled, as spreadsheets leave, count as blank."""
        return self.raw_batches(index, size, self.layout(index).is_empty, whole_groups)

    def words(self, index: int) -> Iterator[str]:
        rows = (row for batch in self.table_rows(index, 256) for row in batch.data)
        return (os.fsdecode(row.rstrip(b" ")) for row in rows)

    def records(self, index: int) -> Iterator[tuple[int, bytes]]:
        """Each record as it is stored, with its offset."""
        start = self.plan.shards[index].start
        return cuts.records(self.blocks(index), self.layout(index).framing, start)

    def holds_alignments(self, index: int) -> bool:
        return any(sam.is_record(batch.data[0]) for batch in islice(self.table_rows(index, 1), 1))

    def samples(self) -> list[RawBatch]:
        """The first rows of shards from all over the job, by which columns' types are judged."""
        last = len(self.plan.shards) - 1
        starts = (
            self.table_rows(index, 200) for index in sorted({last * n // 8 for n in range(9)})
        )
        return [batch for rows in starts for batch in islice(rows, 1)] or [first_rows(self, 200)[1]]

    def count_reads(self, index: int) -> int | None:
        framing = self.layout(index).framing
        records = (record for batch in self.table_rows(index, 1000) for record in batch.data)
        if framing.marker:
            return fasta_fastq.count_reads(map(fasta_fastq.title, records))
        if not sam.is_record(first := next(records, b"")):
            return None
        names = (record.partition(b"\t")[0].decode("latin-1") for record in chain([first], records))
        return fasta_fastq.count_reads(names)

    def raw_batches(
        self, index: int, size: int, is_empty: Callable[[bytes], bool], whole_groups: bool
    ) -> Iterator[RawBatch]:
        """A group larger than `size` is a batch of its own."""
        shard, layout = self.plan.shards[index], self.layout(index)
        grouped = whole_groups and layout.group_column is not None
        rows: list[bytes] = []
        offsets: list[int] = []
        ends: list[int] = []
        key, blank, offset = None, 0, shard.start

        def take(count: int) -> RawBatch:
            nonlocal blank
            data, starts = rows[:count], offsets[:count]
            group_ends = [*(end for end in ends if end < count), count] if grouped else None
            del rows[:count], offsets[:count]
            ends[:] = [end - count for end in ends if end > count]
            skipped, blank = blank, 0
            progress = ((offsets[0] if offsets else offset) - shard.start) / shard.weight
            return Batch(
                data, count, progress, lambda n: self.locate(index, starts[n]), group_ends, skipped
            )

        framing, most_bytes = layout.framing, self.batch_bytes or _BATCH_BYTES
        for block in self.blocks(index):
            for record in framing.split(block):
                if record[0] in b" \r\n\xef\t,;" and is_empty(record):
                    blank += 1
                else:
                    if grouped:
                        previous, key = key, layout.key(record)
                        if rows and key != previous:
                            ends.append(len(rows))
                    if len(rows) >= size or (rows and offset - offsets[0] > most_bytes):
                        if not grouped:
                            yield take(len(rows))
                        elif ends:
                            yield take(ends[-1])
                    rows.append(framing.plain(record if offset else record.removeprefix(BOM)))
                    offsets.append(offset)
                offset += len(record)
        if rows:
            yield take(len(rows))

    def _file(self, index: int) -> TextFile:
        return self._files[self.plan.shards[index].input]

    def locate(self, index: int, offset: int) -> str:
        return self._file(index).locate(offset)

    def _top(self, index: int) -> bytes:
        if not (size := self.layout(index).data_start):
            return b""
        with self._file(index).open() as file:
            return file.read(size)

    def blocks(self, index: int) -> Iterator[bytes]:
        """A shard's bytes, in blocks of whole records."""
        shard = self.plan.shards[index]
        with self._file(index).open() as file:
            offset = file.seek(shard.start)
            try:
                for block in blocks(
                    lambda size: file.read(min(size, shard.stop - file.tell())),
                    self.layout(index).framing,
                    1 << 16,
                ):
                    if b"\0" in block:
                        raise FramingError(
                            offset - shard.start + block.index(0),
                            "a zero byte, so the file is damaged or is not text",
                        )
                    offset += len(block)
                    yield block
            except FramingError as error:
                place = self.locate(index, shard.start + error.offset)
                advice = ""
                if str(error) == Csv.unfinished and "format" not in self.plan.options:
                    advice = " If it is, further on, split into a new --job with --format csv."
                raise InputError(f"{place}: {error}.{advice}") from None
        if offset != shard.stop:
            raise InputError(f"{self._file(index)} ends at byte {offset:,}, before its shard does.")


def _decoded(batch: RawBatch) -> list[str]:
    try:
        return [record.decode() for record in batch.data]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{batch.locate(batch.data.index(error.object))}: the text is not UTF-8 "
            f"(byte 0x{error.object[error.start]:02x}). Convert the file, for example "
            "with `iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None
