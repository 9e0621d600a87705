"""Tell which form a Python worker's return value has, and refuse the forms that are ambiguous."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import Frame, RowLabels, Series, UnsupportedError, Yielded

#: The name of the column that a single array becomes.
LONE_COLUMN = "output"
_NEED_NO_CONVERSION = values.SCALARS | {list, tuple, dict}
_ONE_EACH = "Return a list with one result for each record, or a dict of arrays"


@dataclass(frozen=True)
class ByRecord:
    """A list with one result for each record. The results themselves have known types."""

    results: Sequence[Any]


@dataclass(frozen=True)
class ByColumn:
    """Named columns. Each is a list, a NumPy array or an Arrow array."""

    columns: dict[Any, Any]
    count: int
    header: bool = False  # whether a text output should begin with the names
    lists_are_arrays: bool = False  # whether lists of one shape stand for an array's axes
    schema: Any = None  # of an Arrow table
    labels: Sequence[RowLabels] = ()  # of a DataFrame, or of each Series


Form = ByRecord | ByColumn


def form_of(returned: Any, records: int, *, is_counted: bool, explodes: bool) -> Form:
    """Return the form of what a worker returned for a batch of so many records."""
    returned = values.known_batch(returned)
    if isinstance(returned, Frame):
        return by_column(returned.columns, labels=[returned.labels])
    if is_table(returned):
        columns = dict(zip(returned.column_names, returned.columns, strict=True))
        if len(columns) < returned.num_columns:
            raise UnsupportedError("two columns of one name")
        return ByColumn(columns, len(returned), header=True, schema=returned.schema)
    if isinstance(returned, dict):
        return by_column(returned, lists_are_arrays=True)
    if isinstance(returned, Series) or is_array(returned):
        return by_column({LONE_COLUMN: returned})
    if not isinstance(returned, list | tuple):
        name = "str" if isinstance(returned, str) else type(returned).__name__
        raise UnsupportedError(f"{name} for a whole batch. {_ONE_EACH}")
    results = known_items(returned)
    if isinstance(returned, tuple):
        _refuse_columns_in_tuple(results, records)
    elif not explodes:
        _refuse_columns_in_list(results, records)
        if isinstance(returned, Yielded) or is_counted:
            _refuse_batches(results, records, "generator" if type(returned) is Yielded else "list")
    return ByRecord(results)


def known_items(items: Sequence[Any]) -> Sequence[Any]:
    if set(map(type, items)) <= _NEED_NO_CONVERSION:
        return items
    return [values.known(item) for item in items]


def by_column(
    given: dict[Any, Any], *, lists_are_arrays: bool = False, labels: Sequence[RowLabels] = ()
) -> ByColumn:
    columns, labels = {}, list(labels)
    for name, column in given.items():
        column = values.known(column)
        if isinstance(column, Series):
            labels.append(column.labels)
            column = column.column
        if not is_sequence(column):
            raise UnsupportedError(
                f"a dict whose {name!r} is a single {type(column).__name__}. Each value must have "
                "one entry for each record; or return a list with a dict for each record"
            )
        columns[name] = column
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise UnsupportedError(
            f"columns of the lengths {lengths}; each must have one entry for each record along "
            "its first axis"
        )
    count = max(lengths.values(), default=len(labels[0].labels) if labels else 0)
    return ByColumn(columns, count, lists_are_arrays=lists_are_arrays, labels=labels)


def is_table(value: Any) -> bool:
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and isinstance(value, pyarrow.Table)


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_array(value: Any) -> bool:
    return is_numpy(value) or (values.is_arrow(value) and not is_table(value))


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, Yielded) or is_array(value)


def _rows_in(value: Any) -> int | None:
    """Return how many rows a value would have if it were the result of a whole batch."""
    if isinstance(value, Frame | Series):
        return len(value.labels.labels)
    if is_sequence(value) or is_table(value):
        return len(value)
    if isinstance(value, dict):
        lengths = {_rows_in(values.known(column)) for column in value.values()}
        return lengths.pop() if len(lengths) == 1 else None
    return None


def _refuse_columns_in_tuple(results: Sequence[Any], records: int) -> None:
    """A tuple such as (classes, scores) must not be taken for the results of two records."""
    lengths = {_rows_in(result) for result in results} - {None}
    if records in lengths or (lengths and len(results) != records):
        raise UnsupportedError(
            f"a tuple of arrays or lists, which could be columns or records. {_ONE_EACH}"
        )


def _refuse_columns_in_list(results: Sequence[Any], records: int) -> None:
    """Keras and ONNX Runtime give a list with a whole batch's array for each output."""
    if not results or not all(is_numpy(one) and len(one) == records for one in results):
        return
    are_alike = len({(result.dtype.kind, result.ndim) for result in results}) == 1
    if len(results) != records or not are_alike:
        raise UnsupportedError(
            "a list of arrays that each have the length of the batch. If they are columns, return "
            "a dict of them. If each is one result, stack them into one array"
        )


def _refuse_batches(results: Sequence[Any], records: int, container: str) -> None:
    if len(results) == records or not results or any(type(one) is tuple for one in results):
        return
    lengths = [_rows_in(result) for result in results]
    if None not in lengths and sum(filter(None, lengths)) == records:
        raise UnsupportedError(
            f"a {container} of batches. Join them, so that there is one result for each record"
        )
