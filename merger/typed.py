"""Write Arrow tables of one schema as Parquet, JSON Lines, CSV, TSV, HDF5 or .npy."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import UsageError
from gpushard.formats import arrow, result_tables
from gpushard.formats.arrays import Column, Slab
from gpushard.formats.kinds import Format
from gpushard.merger import delimited, row_numbers
from gpushard.merger.results import Merge

_ROWS_AT_ONCE = 4096


def prepare(
    merge: Merge, schema: Any, tables: Iterable[Any], format: Format
) -> Iterator[bytes] | Callable[[], None]:
    schema, tables = row_numbers.on_tables(merge, schema, tables)
    if format.table:
        plain = result_tables.without_mark(schema)
        tables = (table.replace_schema_metadata(plain.metadata) for table in tables)
        return partial(format.table().write, merge.draft, plain, tables)
    if format.arrays:
        from gpushard.merger import arrays

        count = sum(result.receipt.records_out for result in merge.results)
        columns = {field.name: _as_array(field, count) for field in schema}
        return arrays.writer(merge, columns, _slabs(tables, columns), None, format)
    pieces = (
        table.slice(at, _ROWS_AT_ONCE)
        for table in tables
        for at in range(0, len(table), _ROWS_AT_ONCE)
    )
    if format.json_rows:
        return map(_json_lines, pieces)
    return _delimited(schema, pieces, format.delimiter.encode())


def _axes(kind: Any) -> tuple[tuple[int, ...], Any]:
    """The sizes of a column's lists, as far as they are fixed, and the type within them."""
    shape = []
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return tuple(shape), kind.value_type if pa.types.is_dictionary(kind) else kind


def _flat(column: Any) -> Any:
    """The values of a column's lists of fixed size. A list that is null counts as so many nulls."""
    column = arrow.whole(column)
    while pa.types.is_fixed_size_list(column.type):
        if column.null_count:
            column = column.fill_null(pa.scalar([None] * column.type.list_size, column.type))
        column = column.flatten()
    return arrow.whole(column)


def _as_array(field: Any, count: int) -> Column:
    import h5py

    shape, kind = _axes(field.type)
    if arrow.is_number(kind):
        return Column(np.dtype(kind.to_pandas_dtype()), (count, *shape))
    if arrow.is_text(kind) or pa.types.is_binary(kind):
        return Column(h5py.string_dtype(), (count, *shape))
    if arrow.is_list(kind) and arrow.is_number(kind.value_type) and not shape:
        return Column(h5py.vlen_dtype(np.dtype(kind.value_type.to_pandas_dtype())), (count,))
    raise _no_array(f"{field.name} is {field.type}")


def _slabs(tables: Iterable[Any], columns: dict[str, Column]) -> Iterator[Slab]:
    for table in tables:
        for name, column in columns.items():
            flat = _flat(table[name])
            if flat.null_count or (arrow.is_list(flat.type) and flat.flatten().null_count):
                raise _no_array(f"{name} has missing values")
            is_text = arrow.is_text(flat.type) or pa.types.is_binary(flat.type)
            if is_text and pc.match_substring(flat.cast(pa.binary()), "\0").true_count:
                raise _no_array(f"{name} has text with zero bytes")
            rows = flat.to_numpy(zero_copy_only=False)
            yield name, rows.reshape(len(table), *column.shape[1:])


def _no_array(what: str) -> UsageError:
    return UsageError(
        f"The result {what}, which an array cannot hold. The results are kept: merge them into "
        ".parquet, .jsonl or .tsv."
    )


def _delimited(schema: Any, tables: Iterable[Any], delimiter: bytes) -> Iterator[bytes]:
    if result_tables.wants_header(schema):
        yield delimited.header({f.name: math.prod(_axes(f.type)[0]) for f in schema}, delimiter)
    for table in tables:
        columns = [
            delimited.of_array(_printable(column).reshape(len(table), -1), delimiter)
            for column in table.columns
        ]
        yield delimited.lines(columns or [[b""] * len(table)], delimiter)


def _printable(column: Any) -> Any:
    """Numbers and text as they are, a list of numbers with commas, and what is nested as JSON."""
    flat = _flat(column)
    if arrow.is_number(flat.type) or arrow.is_text(flat.type):
        return arrow.to_numpy(flat)
    are_numbers = arrow.is_list(flat.type) and arrow.is_number(flat.type.value_type)

    def word(value: Any) -> str | bytes | None:
        if value is None or isinstance(value, str | bytes):
            return value
        if are_numbers:
            return ",".join("" if item is None else str(item) for item in value)
        nested = isinstance(value, list | dict)
        return json.dumps(value, ensure_ascii=False, default=_json_text) if nested else str(value)

    return np.fromiter(map(word, _python(flat)), object, len(flat))


def _python(column: Any) -> list[Any]:
    """A column's values. A float32 keeps its short form, and a time keeps all of its digits."""
    column = arrow.whole(column)
    if column.type == pa.float32():
        column = column.cast(pa.string()).cast(pa.float64())
    elif arrow.is_list(column.type) and column.type.value_type == pa.float32():
        column = column.cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
    elif pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type):
        column = column.cast(pa.string())
    return list(column.to_pylist())


def _json_lines(table: Any) -> bytes:
    columns = [_python(column) for column in table.columns]
    rows = (dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True))
    return "".join(f"{_json(row)}\n" for row in rows).encode() if columns else b"{}\n" * len(table)


def _json(row: dict[str, Any]) -> str:
    try:
        return json.dumps(row, ensure_ascii=False, allow_nan=False, default=_json_text)
    except ValueError:
        return json.dumps(_without_nan(row), ensure_ascii=False, default=_json_text)


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, so that is null, as pandas writes it. It has nothing for infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        raise _no_json("infinity")
    return None if value != value else value


def _json_text(value: Any) -> str:
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        raise _no_json("bytes that are not text") from None


def _no_json(what: str) -> UsageError:
    return UsageError(
        f"The results hold {what}, which JSON cannot. They are kept: merge them into .parquet."
    )
