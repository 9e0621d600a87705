"""Apply --explode: make a row of each item in the list that a worker returned for a record."""

from collections.abc import Sequence
from itertools import chain

from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import Frame, RowLabels, Series, UnsupportedError
from gpushard.runner.workers.results import forms
from gpushard.runner.workers.results.forms import ByColumn, ByRecord, Column, Form


def exploded(form: Form) -> tuple[Form, list[int]]:
    """Return the results with one row for each item, and the number of items of each record."""
    if isinstance(form, ByRecord):
        items, counts = _flatten_lists(form.results)
        return ByRecord(forms.normalise_items(items)), counts
    columns: dict[object, Column] = {}
    counts = [0] * form.count
    for name, column in form.columns.items():
        flattened, column_counts = _flatten_column(column)
        if columns and column_counts != counts:
            first_name = next(iter(columns))
            raise UnsupportedError(
                f"lists of different lengths in the columns {name!r} and {first_name!r}. With "
                "--explode, a record's lists must have the same length in every column"
            )
        columns[name] = flattened
        counts = column_counts
    return ByColumn(columns, sum(counts), form.header, form.lists_are_arrays), counts


def warnings(form: Form) -> list[str]:
    """Return a warning if a record's DataFrame has a meaningful index, which --explode drops."""
    if not isinstance(form, ByRecord):
        return []
    for result in form.results:
        if isinstance(result, Frame) and _loses_index(result):
            return [
                "a record's DataFrame has an index, which is left out. To keep the index as a "
                "column, call reset_index()."
            ]
    return []


def _loses_index(frame: Frame) -> bool:
    """Return whether a frame's index holds information that none of its columns holds."""
    index_names = set(frame.labels.names)
    is_also_in_columns = bool(index_names) and index_names <= set(frame.columns)
    return _is_meaningful(frame.labels) and not is_also_in_columns


def _is_meaningful(index: RowLabels) -> bool:
    """Return whether an index is more than row numbers: it has a name, or a non-integer label."""
    labels = forms.as_list(index.labels)
    return bool(index.names) or any(type(label) is not int for label in labels)


def _flatten_column(column: Column) -> tuple[Column, list[int]]:
    """Join a column's entries into one column. Also return the length of each entry."""
    if forms.is_numpy(column) and column.ndim > 1:
        records, items_per_record, *item_shape = column.shape
        flattened = column.reshape(records * items_per_record, *item_shape)
        return flattened, [items_per_record] * records
    if values.is_arrow(column):
        from gpushard.formats import arrow

        if arrow.is_list(column.type):
            return arrow.combine_chunks(column).flatten(), arrow.list_lengths(column).tolist()
        return _flatten_lists(column.to_pylist())
    return _flatten_lists(column)


def _flatten_lists(results: Column) -> tuple[list[object], list[int]]:
    """Join the items of all records' results. Also return the number of items of each record."""
    lists = [_items_of(values.normalise(result)) for result in results]
    return list(chain.from_iterable(lists)), list(map(len, lists))


def _items_of(result: object) -> Sequence[object]:
    """Return the items of one record's result. A table gives a dict for each of its rows."""
    if result is None:
        return []
    if isinstance(result, Series):
        if _is_meaningful(result.labels):
            raise UnsupportedError(
                "a Series with an index for a record. Call reset_index() to keep the labels, or "
                "tolist() to leave them out"
            )
        result = result.column
    if isinstance(result, Frame):
        names = list(result.columns)
        rows = zip(*result.columns.values(), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
    if values.is_arrow(result):
        return list(result.to_pylist())
    if isinstance(result, list) or forms.is_numpy(result):
        return list(result)
    raise UnsupportedError(
        f"a {type(result).__name__} for a record. With --explode, each record's result must be a "
        "list. Each item of the list becomes a row"
    )
