"""Take what a Python worker returns as columns: arrays, a table, or a dict for each record."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpushard.base import AttemptError
from gpushard.interfaces.engine import ArrayResults
from gpushard.runner.workers.guest.exchange import Frame
from gpushard.runner.workers.returned_rows import is_null


def of_table(returned: Any) -> ArrayResults:
    """From an array, a dict of arrays or lists, a DataFrame or an Arrow table."""
    is_arrow = hasattr(returned, "__arrow_c_stream__") and not hasattr(returned, "iloc")
    if is_arrow and hasattr(returned, "columns"):
        import pyarrow as pa

        table = pa.table(returned)
        pairs = list(zip(table.column_names, table.columns, strict=True))
    elif isinstance(returned, Mapping) or hasattr(returned, "columns"):
        pairs, is_arrow = list(returned.items()), False
    else:
        pairs, is_arrow = [("output", returned)], False
    columns = {str(name): _column(str(name), value) for name, value in pairs}
    if len(columns) < len(pairs):
        raise AttemptError("the worker returned two columns of one name")
    shapes = [getattr(column, "shape", None) or _arrow_shape(column) for column in columns.values()]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise AttemptError(
            f"the worker returned arrays of shapes {shapes}; "
            "each must have one entry for each record along its first axis"
        )
    inferred = any(isinstance(value, list | tuple) or hasattr(value, "iloc") for _, value in pairs)
    inferred = inferred or isinstance(returned, Frame)
    return ArrayResults(columns, shapes[0][0], header=is_arrow, inferred=inferred)


def of_dicts(results: Sequence[Mapping[Any, Any] | None]) -> ArrayResults:
    """A key that a record lacks is null there, and so are all of them if its result is None."""
    keys = dict.fromkeys(key for result in results for key in result or ())
    columns = {
        str(key): _from_python(str(key), [(r or {}).get(key) for r in results]) for key in keys
    }
    return ArrayResults(columns, len(results), header=True, as_table=True)


def of_rows(results: Sequence[Any]) -> ArrayResults:
    """From a value or a tuple for each record, where that must stand beside kept columns."""
    if not any(isinstance(result, tuple) for result in results):
        return ArrayResults({"output": _from_python("output", results)}, len(results))
    rows = (result if isinstance(result, tuple) else (result,) for result in results)
    return of_dicts([{f"output_{at}": value for at, value in enumerate(row)} for row in rows])


def _column(name: str, value: Any) -> Any:
    """A copy, as the worker may reuse its buffer. It is NumPy's wherever that can hold it."""
    if hasattr(value, "to_pylist"):
        import pyarrow as pa

        from gpushard.formats import arrow

        return pa.concat_arrays(
            value.chunks if getattr(value, "chunks", None) else [arrow.whole(value)]
        )
    if isinstance(value, np.ma.MaskedArray):
        return value.copy() if np.ma.is_masked(value) else np.array(value.data)
    is_plain = isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind != "O"
    if hasattr(value, "isna") and not is_plain and (missing := value.isna()).any():  # pandas
        return _from_python(
            name, [None if m else v for v, m in zip(value.tolist(), missing, strict=True)]
        )
    is_list = isinstance(value, list | tuple)
    if is_list and any(is_null(item) or np.ma.isMA(item) for item in value):
        return _from_python(name, value)
    if is_list and _has_fragile_text(value):
        return _from_python(name, value)
    with suppress(ValueError):  # it is ragged
        array = np.array(value, subok=False) if is_list else np.asarray(value).copy()
        rounded = is_list and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any()
        is_stored = array.dtype.kind != "O" or array.dtype.metadata or not array.shape
        if not rounded and (is_stored or all(isinstance(item, str | bytes) for item in array.flat)):
            return array
        value = value if is_list else array.tolist()
    return _from_python(name, list(value))


def _has_fragile_text(values: Sequence[Any]) -> bool:
    """NumPy would cut zero bytes from the end of text, and spell out a NaN among it."""
    texts = [value for value in values if isinstance(value, str | bytes)]
    return bool(texts) and (
        any(text[-1:] in ("\0", b"\0") for text in texts)
        or any(isinstance(value, float) and value != value for value in values)
    )


def _from_python(name: str, values: Sequence[Any]) -> Any:
    from gpushard.formats import arrow

    try:
        return arrow.from_python(values)
    except arrow.ERRORS as error:
        raise AttemptError(
            f"the result {name} holds Python objects that no one type of column can hold "
            f"({str(error)[:200]}); give numbers, text, or lists or dicts of one of them"
        ) from None


def _arrow_shape(column: Any) -> tuple[int, ...]:
    return () if hasattr(column, "shape") else (len(column),)
