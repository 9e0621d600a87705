"""Detect that a worker has returned rows in a different order from the batch's records.

The evidence is a DataFrame's index, or a returned column that repeats a column of the input.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING, TypeGuard

from gpushard.formats.webdataset import KEY
from gpushard.runner.workers.guest.values import RowLabels, UnsupportedError
from gpushard.runner.workers.results import forms
from gpushard.runner.workers.results.forms import BatchData, ByColumn, Column, Form, as_list

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray

#: NumPy's codes for booleans, integers and floats.
_NUMBER_KINDS = "biuf"


def check(form: ByColumn, data: BatchData, *, is_counted: bool, needs_order: bool) -> list[str]:
    """Raise if an index shows that the rows were reordered. Return any warnings for the user.

    There is one exception. If a returned column still identifies each record, and `needs_order` is
    False, return a warning instead of raising.

    Args:
        form: The worker's results.
        data: The batch that the worker was called with.
        is_counted: Whether there is one row for each record. If not, the order is not checked.
        needs_order: Whether each row will be paired with the record at the same place.
    """
    warnings = []
    for index in form.labels:
        dropped_names = [name for name in index.names if name not in form.columns]
        if dropped_names:
            warnings.append(
                f"the worker's results have the index {', '.join(dropped_names)}, which is left "
                "out. To keep the index as a column, call reset_index()."
            )
        if not is_counted or not _shows_reordering(index, data, is_strict=needs_order):
            continue
        inputs = _input_columns(data)
        identifies_records = any(
            _is_reordered_input(as_list(column), inputs) for column in form.columns.values()
        )
        if needs_order or not identifies_records:
            raise UnsupportedError(
                "rows whose index shows that they are not in the order of the records. Put them "
                "back in order, as sort_index() does. If they are in order and the index means "
                "something else, call reset_index(drop=True)"
            )
        warnings.append("the worker reordered each batch's rows, and the output keeps that order.")
    return warnings


def is_in_doubt(form: Form, data: BatchData) -> bool:
    """Return whether the rows may have been reordered, although their index does not prove it.

    This is typical after a groupby. Either the index has labels that match no input column, or a
    returned column has the values of the input column of the same name in another order.
    """
    if isinstance(form, ByColumn) and any(_is_unexplained(index, data) for index in form.labels):
        return True
    if not isinstance(data, dict):
        return False
    returned_columns = _columns_named_like_inputs(form, data)
    return any(_is_shuffled(column, data[name]) for name, column in returned_columns.items())


def _columns_named_like_inputs(form: Form, data: dict[str, NumpyArray]) -> dict[str, Column]:
    """Return the results' columns that have the name of an input column."""
    if isinstance(form, ByColumn):
        return {name: form.columns[name] for name in data if name in form.columns}
    rows = form.results
    if not rows or not _are_dicts(rows):
        return {}
    shared_names = [name for name in data if name in rows[0]]
    return {name: [row.get(name) for row in rows] for name in shared_names}


def _is_unexplained(index: RowLabels, data: BatchData) -> bool:
    """Return whether an index is neither row numbers nor a copy of an input column."""
    labels = as_list(index.labels)
    if not index.names and _are_integers(labels):
        return False  # `check` has examined such an index already.
    return not _equals_an_input(labels, _input_columns(data))


def _is_shuffled(column: Column, input_column: NumpyArray) -> bool:
    """Return whether a returned column has an input column's values in another order."""
    if input_column.ndim > 1 or getattr(column, "ndim", 1) > 1:
        return False
    input_is_numeric = input_column.dtype.kind in _NUMBER_KINDS
    if input_is_numeric and forms.is_numpy(column) and column.dtype.kind in _NUMBER_KINDS:
        import numpy as np

        has_same_values = np.array_equal(np.sort(column), np.sort(input_column), equal_nan=True)
        return has_same_values and not np.array_equal(column, input_column, equal_nan=True)
    is_simple = isinstance(input_column[0], str | bytes | int | float)
    if not is_simple and input_column.dtype.hasobject:
        return False  # Nested values are not used as keys, and would be slow to compare.
    return _is_reordered_input(as_list(column), [as_list(input_column)])


def _shows_reordering(index: RowLabels, data: BatchData, *, is_strict: bool) -> bool:
    """Return whether an index shows that the rows are not in the order of the records.

    `is_strict` decides one doubtful case: an unnamed index of integers that match no input column.
    If `is_strict` is True, such an index counts as reordered unless the integers count up.
    """
    labels = as_list(index.labels)
    is_unnamed = not index.names
    row_numbers = list(range(len(labels)))
    if is_unnamed and labels == row_numbers:
        return False
    are_shuffled_row_numbers = (
        _are_integers(labels) and labels != row_numbers and sorted(labels) == row_numbers
    )
    if is_unnamed and are_shuffled_row_numbers:
        return True
    inputs = _inputs_to_compare_with(index, data)
    levels = _levels(labels)
    if any(_is_reordered_input(level, inputs) for level in levels):
        return True
    if any(_equals_an_input(level, inputs) for level in levels):
        return False
    if are_shuffled_row_numbers:
        return True
    return is_strict and is_unnamed and _are_integers(labels) and not _counts_up(labels)


def _inputs_to_compare_with(index: RowLabels, data: BatchData) -> list[list[object]]:
    """Return the input columns that an index is named after, or else all input columns."""
    if isinstance(data, dict):
        named_columns = [as_list(data[name]) for name in index.names if name in data]
        if named_columns:
            return named_columns
    return _input_columns(data)


def _levels(labels: list[object]) -> list[list[object]]:
    """Return the labels of each level. An index with several levels has tuples as its labels."""
    tuples = [label for label in labels if type(label) is tuple]
    if len(tuples) < len(labels):
        return [labels]
    return [list(level) for level in zip(*tuples, strict=True)]


def _counts_up(labels: Sequence[int]) -> bool:
    """Return whether the labels ascend, or count from 0 repeatedly as in concatenated frames."""
    if all(previous < label for previous, label in pairwise(labels)):
        return True
    restarts_or_steps = all(label in (0, previous + 1) for previous, label in pairwise(labels))
    return labels[0] == 0 and restarts_or_steps


def _input_columns(data: BatchData) -> list[list[object]]:
    """Return each column of a batch that a worker could use to identify the records."""
    if isinstance(data, dict):
        return [as_list(column) for column in data.values()]
    records = as_list(data)
    paths = [record for record in records if isinstance(record, PurePath)]
    if paths:  # A file may be identified by its path, its name or its stem.
        return [records, [path.name for path in paths], [path.stem for path in paths]]
    samples = [record for record in records if isinstance(record, dict) and KEY in record]
    if samples:  # A sample of a WebDataset is identified by its key.
        return [[sample[KEY] for sample in samples]]
    return [records]


def _equals_an_input(column: Sequence[object], inputs: Sequence[Sequence[object]]) -> bool:
    """Return whether a column equals one of the inputs. Values are compared as text."""
    return _as_text(column) in map(_as_text, inputs)


def _is_reordered_input(column: Sequence[object], inputs: Sequence[Sequence[object]]) -> bool:
    """Return whether a column is a reordering of one input column, and equals no input column."""
    if _equals_an_input(column, inputs):
        return False
    sorted_values = sorted(_as_text(column))
    return any(sorted(_as_text(input_column)) == sorted_values for input_column in inputs)


def _as_text(column: Sequence[object]) -> list[str]:
    return list(map(str, column))


def _are_integers(labels: Sequence[object]) -> TypeGuard[Sequence[int]]:
    return all(type(label) is int for label in labels)


def _are_dicts(results: Sequence[object]) -> TypeGuard[Sequence[dict[object, object]]]:
    return all(type(result) is dict for result in results)
