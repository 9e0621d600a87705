"""Decide which form a Python worker's return value has, and reject ambiguous values."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar

from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import Frame, RowLabels, Series, UnsupportedError, Yielded

if TYPE_CHECKING:
    import pyarrow as pa

    from gpushard.formats.arrow import NumpyArray

#: A column of results, with one entry for each row.
Column: TypeAlias = "Sequence[object] | NumpyArray | pa.Array"
#: The records of a batch as a Python worker gets them: a list, an array, or an array for each name.
BatchData: TypeAlias = "list[object] | NumpyArray | dict[str, NumpyArray]"
Name = TypeVar("Name")

#: The name of the column that a single returned array becomes.
LONE_COLUMN = "output"
_NEED_NO_CONVERSION = values.SCALARS | {list, tuple, dict}
_ADVICE = "Return a list with one result for each record, or a dict of arrays"


@dataclass(frozen=True)
class ByRecord:
    """Results in the form of a list, with one normalised result for each record."""

    results: Sequence[object]

    @property
    def count(self) -> int:
        """The number of results."""
        return len(self.results)


@dataclass(frozen=True)
class ByColumn:
    """Results in the form of named columns of equal length."""

    columns: dict[object, Column]
    #: The number of rows.
    count: int
    #: Whether a text output should begin with the columns' names.
    header: bool = False
    #: Whether a column of equally shaped lists stands for an array with further axes.
    lists_are_arrays: bool = False
    #: The schema, if the worker returned an Arrow table.
    schema: pa.Schema | None = None
    #: The index of the returned DataFrame, and of each returned Series.
    labels: Sequence[RowLabels] = ()


Form = ByRecord | ByColumn


def form_of(returned: object, records: int, *, is_counted: bool, explodes: bool) -> Form:
    """Return a worker's return value as results by record or by column.

    Args:
        returned: What the worker returned for a batch.
        records: The number of records in that batch.
        is_counted: Whether the worker must give one result for each record.
        explodes: Whether --explode was given, so that each result is meant to be a list.
    """
    returned = values.normalise_batch(returned)
    if isinstance(returned, Frame):
        return _by_column(returned.columns, labels=[returned.labels])
    if is_table(returned):
        columns = dict(zip(returned.column_names, returned.columns, strict=True))
        if len(columns) < returned.num_columns:
            raise UnsupportedError("two columns with the same name")
        return ByColumn(columns, len(returned), header=True, schema=returned.schema)
    if isinstance(returned, dict):
        return _by_column(returned, lists_are_arrays=True)
    if isinstance(returned, Series) or is_array(returned):
        return _by_column({LONE_COLUMN: returned})
    if not isinstance(returned, list | tuple):
        type_name = "str" if isinstance(returned, str) else type(returned).__name__
        raise UnsupportedError(f"{type_name} for a whole batch. {_ADVICE}")
    results = normalise_items(returned)
    if isinstance(returned, tuple):
        _reject_columns_in_tuple(results, records)
    elif not explodes:
        _reject_columns_in_list(results, records)
        if isinstance(returned, Yielded):
            _reject_batches(results, records, "generator")
        elif is_counted:
            _reject_batches(results, records, "list")
    return ByRecord(results)


def normalise_items(items: Sequence[object]) -> Sequence[object]:
    """Convert each item to a supported type. Return `items` itself if nothing changes."""
    if set(map(type, items)) <= _NEED_NO_CONVERSION:
        return items
    return [values.normalise(item) for item in items]


def is_table(value: object) -> TypeGuard[pa.Table]:
    """Return whether a value is an Arrow table, without importing pyarrow."""
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and isinstance(value, pyarrow.Table)


def is_numpy(value: object) -> TypeGuard[NumpyArray]:
    """Return whether a value is a NumPy array, without importing NumPy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_array(value: object) -> bool:
    """Return whether a normalised value is a NumPy array or an Arrow array."""
    return is_numpy(value) or (values.is_arrow(value) and not is_table(value))


def as_list(column: Column) -> list[object]:
    """Return a column's entries as Python values."""
    if is_numpy(column):
        return list(column.tolist())
    if values.is_arrow(column):
        return list(column.to_pylist())
    return list(column)


def _is_column(value: object) -> TypeGuard[Column]:
    return type(value) in (list, tuple, Yielded) or is_array(value)


def _by_column(
    returned: Mapping[Name, object],
    *,
    lists_are_arrays: bool = False,
    labels: Sequence[RowLabels] = (),
) -> ByColumn:
    """Normalise the values of a dict, and check that they are columns of equal length."""
    columns: dict[object, Column] = {}
    labels = list(labels)
    for name, value in returned.items():
        column = values.normalise(value)
        if isinstance(column, Series):
            labels.append(column.labels)
            column = column.column
        if not _is_column(column):
            raise UnsupportedError(
                f"a dict whose {name!r} is a single {type(column).__name__}. Each value must have "
                "one entry for each record. Alternatively, return a list with a dict for each "
                "record"
            )
        columns[name] = column
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise UnsupportedError(
            f"columns of different lengths: {lengths}. Each column must have one entry for each "
            "record along its first axis"
        )
    if lengths:
        count = max(lengths.values())
    elif labels:  # A DataFrame without columns still has rows.
        count = len(labels[0].labels)
    else:
        count = 0
    return ByColumn(columns, count, lists_are_arrays=lists_are_arrays, labels=labels)


def _rows_in(value: object) -> int | None:
    """Return how many rows a value would have as the result of a whole batch.

    Return None if the value could not be such a result.
    """
    if isinstance(value, Frame | Series):
        return len(value.labels.labels)
    if _is_column(value) or is_table(value):
        return len(value)
    if isinstance(value, dict):
        lengths = {_rows_in(values.normalise(column)) for column in value.values()}
        return lengths.pop() if len(lengths) == 1 else None
    return None


def _reject_columns_in_tuple(results: Sequence[object], records: int) -> None:
    """Reject a tuple such as (classes, scores), which could be mistaken for two results."""
    lengths = {_rows_in(result) for result in results} - {None}
    if records in lengths or (lengths and len(results) != records):
        raise UnsupportedError(
            f"a tuple of arrays or lists, which could be columns or records. {_ADVICE}"
        )


def _reject_columns_in_list(results: Sequence[object], records: int) -> None:
    """Reject a list with one array for each model output, as Keras and ONNX Runtime return."""
    array_kinds = set()
    for result in results:
        if not is_numpy(result) or len(result) != records:
            return
        array_kinds.add((result.dtype.kind, result.ndim))
    could_be_records = len(results) == records and len(array_kinds) == 1
    if results and not could_be_records:
        raise UnsupportedError(
            "a list of arrays that each have the length of the batch. If the arrays are columns, "
            "return them in a dict. If each array is one record's result, stack them into one array"
        )


def _reject_batches(results: Sequence[object], records: int, container: str) -> None:
    """Reject results that are really smaller batches, whose lengths add up to `records`.

    `container` is "list" or "generator", for the message.
    """
    if len(results) == records or not results:
        return
    if any(type(result) is tuple for result in results):  # A tuple is one row.
        return
    lengths = [_rows_in(result) for result in results]
    if None not in lengths and sum(filter(None, lengths)) == records:
        raise UnsupportedError(
            f"a {container} of batches. Join them, so that there is one result for each record"
        )
