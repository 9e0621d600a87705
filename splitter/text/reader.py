"""Read the shards of a plan for text."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice, pairwise

from gpushard.base import InputError
from gpushard.base.storage import PIPE
from gpushard.formats import fasta_fastq, format_table, sam
from gpushard.formats.text import BOM, Csv, FramingError, Lines, record_blocks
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

#: The limit on a batch's size if `batch_bytes` is not set.
_MAX_BATCH_BYTES = 1 << 28
_FIRST_READ_BYTES = 1 << 16
#: An empty row begins with white space, a byte order mark or a delimiter. Testing the first byte
#: avoids a function call for nearly every record.
_EMPTY_ROW_FIRST_BYTES = b" \r\n\xef\t,;"
#: The batch size for callers that only iterate over the rows.
_ROWS_AT_ONCE = 256
#: To infer the columns' types, this many rows are read from each of up to `_PROBED_SHARDS` shards.
PROBED_ROWS = 200
_PROBED_SHARDS = 9


class TextReader(Source):
    """A reader for text inputs. A command gets each shard as a stream, after the file's header."""

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        details = plan.details_as(TextDetails)
        self._layouts = details.layouts
        self._files = [TextFile.of(entry) for entry in plan.inputs]
        for key, (copy_name, size) in details.packs.items():
            number = int(key)
            self._files[number] = TextFile(plan.inputs[number].path, size, job.prepared(copy_name))

    def name(self, index: int) -> str:
        file = self._file(index)
        format = format_table.find_by_name(self.layout(index).format)
        if format and file.origin == PIPE:
            return file.plain_name + format.suffixes[0]
        return file.plain_name

    def layout(self, index: int) -> Layout:
        """Return the layout of the shard's file."""
        return self._layouts[self.plan.shards[index].input]

    def locate(self, index: int, offset: int) -> str:
        """Describe, for a message, an offset in the shard's file."""
        return self._file(index).locate(offset)

    def preamble(self, index: int) -> tuple[bytes, bool]:
        layout = self.layout(index)
        return self._text_before_records(index)[: layout.header_start], layout.has_header

    def has_header_or_schema(self, index: int) -> bool:
        return self.layout(index).data_start > 0

    def plan_subset(self, ends: Sequence[int], input_number: int | None = None) -> Plan:
        whole_input = self._whole_input(input_number)
        source = TextReader(self.job, replace(self.plan, shards=(whole_input,)))
        targets = source._offsets_after(ends)
        cutter = Cutter(source.layout(0), targets, whole_input.start)
        bounds = [whole_input.start]
        offset = whole_input.start
        for block in source.blocks(0):
            bounds += [offset + cut for cut in cutter.feed(block)]
            offset += len(block)
            if bounds[-1] >= targets[-1]:
                break
        else:
            bounds.append(whole_input.stop)
        shards = tuple(
            Shard(whole_input.input, start, stop, stop - start) for start, stop in pairwise(bounds)
        )
        return replace(self.plan, shards=shards)

    def count_records(self, index: int) -> int:
        framing = self.layout(index).framing
        return sum(framing.count(block)[0] for block in self.blocks(index))

    def _offsets_after(self, record_counts: Sequence[int]) -> list[int]:
        """Return the offset after the first shard's Nth record, for each N in `record_counts`.

        Blank lines count as records here. If any numbers exceed the shard's length, they share one
        final offset, which is the end of the shard.
        """
        shard = self.plan.shards[0]
        counts = set(record_counts)
        records = chain.from_iterable(map(self.layout(0).framing.split, self.blocks(0)))
        running_sizes = accumulate(map(len, islice(records, max(counts))))
        offsets = [
            shard.start + size for count, size in enumerate(running_sizes, 1) if count in counts
        ]
        if len(offsets) < len(counts):
            offsets.append(shard.stop)
        return offsets

    def output_framing(self, index: int, head: bytes) -> Lines:
        layout = self.layout(index)
        return (
            format_table.sequence_output_framing(head) if layout.framing.marker else layout.framing
        )

    def stream(self, index: int, tally: InputCounts) -> Iterator[bytes]:
        framing = self.layout(index).framing
        yield self._text_before_records(index)
        for block in self.blocks(index):
            record_count, blank_count = framing.count(block)
            tally.records += record_count
            tally.blank_lines += blank_count
            tally.terminated = block.endswith(b"\n")
            yield block

    def batches(self, index: int, size: int) -> Iterator[Batch[list[str]]]:
        is_skipped = self.layout(index).framing.is_skipped
        return self.parsed(self._raw_batches(index, size, is_skipped, whole_groups=True), _decode)

    def table_rows(
        self, index: int, size: int, *, whole_groups: bool = False
    ) -> Iterator[RawBatch]:
        """Yield the rows as bytes. Spreadsheets leave rows of empty cells, which count as blank."""
        is_skipped = self.layout(index).is_empty
        return self._raw_batches(index, size, is_skipped, whole_groups=whole_groups)

    def pieces(self, index: int, piece_bytes: int) -> Iterator[tuple["TextReader", float]]:
        shard = self.plan.shards[index]
        for start, stop in pairwise(chain([shard.start], self._piece_ends(index, piece_bytes))):
            piece = copy.copy(self)
            piece.plan = replace(self.plan, shards=(Shard(shard.input, start, stop, stop - start),))
            yield piece, (stop - shard.start) / (shard.stop - shard.start)

    def _piece_ends(self, index: int, piece_bytes: int) -> Iterator[int]:
        shard = self.plan.shards[index]
        offset = shard.start
        if self.layout(index).framing.multiline:  # Only reading can show where a record ends.
            for block in self.blocks(index):
                offset += len(block)
                yield offset
            return
        with self._file(index).open() as file:
            for target in range(shard.start + piece_bytes, shard.stop, piece_bytes):
                file.seek(target)
                # If the line is very long, the piece simply goes on to the next target.
                line_end = file.read(min(piece_bytes, _FIRST_READ_BYTES)).find(b"\n")
                if line_end >= 0 and target + line_end + 1 < shard.stop:
                    yield target + line_end + 1
        yield shard.stop

    def record_arguments(self, index: int) -> Iterator[str]:
        return (os.fsdecode(row.rstrip(b" ")) for row in self._rows(index))

    def records(self, index: int) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the stored bytes of each record, including the line end."""
        start = self.plan.shards[index].start
        return cuts.records_with_offsets(self.blocks(index), self.layout(index).framing, start)

    def holds_alignments(self, index: int) -> bool:
        first_batch = next(self.table_rows(index, 1), None)
        return first_batch is not None and sam.is_record(first_batch.data[0])

    def probe_rows(self) -> list[RawBatch]:
        """Return the first rows of shards from all over the dataset, to infer column types from."""
        last_shard = len(self.plan.shards) - 1
        indices = {last_shard * step // (_PROBED_SHARDS - 1) for step in range(_PROBED_SHARDS)}
        batches: list[RawBatch] = []
        for index in sorted(indices):
            batches += islice(self.table_rows(index, PROBED_ROWS), 1)
        if not batches:  # The probed shards hold only empty rows.
            _, first_batch = first_rows(self, PROBED_ROWS)
            batches.append(first_batch)
        return batches

    def count_reads(self, index: int) -> int | None:
        rows = self._rows(index)
        if self.layout(index).framing.marker:
            return fasta_fastq.count_reads(map(fasta_fastq.record_id, rows))
        first_row = next(rows, b"")
        if not sam.is_record(first_row):
            return None
        names = (row.partition(b"\t")[0].decode("latin-1") for row in chain([first_row], rows))
        return fasta_fastq.count_reads(names)

    def blocks(self, index: int) -> Iterator[bytes]:
        """Yield the shard's bytes in blocks of whole records. Raise InputError for damaged text."""
        shard = self.plan.shards[index]
        with self._file(index).open(range(shard.start, shard.stop)) as file:

            def read_within_shard(size: int) -> bytes:
                return file.read(min(size, shard.stop - file.tell()))

            offset = file.seek(shard.start)
            framing = self.layout(index).framing
            try:
                for block in record_blocks(read_within_shard, framing, _FIRST_READ_BYTES):
                    if b"\0" in block:
                        raise FramingError(
                            offset - shard.start + block.index(b"\0"),
                            "there is a zero byte, so the file is damaged or is not text",
                        )
                    offset += len(block)
                    yield block
            except FramingError as error:
                place = self.locate(index, shard.start + error.offset)
                advice = ""
                if str(error) == Csv.unfinished and "format" not in self.plan.options:
                    advice = (
                        " If the cell is closed later on, split into a new --job with --format csv."
                    )
                raise InputError(f"{place}: {error}.{advice}") from None
        if offset != shard.stop:
            raise InputError(f"{self._file(index)} ends at byte {offset:,}, before its shard does.")

    def _rows(self, index: int) -> Iterator[bytes]:
        return chain.from_iterable(batch.data for batch in self.table_rows(index, _ROWS_AT_ONCE))

    def _raw_batches(
        self, index: int, size: int, is_skipped: Callable[[bytes], bool], *, whole_groups: bool
    ) -> Iterator[RawBatch]:
        """Yield the shard's records as bytes without line ends, up to `size` at a time.

        Lines for which `is_skipped` returns True are counted as blank. With `whole_groups`, a batch
        ends only between --group-by groups, so a group larger than `size` is a batch by itself.
        """
        shard = self.plan.shards[index]
        layout = self.layout(index)
        framing = layout.framing
        max_bytes = self.batch_bytes or _MAX_BATCH_BYTES
        has_groups = whole_groups and layout.group_column is not None
        # The rows that have been read but not yet yielded, and the offset of each in the file.
        rows: list[bytes] = []
        row_offsets: list[int] = []
        # The positions in `rows` at which a group ends.
        group_ends: list[int] = []
        previous_key = None
        blank_lines = 0
        offset = shard.start

        def take_batch(count: int) -> RawBatch:
            """Remove the first `count` pending rows, and return them as a batch."""
            nonlocal blank_lines
            batch_offsets = row_offsets[:count]
            batch_group_ends = None
            if has_groups:
                batch_group_ends = [end for end in group_ends if end < count] + [count]
            next_offset = row_offsets[count] if count < len(row_offsets) else offset
            batch = Batch(
                rows[:count],
                count,
                progress=(next_offset - shard.start) / shard.weight,
                locate=lambda position: self.locate(index, batch_offsets[position]),
                group_ends=batch_group_ends,
                blank_lines=blank_lines,
            )
            del rows[:count], row_offsets[:count]
            group_ends[:] = [end - count for end in group_ends if end > count]
            blank_lines = 0
            return batch

        for record in chain.from_iterable(map(framing.split, self.blocks(index))):
            if record[0] in _EMPTY_ROW_FIRST_BYTES and is_skipped(record):
                blank_lines += 1
                offset += len(record)
                continue
            if has_groups:
                key = layout.group_key(record)
                if rows and key != previous_key:
                    group_ends.append(len(rows))
                previous_key = key
            if len(rows) >= size or (rows and offset - row_offsets[0] > max_bytes):
                if not has_groups:
                    yield take_batch(len(rows))
                elif group_ends:
                    yield take_batch(group_ends[-1])
            rows.append(framing.strip_record(record.removeprefix(BOM) if offset == 0 else record))
            row_offsets.append(offset)
            offset += len(record)
        if rows:
            yield take_batch(len(rows))

    def _file(self, index: int) -> TextFile:
        return self._files[self.plan.shards[index].input]

    def _text_before_records(self, index: int) -> bytes:
        """Return the comments and the header at the top of the shard's file."""
        size = self.layout(index).data_start
        if not size:
            return b""
        with self._file(index).open(range(size)) as file:
            return file.read(size)


def _decode(batch: RawBatch) -> list[str]:
    try:
        return [record.decode() for record in batch.data]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{batch.locate(batch.data.index(error.object))}: the text is not UTF-8 "
            f"(byte 0x{error.object[error.start]:02x}). Convert the file, for example "
            "with `iconv -f WINDOWS-1252 -t UTF-8`."
        ) from None
