"""Tell from a DataFrame's index whether its rows are still in the order of the batch's records."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gpushard.runner.workers.guest.values import RowLabels, UnsupportedError
from gpushard.runner.workers.results import forms
from gpushard.runner.workers.results.forms import ByColumn, Form


def check(form: ByColumn, given: Any, *, is_counted: bool, has_kept: bool) -> list[str]:
    """Refuse rows that the worker has reordered, and return any warnings for the user.

    `given` is the batch's data. Reordered rows are only warned of if one of their own columns
    still says which record each is for, and no kept columns are to stand beside them.
    """
    warnings = []
    for index in form.labels:
        if left_out := [name for name in index.names if name not in form.columns]:
            warnings.append(
                f"the worker's results have the index {', '.join(left_out)}, which is left out. To "
                "have it as a column, call reset_index()."
            )
        if not is_counted or not _is_reordered(index, given, is_strict=has_kept):
            continue
        inputs = _inputs(given)
        names_records = any(_reorders(_as_list(one), inputs) for one in form.columns.values())
        if has_kept or not names_records:
            raise UnsupportedError(
                "rows whose index shows that they are not in the order of the records. Put them "
                "back in order, as sort_index() does. If they are in order and the index means "
                "something else, call reset_index(drop=True)"
            )
        warnings.append("the worker reordered each batch's rows, and the output has them so.")
    return warnings


def is_in_doubt(form: Form, given: Any) -> bool:
    """Whether rows may have been reordered in a way that their index does not prove.

    That is so after a groupby. Its index has labels that no input explains, or one of its columns
    has the values of the input's column of that name in another order.
    """
    if isinstance(form, ByColumn) and any(_is_unexplained(index, given) for index in form.labels):
        return True
    if not isinstance(given, dict):
        return False
    if isinstance(form, ByColumn):
        columns = {name: form.columns[name] for name in given.keys() & form.columns.keys()}
    elif form.results and all(type(result) is dict for result in form.results):
        names = given.keys() & form.results[0].keys()
        columns = {name: [result.get(name) for result in form.results] for name in names}
    else:
        return False
    return any(_is_shuffled(column, given[name]) for name, column in columns.items())


def _is_unexplained(index: RowLabels, given: Any) -> bool:
    labels = _as_list(index.labels)
    if not index.names and all(type(label) is int for label in labels):
        return False  # `check` has judged those
    return not _is_among(labels, _inputs(given))


def _is_shuffled(column: Any, given: Any) -> bool:
    if given.ndim > 1 or getattr(column, "ndim", 1) > 1:
        return False
    if forms.is_numpy(column) and column.dtype.kind in "biuf" and given.dtype.kind in "biuf":
        import numpy as np

        are_alike = np.array_equal(np.sort(column), np.sort(given), equal_nan=True)
        return are_alike and not np.array_equal(column, given, equal_nan=True)
    if not isinstance(given[0], str | bytes | int | float) and given.dtype.hasobject:
        return False  # nested values are no keys, and would take long to compare
    return _reorders(_as_list(column), [_as_list(given)])


def _is_reordered(index: RowLabels, given: Any, *, is_strict: bool) -> bool:
    """With `is_strict`, any unexplained numbers that do not ascend count as reordered."""
    labels = _as_list(index.labels)
    positions = list(range(len(labels)))
    if labels == positions and not index.names:
        return False
    are_numbers = all(type(label) is int for label in labels)
    is_permutation = are_numbers and labels != positions and sorted(labels) == positions
    if is_permutation and not index.names:
        return True
    inputs = _inputs(given)
    if all(type(label) is tuple for label in labels):  # an index with several levels
        levels = [list(level) for level in zip(*labels, strict=True)]
    else:
        levels = [labels]
    # An index that is named after a column is held against that column alone.
    if isinstance(given, dict) and (named := [name for name in index.names if name in given]):
        inputs = [_as_list(given[name]) for name in named]
    if any(_reorders(level, inputs) for level in levels):
        return True
    if any(_is_among(level, inputs) for level in levels):
        return False
    if is_permutation:
        return True
    return is_strict and are_numbers and not index.names and not _counts_up(labels)


def _counts_up(labels: Sequence[int]) -> bool:
    """Whether the labels ascend, or count from 0 again and again, as those of joined frames do."""
    if all(one < other for one, other in pairwise(labels)):
        return True
    return labels[0] == 0 and all(other in (0, one + 1) for one, other in pairwise(labels))


def _inputs(given: Any) -> list[list[Any]]:
    if isinstance(given, dict):
        return [_as_list(column) for column in given.values()]
    records = _as_list(given)
    if records and hasattr(records[0], "stem"):  # a file may go by any of its names
        return [records, [path.name for path in records], [path.stem for path in records]]
    return [records]


def _as_list(column: Any) -> list[Any]:
    if forms.is_numpy(column):
        return list(column.tolist())
    return list(column.to_pylist() if forms.is_array(column) else column)


def _spelled(column: Sequence[Any]) -> list[str]:
    return list(map(str, column))


def _is_among(column: Sequence[Any], inputs: Sequence[Sequence[Any]]) -> bool:
    return _spelled(column) in map(_spelled, inputs)


def _reorders(column: Sequence[Any], inputs: Sequence[Sequence[Any]]) -> bool:
    """Whether the column has the values of one of the inputs, and only in another order."""
    if _is_among(column, inputs):
        return False
    ordered = sorted(_spelled(column))
    return any(sorted(_spelled(one)) == ordered for one in inputs)
