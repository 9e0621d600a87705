"""Read and write Arrow IPC streams. This module implements `protocols.TableFormat`.

A group of rows is one record batch.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from gpushard.base import reading, storage
from gpushard.base.block_stream import BlockStream
from gpushard.base.remote import files
from gpushard.base.remote.files import File
from gpushard.formats import arrow_layout
from gpushard.formats.arrow import Field, Schema, Table
from gpushard.formats.arrow_layout import BATCH, IpcMessage
from gpushard.formats.protocols import TableIndex

#: A batch is passed on in slices of about this size, because one batch may be a whole file.
_SLICE_BYTES = 1 << 22


def build_index(file: File) -> TableIndex:
    """Return the stream's messages. This takes one read for each batch."""
    with reading(file), files.open_file(file) as stream:
        return list(arrow_layout.stream_messages(stream, files.size_of(file)))


def describe(file: File, index: TableIndex | None = None) -> tuple[Schema, list[tuple[int, int]]]:
    """Return the stream's schema, and the numbers of rows and bytes in each batch."""
    messages = [IpcMessage(*fields) for fields in index or build_index(file)]
    with reading(file), files.open_file(file) as stream:
        schema = pa.ipc.read_schema(pa.py_buffer(stream.read(messages[0].stop)))
    return schema, batch_sizes(messages)


def batch_sizes(messages: Iterable[IpcMessage]) -> list[tuple[int, int]]:
    """Return the numbers of rows and bytes in each batch among the messages."""
    batches = (message for message in messages if message.kind == BATCH)
    return [(batch.rows, batch.stop - batch.start) for batch in batches]


def read(
    file: File,
    groups: Sequence[int] | None,
    columns: Sequence[str] | None,
    index: TableIndex | None = None,
) -> Iterator[Table]:
    """Yield the selected batches and columns as tables of a few MB. None selects all."""
    messages = [IpcMessage(*fields) for fields in index or build_index(file)]
    if groups is not None:
        messages = _needed_for(messages, groups)
    ranges = [range(message.start, message.stop) for message in messages]
    with (
        reading(file),
        files.open_file(file, [[byte_range] for byte_range in ranges]) as stream,
        closing(io.BufferedReader(BlockStream(storage.read_ranges(stream, ranges)))) as selected,
    ):
        for batch in pa.ipc.open_stream(selected):
            yield from checked_slices(batch, columns)


def _needed_for(messages: Sequence[IpcMessage], groups: Sequence[int]) -> list[IpcMessage]:
    """Return the selected batches, with the schema and every dictionary that precedes them."""
    batches = [message for message in messages if message.kind == BATCH]
    selected = {batches[number] for number in groups}
    end = max((batch.stop for batch in selected), default=messages[0].stop)
    return [
        message
        for message in messages
        if message in selected or (message.kind != BATCH and message.stop <= end)
    ]


def checked_slices(batch: pa.RecordBatch, columns: Sequence[str] | None) -> Iterator[Table]:
    """Yield a batch's selected columns in slices. Raise an error if their offsets are damaged."""
    if columns is not None:
        batch = batch.select(columns)
    batch.validate(full=True)
    rows = max(1, _SLICE_BYTES * len(batch) // (batch.get_total_buffer_size() or 1))
    for start in range(0, len(batch), rows):
        yield pa.Table.from_batches([batch.slice(start, rows)])


def can_hold(field: Field) -> bool:
    """Return True, because a stream can store every type of Arrow."""
    return True


def write(path: Path, schema: Schema, tables: Iterable[Table]) -> None:
    """Write the tables as one stream."""
    with open(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)
