"""Text files: shards are byte ranges that begin and end between records."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

from gpushard import console, inputs
from gpushard.errors import InputError
from gpushard.framing import (
    BLOCK,
    BOM,
    Csv,
    FramingError,
    Lines,
    blocks,
    is_blank,
    without_line_end,
)
from gpushard.job import Job
from gpushard.plan import Plan, Shard
from gpushard.splitter import cuts
from gpushard.splitter.layout import HEAD_BYTES, Layout, detect
from gpushard.splitter.options import SplitOptions, apportion
from gpushard.splitter.source import Batch, Source, Tally

_COUNT_LINES_UP_TO = 1 << 29
_BATCH_BYTES = 1 << 28


def make_plan(job: Job, paths: list[Path], options: SplitOptions) -> Plan:
    entries = [inputs.fingerprint(job, path) for path in paths]
    sizes = [entry.size for entry in entries]
    counts = apportion(options.shard_count(sum(sizes)), sizes)
    layouts, shards = [], []
    for number, (path, size, count) in enumerate(zip(paths, sizes, counts, strict=True)):
        layout, bounds = _cut(path, size, count, options)
        layouts.append(layout)
        shards += [Shard(number, start, stop, stop - start) for start, stop in pairwise(bounds)]
    for path, layout in zip(paths, layouts, strict=True):
        if layout.has_header != layouts[0].has_header or (
            layout.has_header and layout.names != layouts[0].names
        ):
            raise InputError(
                f"{path} and {paths[0]} cannot form one dataset: their headers differ "
                f"({_header(layout)}, against {_header(layouts[0])})."
            )
    console.say(f"Read as {layouts[0].format}, with {_header(layouts[0])}.")
    details = {"layouts": [asdict(layout) for layout in layouts]}
    return Plan("text", "bytes", tuple(entries), options.given(), details, tuple(shards))


def _cut(path: Path, size: int, count: int, options: SplitOptions) -> tuple[Layout, list[int]]:
    with open(path, "rb", buffering=0) as file:
        head = file.read(HEAD_BYTES)
        # Comments or a header can be long: look until some rows have been seen.
        while len(head) < min(size, 1 << 26) and b"\0" not in head and _rows(head) < 3:
            head += file.read(3 * len(head))
        layout = detect(head, str(path), options, whole=len(head) == size)
        if len(head) == size and not head[layout.data_start :].strip():
            raise InputError(f"{path} is empty: it holds a header and no records.")
        try:
            return layout, cuts.find(
                file, layout, size, count, read_through=options.format == "csv"
            )
        except FramingError as error:
            raise InputError(f"{locate(path, error.offset)}: {error}.") from None


def _rows(head: bytes) -> int:
    return head.count(b"\n") - head.count(b"\n#")


def _header(layout: Layout) -> str:
    if layout.has_header:
        text = f"the header {console.excerpt(', '.join(layout.names))}"
    else:
        text = "no header"
    return text + (" below leading comment or title lines" if layout.header_start else "")


def locate(path: Path, offset: int) -> str:
    """A place in a file; with its line number, unless counting up to it would take long."""
    if offset > _COUNT_LINES_UP_TO:
        return f"{path}, byte {offset:,}"
    with open(path, "rb", buffering=0) as file:
        lines = sum(
            os.pread(file.fileno(), min(BLOCK, offset - at), at).count(b"\n")
            for at in range(0, offset, BLOCK)
        )
    return f"{path}, line {lines + 1:,} (byte {offset:,})"


class TextSource(Source):
    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__(job, plan)
        self._layouts = [Layout(**layout) for layout in plan.details["layouts"]]
        self.multiline = any(layout.format not in ("lines", "tsv") for layout in self._layouts)

    def layout(self, index: int) -> Layout:
        return self._layouts[self.plan.shards[index].input]

    def preamble(self, index: int) -> tuple[bytes, bool]:
        layout = self.layout(index)
        return self._top(index)[: layout.header_start], layout.has_header

    def output_framing(self, index: int, head: bytes) -> Lines:
        return self.layout(index).framing

    def stream(self, index: int, tally: Tally) -> Iterator[bytes]:
        framing = self.layout(index).framing
        yield self._top(index)
        for block in self._blocks(index):
            records, blank = framing.count(block)
            tally.records += records
            tally.blank_lines += blank
            tally.terminated = block.endswith(b"\n")
            yield block

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        for batch in self.raw_batches(index, size, whole_groups=True):
            try:
                batch.data[:] = [record.decode() for record in batch.data]
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{batch.locate(batch.data.index(error.object))}: the text is not UTF-8 "
                    f"(byte 0x{error.object[error.start]:02x}). Convert the file, for example "
                    "with `iconv -f WINDOWS-1252 -t UTF-8`."
                ) from None
            yield batch

    def raw_batches(self, index: int, size: int, *, whole_groups: bool) -> Iterator[Batch]:
        """Batches of undecoded records. A group larger than `size` is a batch of its own."""
        shard, layout = self.plan.shards[index], self.layout(index)
        grouped = whole_groups and layout.group_column is not None
        rows: list[bytes] = []
        offsets: list[int] = []
        ends: list[int] = []
        key, blank, offset = None, 0, shard.start

        def take(count: int) -> Batch:
            nonlocal blank
            data, starts = rows[:count], offsets[:count]
            group_ends = [*(end for end in ends if end < count), count] if grouped else None
            del rows[:count], offsets[:count]
            ends[:] = [end - count for end in ends if end > count]
            skipped, blank = blank, 0
            progress = ((offsets[0] if offsets else offset) - shard.start) / shard.weight
            return Batch(
                data, count, progress, lambda n: self._locate(index, starts[n]), group_ends, skipped
            )

        for block in self._blocks(index):
            for record in layout.framing.split(block):
                if record[0] in b" \r\n\xef" and is_blank(record):
                    blank += 1
                else:
                    if grouped:
                        previous, key = key, layout.key(record)
                        if rows and key != previous:
                            ends.append(len(rows))
                    if len(rows) >= size or (rows and offset - offsets[0] > _BATCH_BYTES):
                        if not grouped:
                            yield take(len(rows))
                        elif ends:
                            yield take(ends[-1])
                    rows.append(without_line_end(record if offset else record.removeprefix(BOM)))
                    offsets.append(offset)
                offset += len(record)
        if rows:
            yield take(len(rows))

    def _path(self, index: int) -> Path:
        return Path(self.plan.inputs[self.plan.shards[index].input].path)

    def _locate(self, index: int, offset: int) -> str:
        return locate(self._path(index), offset)

    def _top(self, index: int) -> bytes:
        if not (size := self.layout(index).data_start):
            return b""
        with open(self._path(index), "rb") as file:
            return file.read(size)

    def _blocks(self, index: int) -> Iterator[bytes]:
        shard = self.plan.shards[index]
        with open(self._path(index), "rb", buffering=0) as file:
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
                place = self._locate(index, shard.start + error.offset)
                advice = ""
                if str(error) == Csv.unfinished and self.plan.options.get("format") != "csv":
                    advice = " If it is, further on, split into a new --job with --format csv."
                raise InputError(f"{place}: {error}.{advice}") from None
        if offset != shard.stop:
            raise InputError(f"{self._path(index)} ends at byte {offset:,}, before its shard does.")
