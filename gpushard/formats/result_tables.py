"""A resident worker's result that is a table with nulls, lists or other things that HDF5 lacks.

It is a series of Arrow streams. Their schemas can differ, as types are inferred batch by batch.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpushard.base import UsageError
from gpushard.formats import arrow
from gpushard.formats.arrays import SLAB_BYTES, row_bytes
from gpushard.formats.kinds import Format

_HEADER = b"gpushard.header"


class TableWriter:
    def __init__(self, path: Path) -> None:
        self._file = open(path, "xb")  # noqa: SIM115
        self._held: list[Any] = []
        self._held_bytes = 0
        self._header = False

    def write(self, table: Any, *, header: bool) -> None:
        """`header` says whether a text output should begin with the columns' names."""
        if self._held and (table.schema != self._held[0].schema or self._held_bytes > SLAB_BYTES):
            self._flush()
        self._held.append(table)
        self._held_bytes += table.get_total_buffer_size()
        self._header = self._header or header

    def close(self) -> None:
        with self._file:
            self._flush()

    def _flush(self) -> None:
        joinable = self._held and self._held[0].num_columns  # or joining would lose the rows
        for table in [pa.concat_tables(self._held).combine_chunks()] if joinable else self._held:
            marked = table.schema.with_metadata({_HEADER: b"1"} if self._header else {})
            with pa.ipc.new_stream(self._file, marked) as stream:
                stream.write_table(table)
        self._held, self._held_bytes = [], 0


def tables(path: Path) -> Iterator[Any]:
    with pa.OSFile(str(path)) as file:
        size = file.size()
        while file.tell() < size:
            yield pa.ipc.open_stream(file).read_all()


def of_arrays(path: Path, format: Format | None) -> Iterator[Any]:
    """A result that holds arrays, as tables."""
    from gpushard.formats import result_arrays

    header = not format and result_arrays.says(path, result_arrays.HEADER)
    with result_arrays.opened(path, format) as found:
        arrays = {name: array for name, array in found.items() if array.shape}
        if len(lengths := {array.shape[0] for array in arrays.values()}) > 1:
            raise UsageError(
                "The datasets differ in length, so they form no table. Merge into .h5."
            )
        step = max(1, SLAB_BYTES // (sum(map(row_bytes, arrays.values())) or 1))
        for start in range(0, max(lengths, default=0), step):
            table = arrow.table_of(
                {n: array[start : start + step] for n, array in arrays.items()}, 0
            )
            yield table.replace_schema_metadata({_HEADER: b"1"} if header else None)


def wants_header(schema: Any) -> bool:
    return _HEADER in (schema.metadata or {})


def without_mark(schema: Any) -> Any:
    kept = {key: value for key, value in (schema.metadata or {}).items() if key != _HEADER}
    return schema.with_metadata(kept) if kept else schema.remove_metadata()


def with_header(schema: Any) -> Any:
    return schema.with_metadata({**(schema.metadata or {}), _HEADER: b"1"})
