"""A loaded worker's result that is not plain lines: a series of Arrow streams.

The streams' schemas can differ, as types are inferred batch by batch. Each column's metadata has
its `ColumnMarks`, which tell the merge where its values came from.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpushard.formats import arrow, numpy_types, python_values
from gpushard.formats.arrays import SLAB_BYTES
from gpushard.formats.arrow import Array, Field, NamedArray, NumpyArray, Schema, Table

#: Begins the stored name of a kept column. Only the merge can tell whether its own name is free.
KEPT = "gpushard.kept."
_MARKS = b"gpushard"
_HEADER = b"gpushard.header"
#: In a schema's metadata: a text output should begin with the columns' names.
HEADER_MARK = {_HEADER: b"1"}
_SLAB_BYTES_A_COLUMN = 1 << 12  # so that a wide table is not written a few rows at a time


class ValueSource(StrEnum):
    """Where a column's values came from. That decides what to do if batches differ in type."""

    UNMARKED = "unmarked"  # a command's file, or a result from before format 5
    ARRAY = "array"  # an array, whose dtype and shape its maker chose
    VALUES = "values"  # Python's values or a typed table
    CELLS = "cells"  # text, which is held as numbers only where they are spelled the same
    JSON = "json"  # JSON Lines


@dataclass(frozen=True)
class ColumnMarks:
    source: str = ValueSource.UNMARKED
    is_read: bool = False  # whether it is a typed table's own column, just as it was read
    has_axes: bool = False  # whether its lists are an array's axes, if they all have one shape
    is_verbatim: bool = False  # whether it holds cells of a TSV file, with the file's own quotes
    dtype: str = ""  # see `numpy_types.describe`


def marks_of(field: Field) -> ColumnMarks:
    return _parsed_marks((field.metadata or {}).get(_MARKS, b"{}"))


@lru_cache(256)
def _parsed_marks(saved: bytes) -> ColumnMarks:
    return ColumnMarks(**json.loads(saved))


@lru_cache(256)
def _changed_marks(saved: bytes, **changes: Any) -> bytes:
    return json.dumps(asdict(replace(_parsed_marks(saved), **changes))).encode()


def marked(field: Field, **changes: Any) -> Field:
    """Return the field with those of its `ColumnMarks` changed."""
    metadata = field.metadata or {}
    saved = _changed_marks(metadata.get(_MARKS, b"{}"), **changes)
    return field.with_metadata(metadata | {_MARKS: saved})


def own_metadata(field: Field) -> dict[bytes, bytes]:
    """Return a field's metadata without its marks."""
    return {key: value for key, value in (field.metadata or {}).items() if key != _MARKS}


def column(name: str, array: Array, source: ValueSource, **marks: Any) -> NamedArray:
    return NamedArray(marked(pa.field(name, array.type), source=source, **marks), array)


def array_column(name: str, array: NumpyArray, *convert: python_values.Convert) -> NamedArray:
    """Make a column of an array. It may share the array's memory."""
    dtype = numpy_types.describe(array.dtype)
    source = ValueSource.VALUES if array.dtype.kind == "O" and not dtype else ValueSource.ARRAY
    return column(name, python_values.column_of_array(array, *convert), source, dtype=dtype)


def wants_header(schema: Schema) -> bool:
    """Whether a text output should begin with the columns' names."""
    return _HEADER in (schema.metadata or {})


def with_header(table: Table) -> Table:
    return table.replace_schema_metadata((table.schema.metadata or {}) | HEADER_MARK)


def file_metadata(schema: Schema) -> dict[bytes, bytes]:
    """Return a schema's metadata without the mark of `with_header`."""
    return {key: value for key, value in (schema.metadata or {}).items() if key != _HEADER}


class TableWriter:
    """Gathers small tables into streams of a few MB."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "xb")  # noqa: SIM115
        self._held: list[Table] = []
        self._held_bytes = 0

    def write(self, table: Table) -> None:
        if self._held and not table.schema.equals(self._held[0].schema, check_metadata=True):
            self._flush()
        self._held.append(table)
        self._held_bytes += table.get_total_buffer_size()
        if self._held_bytes > max(SLAB_BYTES, _SLAB_BYTES_A_COLUMN * table.num_columns):
            self._flush()

    def close(self) -> None:
        with self._file:
            self._flush()

    def _flush(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        # Joining loses the rows of tables that have no columns. It fails for dictionaries whose
        # indices are too narrow for all of their values, and those stay apart too.
        if len(held) > 1 and held[0].num_columns:
            with suppress(*arrow.ERRORS):
                held = [pa.concat_tables(held).combine_chunks()]
        for table in held:
            with pa.ipc.new_stream(self._file, table.schema) as stream:
                stream.write_table(table)


def read(path: Path) -> Iterator[Table]:
    with pa.OSFile(str(path)) as file:
        size = file.size()
        while file.tell() < size:
            yield pa.ipc.open_stream(file).read_all()
