"""Convert a Python worker's results to an Arrow table with exactly the same values, or raise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from gpushard.formats import arrow, mixed_columns, python_values, result_rows, result_tables
from gpushard.formats.arrow import NamedArray, Table
from gpushard.formats.python_values import UnfitValueError
from gpushard.formats.result_rows import VerbatimCell
from gpushard.formats.result_tables import ValueSource
from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import Frame, Series, UnsupportedError
from gpushard.runner.workers.results import forms
from gpushard.runner.workers.results.forms import ByColumn, Column, Form
from gpushard.runner.workers.results.unchanged import Originals


@dataclass(frozen=True)
class Converted:
    """A batch's results as an Arrow table."""

    #: Named columns, or unnamed rows in the layout that `result_rows` defines.
    table: Table
    #: Whether a text output should begin with the columns' names.
    header: bool = False
    #: The first row with a NaN that the worker computed. NaN in a passed-through column is ignored.
    first_nan: int | None = None


def to_arrow(form: Form, originals: Originals | None) -> Converted:
    """Convert a batch's results. The table shares no memory with the worker's objects.

    `originals` has the batch's input columns. If the worker returns one of them unchanged, the
    table uses the original column.
    """
    try:
        if isinstance(form, ByColumn):
            return _convert_columns(form, originals)
        if any(isinstance(result, dict) for result in form.results):
            return _convert_columns(_dicts_as_columns(form.results), originals)
        table = result_rows.build_row_table(form.results, _normalise_nested)
        return Converted(table, first_nan=_first_nan(result_rows.value_columns(table)))
    except UnfitValueError as error:
        raise UnsupportedError(str(error)) from None


def _dicts_as_columns(results: Sequence[object]) -> ByColumn:
    """Make a column for each key. A missing key gives a null, and None gives a row of nulls."""
    rows: list[dict[object, object]] = []
    for result in results:
        if isinstance(result, dict):
            rows.append(result)
        elif result is None:
            rows.append({})
        else:
            raise UnsupportedError(
                f"a dict for one record and a {type(result).__name__} for another. Return a dict "
                "or None for every record"
            )
    names = dict.fromkeys(chain.from_iterable(rows))
    columns: dict[object, Column] = {name: [row.get(name) for row in rows] for name in names}
    return ByColumn(columns, len(rows), header=True)


def _convert_columns(form: ByColumn, originals: Originals | None) -> Converted:
    """Convert named columns, using the input's own column wherever one came back unchanged."""
    from gpushard.formats import column_metadata

    schema = None if form.schema is None else column_metadata.attach(form.schema)
    all_columns = []
    computed_columns = []
    for name, returned in python_values.with_text_keys(form.columns).items():
        original = originals.find(name, returned) if originals else None
        if original:
            all_columns.append(original)
            continue
        try:
            column = _convert_column(name, returned, has_axes=form.lists_are_arrays)
        except UnicodeEncodeError:
            raise UnsupportedError(f"the name {name!r}, which is not valid Unicode") from None
        if schema is not None:
            field = result_tables.with_marks(schema.field(name), source=ValueSource.VALUES)
            column = NamedArray(field, column.array)
        all_columns.append(column)
        computed_columns.append(column)
    table = arrow.build_table(all_columns, form.count)
    return Converted(table, form.header, _first_nan(computed_columns))


def _convert_column(name: str, returned: Column, *, has_axes: bool) -> NamedArray:
    """Copy one column to Arrow. With `has_axes`, equally shaped lists count as an array's axes."""
    if forms.is_numpy(returned):
        return result_tables.build_array_column(name, returned.copy(), _normalise_nested)
    if values.is_arrow(returned):
        chunks = returned.chunks if isinstance(returned, pa.ChunkedArray) else [returned]
        # Concatenating makes a copy. That matters if the worker reuses the array's buffer.
        array = pa.concat_arrays(chunks or [pa.nulls(0, returned.type)])
        return result_tables.build_column(name, array, ValueSource.VALUES)
    assert isinstance(returned, Sequence)
    array = python_values.column_from_values(returned, _normalise_nested)
    return result_tables.build_column(name, array, ValueSource.VALUES, has_axes=has_axes)


def _normalise_nested(value: object) -> object:
    """Normalise an object inside one record's result. A table or a labelled Series is rejected."""
    if type(value) is VerbatimCell:
        return value
    value = values.normalise(value)
    if isinstance(value, Frame) or forms.is_table(value):
        raise UnsupportedError(
            "a DataFrame or table within one record's result. Return one table for the whole "
            "batch, or a list of dicts. Alternatively, use --explode to turn each record's table "
            "into rows"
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
    """Return the first row in which any column has NaN, or None if there is no such row."""
    rows = [mixed_columns.first_nan(column.array) for column in columns]
    return min((row for row in rows if row is not None), default=None)
