"""The file format for a loaded worker's results, unless the results are plain lines.

Such a file is a series of Arrow IPC streams. The schemas of the streams can differ, because types
are inferred for each batch. Each field's metadata holds the column's `ColumnMarks`, which tell the
merge where the column's values came from.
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

#: The prefix under which each column of --keep-columns is stored. The merge chooses the final
#: name, because only the merge can tell whether a result column has the same name.
KEPT_PREFIX = "gpushard.kept."
_MARKS_KEY = b"gpushard"
_HEADER_KEY = b"gpushard.header"
#: Schema metadata that makes a text output begin with the names of the columns.
HEADER_MARK = {_HEADER_KEY: b"1"}
#: A stream is at least this large per column, so a wide table is not written a few rows at a time.
_STREAM_BYTES_PER_COLUMN = 1 << 12


class ValueSource(StrEnum):
    """The origin of a column's values. It decides how batches with different types are merged."""

    #: A file that a command wrote, or a result from before version 5 of the job folder's format.
    UNMARKED = "unmarked"
    #: An array, whose dtype and shape were chosen deliberately.
    ARRAY = "array"
    #: Python values, or a typed table.
    VALUES = "values"
    #: Cells of text, which are stored as numbers only if formatting the numbers restores the text.
    CELLS = "cells"
    #: JSON Lines.
    JSON = "json"


@dataclass(frozen=True)
class ColumnMarks:
    """Facts about a result column that the merge needs, and that the Arrow type does not show."""

    #: A `ValueSource`.
    source: str = ValueSource.UNMARKED
    #: Whether the column was read from a typed input table and passed through unchanged.
    is_read: bool = False
    #: Whether the column's lists are the axes of an array, provided that all have the same shape.
    has_axes: bool = False
    #: Whether the column holds cells of a TSV file that still have that file's quoting.
    is_verbatim: bool = False
    #: The NumPy dtype, as serialised by `numpy_types.describe`.
    dtype: str = ""


def marks_of(field: Field) -> ColumnMarks:
    """Return the marks in a field's metadata, or the default marks if the field has none."""
    metadata = field.metadata or {}
    return _parse_marks(metadata.get(_MARKS_KEY, b"{}"))


@lru_cache(256)
def _parse_marks(saved: bytes) -> ColumnMarks:
    return ColumnMarks(**json.loads(saved))


@lru_cache(256)
def _update_saved_marks(saved: bytes, **changes: Any) -> bytes:
    marks = replace(_parse_marks(saved), **changes)
    return json.dumps(asdict(marks)).encode()


def with_marks(field: Field, **changes: str | bool) -> Field:
    """Return a copy of a field with new values for the given attributes of its `ColumnMarks`."""
    metadata = field.metadata or {}
    saved = _update_saved_marks(metadata.get(_MARKS_KEY, b"{}"), **changes)
    return field.with_metadata(metadata | {_MARKS_KEY: saved})


def metadata_without_marks(field: Field) -> dict[bytes, bytes]:
    """Return a field's metadata without the marks."""
    return {key: value for key, value in (field.metadata or {}).items() if key != _MARKS_KEY}


def build_column(name: str, array: Array, source: ValueSource, **marks: str | bool) -> NamedArray:
    """Build a result column from an Arrow array. `marks` are further `ColumnMarks` attributes."""
    field = with_marks(pa.field(name, array.type), source=source, **marks)
    return NamedArray(field, array)


def build_array_column(name: str, array: NumpyArray, *convert: python_values.Convert) -> NamedArray:
    """Build a result column from a NumPy array, whose memory the column may share.

    `convert` is at most one function, which converts the items in an array of objects.
    """
    dtype_description = numpy_types.describe(array.dtype)
    holds_python_values = array.dtype.kind == "O" and not dtype_description
    source = ValueSource.VALUES if holds_python_values else ValueSource.ARRAY
    values = python_values.column_from_array(array, *convert)
    return build_column(name, values, source, dtype=dtype_description)


def wants_header(schema: Schema) -> bool:
    """Return whether a text output should begin with the names of the columns."""
    return _HEADER_KEY in (schema.metadata or {})


def with_header(table: Table) -> Table:
    """Mark a table so that a text output begins with the names of the columns."""
    return table.replace_schema_metadata((table.schema.metadata or {}) | HEADER_MARK)


def file_metadata(schema: Schema) -> dict[bytes, bytes]:
    """Return a schema's metadata without `HEADER_MARK`."""
    return {key: value for key, value in (schema.metadata or {}).items() if key != _HEADER_KEY}


class TableWriter:
    """A writer of one result file, which collects small tables into streams of a few MB."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "xb")  # noqa: SIM115
        self._pending: list[Table] = []
        self._pending_bytes = 0

    def write(self, table: Table) -> None:
        """Append a table. A change of schema starts a new stream."""
        if self._pending and not table.schema.equals(self._pending[0].schema, check_metadata=True):
            self._flush()
        self._pending.append(table)
        self._pending_bytes += table.get_total_buffer_size()
        if self._pending_bytes > max(SLAB_BYTES, _STREAM_BYTES_PER_COLUMN * table.num_columns):
            self._flush()

    def close(self) -> None:
        """Write the remaining tables, and close the file."""
        with self._file:
            self._flush()

    def _flush(self) -> None:
        tables = self._pending
        self._pending = []
        self._pending_bytes = 0
        # Tables without columns are written separately, because joining would lose their rows.
        if len(tables) > 1 and tables[0].num_columns:
            # Joining fails if a dictionary's index type is too narrow for all the values. Such
            # tables are written separately too.
            with suppress(*arrow.CONVERSION_ERRORS):
                tables = [pa.concat_tables(tables).combine_chunks()]
        for table in tables:
            with pa.ipc.new_stream(self._file, table.schema) as stream:
                stream.write_table(table)


def read(path: Path) -> Iterator[Table]:
    """Yield one table for each stream in a result file."""
    with pa.OSFile(str(path)) as file:
        size = file.size()
        while file.tell() < size:
            yield pa.ipc.open_stream(file).read_all()
