"""Convert what a Python worker returns into an Arrow table: the same values, or an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa

from gpushard.formats import arrow, mixed_columns, python_values, result_rows, result_tables
from gpushard.formats.arrow import NamedArray, Table
from gpushard.formats.python_values import UnfitValueError
from gpushard.formats.result_rows import VerbatimCell
from gpushard.formats.result_tables import ValueSource
from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import Frame, Series, UnsupportedError
from gpushard.runner.workers.results import forms
from gpushard.runner.workers.results.forms import ByColumn, Form
from gpushard.runner.workers.results.unchanged import Originals


@dataclass(frozen=True)
class Converted:
    table: Table  # named columns, or a table of `result_rows`
    header: bool = False  # whether a text output should begin with the columns' names
    first_nan: int | None = None  # the first row in which the worker itself has put NaN


def to_arrow(form: Form, originals: Originals | None) -> Converted:
    """Convert a batch's results. Nothing in the table shares memory with the worker's objects."""
    try:
        if isinstance(form, ByColumn):
            return _of_columns(form, originals)
        if any(isinstance(result, dict) for result in form.results):
            return _of_columns(_dicts_as_columns(form.results), originals)
        table = result_rows.table_of(form.results, _known_value)
        return Converted(table, first_nan=_first_nan(result_rows.items(table)))
    except UnfitValueError as error:
        raise UnsupportedError(str(error)) from None


def _dicts_as_columns(results: Sequence[Any]) -> ByColumn:
    """A key that a record lacks is null there, and so are all keys if its result is None."""
    for result in results:
        if result is not None and not isinstance(result, dict):
            raise UnsupportedError(
                f"a dict for one record and a {type(result).__name__} for another. Return a dict "
                "or None for every record"
            )
    records = [result or {} for result in results]
    names = dict.fromkeys(chain.from_iterable(records))
    columns = {name: [record.get(name) for record in records] for name in names}
    return ByColumn(columns, len(records), header=True)


def _of_columns(form: ByColumn, originals: Originals | None) -> Converted:
    from gpushard.formats import column_metadata

    schema = None if form.schema is None else column_metadata.attach(form.schema)
    columns, computed = [], []
    for name, returned in python_values.text_keys(form.columns).items():
        if originals and (unchanged := originals.find(name, returned)):
            columns.append(unchanged)
            continue
        try:
            column = _column(name, returned, has_axes=form.lists_are_arrays)
        except UnicodeEncodeError:
            raise UnsupportedError(f"the name {name!r}, which is not valid Unicode") from None
        if schema is not None:
            field = result_tables.marked(schema.field(name), source=ValueSource.VALUES)
            column = NamedArray(field, column.array)
        columns.append(column)
        computed.append(column)
    return Converted(arrow.table_of(columns, form.count), form.header, _first_nan(computed))


def _column(name: str, returned: Any, *, has_axes: bool) -> NamedArray:
    if forms.is_numpy(returned):
        return result_tables.array_column(name, returned.copy(), _known_value)
    if values.is_arrow(returned):
        chunks = returned.chunks if isinstance(returned, pa.ChunkedArray) else [returned]
        # Concatenating makes a copy, which matters if the array lies over a reused buffer.
        array = pa.concat_arrays(chunks or [pa.nulls(0, returned.type)])
        return result_tables.column(name, array, ValueSource.VALUES)
    array = python_values.column_of(returned, _known_value)
    return result_tables.column(name, array, ValueSource.VALUES, has_axes=has_axes)


def _known_value(value: Any) -> Any:
    """Convert an object that lies within a record's result."""
    if type(value) is VerbatimCell:
        return value
    value = values.known(value)
    if isinstance(value, Frame) or forms.is_table(value):
        raise UnsupportedError(
            "a DataFrame or table within one record's result. Return one table for the whole "
            "batch, or a list of dicts; or say --explode to make rows of it"
        )
    if isinstance(value, Series):
        labels = list(value.labels.labels)
        if labels != list(range(len(labels))):
            raise UnsupportedError(
                "a Series with an index as one record's result. Call to_dict() or tolist() on it"
            )
        return value.column
    return value.to_pylist() if values.is_arrow(value) else value


def _first_nan(columns: Sequence[NamedArray]) -> int | None:
    rows = [mixed_columns.first_nan(column.array) for column in columns]
    return min((row for row in rows if row is not None), default=None)
