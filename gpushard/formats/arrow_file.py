"""Read and write Arrow IPC files, also known as Feather. This implements `protocols.TableFormat`.

A group of rows is one record batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import reading
from gpushard.base.remote import files
from gpushard.base.remote.files import File
from gpushard.formats import arrow_layout, arrow_stream
from gpushard.formats.arrow import Array, DataType, Field, Schema, Table
from gpushard.formats.arrow_layout import BATCH, IpcMessage
from gpushard.formats.protocols import TableIndex


def build_index(file: File) -> TableIndex:
    """Return the message of each batch. This takes one read for each batch."""

    def read_batch_message(offset: int) -> IpcMessage:
        with files.open_file(file) as stream:
            message = arrow_layout.read_message(stream, offset)
        if message is None or message.kind != BATCH:
            raise ValueError(f"there is no batch at byte {offset:,}")
        return message

    with reading(file):
        with files.open_file(file) as stream:
            offsets = arrow_layout.batch_offsets(stream, files.size_of(file))
        is_remote = not isinstance(file, Path)
        return list(files.map_files(read_batch_message, offsets, are_remote=is_remote))


def describe(file: File, index: TableIndex | None = None) -> tuple[Schema, list[tuple[int, int]]]:
    """Return the file's schema, and the numbers of rows and bytes in each batch."""
    messages = [IpcMessage(*fields) for fields in index or build_index(file)]
    with reading(file), files.open_file(file) as stream:
        return _open(stream).schema, arrow_stream.batch_sizes(messages)


def read(
    file: File,
    groups: Sequence[int] | None,
    columns: Sequence[str] | None,
    index: TableIndex | None = None,
) -> Iterator[Table]:
    """Yield the selected batches and columns as tables of a few MB. None selects all."""
    order = []
    if index and groups is not None:
        batches = (IpcMessage(*index[number]) for number in groups)
        order = [[range(batch.start, batch.stop)] for batch in batches]
    with reading(file), files.open_file(file, order) as stream:
        reader = _open(stream)
        for number in range(reader.num_record_batches) if groups is None else groups:
            yield from arrow_stream.checked_slices(reader.get_batch(number), columns)


def _open(stream: object) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))


def can_hold(field: Field) -> bool:
    """Return whether a file can store a column. It cannot if a dictionary is nested in the type."""
    return not any(map(_has_dictionary, _nested_types(field.type)))


def _nested_types(data_type: DataType) -> list[DataType]:
    return [data_type.field(number).type for number in range(data_type.num_fields)]


def _has_dictionary(data_type: DataType) -> bool:
    return pa.types.is_dictionary(data_type) or any(map(_has_dictionary, _nested_types(data_type)))


def write(path: Path, schema: Schema, tables: Iterable[Table]) -> None:
    """Write the tables as one file.

    A file has a single dictionary for each column of categories. So each table is recoded with a
    dictionary that only ever grows, and the file stores the additions.
    """
    dictionaries = {
        field.name: pa.nulls(0, field.type.value_type)
        for field in schema
        if pa.types.is_dictionary(field.type)
    }
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    waiting: list[pa.RecordBatch] = []
    with open(path, "wb") as file, pa.ipc.new_file(file, schema, options=options) as writer:
        for table in tables:
            for batch in table.to_batches():
                waiting.append(batch)
                for name in dictionaries:
                    dictionaries[name] = _extended(dictionaries[name], batch[name].dictionary)
                # pyarrow cannot add to an empty dictionary, so wait until each has a value.
                if all(map(len, dictionaries.values())):
                    for ready in waiting:
                        writer.write_batch(_recoded(ready, dictionaries))
                    waiting.clear()
        for ready in waiting:
            writer.write_batch(_recoded(ready, dictionaries))


def _extended(dictionary: Array, values: Array) -> Array:
    new_values = pc.unique(values.filter(pc.invert(pc.is_in(values, dictionary))))
    return pa.concat_arrays([dictionary, new_values]) if len(new_values) else dictionary


def _recoded(batch: pa.RecordBatch, dictionaries: dict[str, Array]) -> pa.RecordBatch:
    """Return a batch whose columns of categories use these dictionaries."""
    columns = []
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if field.name in dictionaries:
            dictionary = dictionaries[field.name]
            indices = pc.index_in(column.dictionary, dictionary).take(column.indices)
            indices = indices.cast(field.type.index_type)
            column = pa.DictionaryArray.from_arrays(indices, dictionary, ordered=field.type.ordered)
        columns.append(column)
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)
