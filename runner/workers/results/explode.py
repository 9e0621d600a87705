"""--explode: make a row of each item in the list that a worker returned for a record."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import Frame, RowLabels, Series, UnsupportedError
from gpushard.runner.workers.results import forms
from gpushard.runner.workers.results.forms import ByColumn, ByRecord, Form


def exploded(form: Form) -> tuple[Form, list[int]]:
    """Return a form with one entry for each item, and the number of items of each record."""
    if isinstance(form, ByRecord):
        items, counts = _flattened(form.results)
        return ByRecord(forms.known_items(items)), counts
    columns = {}
    counts = [0] * form.count
    for number, (name, column) in enumerate(form.columns.items()):
        columns[name], own_counts = _flattened(column)
        if number and own_counts != counts:
            raise UnsupportedError(
                f"lists of other lengths in {name!r} than in {next(iter(columns))!r}. With "
                "--explode, each column must have one entry for each of a record's rows"
            )
        counts = own_counts
    return ByColumn(columns, sum(counts), form.header, form.lists_are_arrays), counts


def warnings(form: Form) -> list[str]:
    """Warn of the labels of a record's DataFrame, which are no part of its rows."""
    results = form.results if isinstance(form, ByRecord) else []
    for frame in (result for result in results if isinstance(result, Frame)):
        names = frame.labels.names
        if _has_labels(frame.labels) and not (names and set(names) <= set(frame.columns)):
            return [
                "a record's DataFrame has an index, which is left out. To have it as a column, "
                "call reset_index()."
            ]
    return []


def _has_labels(index: RowLabels) -> bool:
    """Whether an index says more than where its rows once were."""
    labels = index.labels.tolist() if forms.is_numpy(index.labels) else index.labels
    return bool(index.names) or any(type(label) is not int for label in labels)


def _flattened(column: Any) -> tuple[Any, list[int]]:
    if forms.is_numpy(column) and column.ndim > 1:
        records, each, *shape = column.shape
        return column.reshape(records * each, *shape), [each] * records
    if values.is_arrow(column):
        from gpushard.formats import arrow

        if arrow.is_list(column.type):
            return arrow.combined(column).flatten(), arrow.list_lengths(column).tolist()
        column = column.to_pylist()
    lists = [_items(values.known(result)) for result in column]
    return list(chain.from_iterable(lists)), list(map(len, lists))


def _items(result: Any) -> Sequence[Any]:
    if result is None:
        return []
    if isinstance(result, Series):
        if _has_labels(result.labels):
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
        "list, of which each item becomes a row"
    )
