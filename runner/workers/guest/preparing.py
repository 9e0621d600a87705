"""Call a preparer with each record of a chunk, and serialise what it returns.

A prepared record has one of two forms. For a Python worker it is a pickle. For a model it is one
or more named arrays, whose bytes are stored end to end.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Mapping, Sized
from typing import Any, Callable, Dict, List, Sequence, Tuple, Union

from . import errors, shared_files

#: Describes each array of a record, by its name or position. A description is the dtype, the shape
#: and the number of bytes. A text has no array, and stands for itself.
Layout = Dict[Union[str, int], Union[Tuple[str, Tuple[int, ...], int], str, bytes]]
#: The size, length and layout of a prepared record, or the text of the preparer's error.
Entry = Union[Tuple[int, Union[int, None], Union[Layout, None]], str]
_Parts = List[bytes]

#: A chunk is cut short after this time, so that a time limit for the chunk is one for a record.
_MAX_CHUNK_SECONDS = 0.2


class _UnsuitableError(Exception):
    """The error for a prepared record that cannot be given to the worker."""


def prepare_chunk(
    preparer: Callable[..., object],
    records: Sequence[object],
    descriptor: int | None,
    *,
    as_arrays: bool,
    max_bytes: int,
) -> tuple[list[Entry], shared_files.Attachment]:
    """Prepare the first records of a chunk, until the results exceed `max_bytes` or time is up.

    Return an entry for each record that was tried, and the bytes of all prepared records.
    """
    deadline = time.monotonic() + _MAX_CHUNK_SECONDS
    entries: list[Entry] = []
    all_parts: _Parts = []
    total_bytes = 0
    for record in records:
        try:
            prepared = preparer(record)
            layout, parts = _to_arrays(prepared) if as_arrays else (None, [_to_pickle(prepared)])
            size = sum(map(len, parts))
            entries.append((size, length_of(prepared), layout))
        except _UnsuitableError as error:
            entries.append(f"the preparer returned {error}")
        except (Exception, SystemExit) as error:
            errors.log(error)
            entries.append(errors.summary(error))
        else:
            all_parts += parts
            total_bytes += size
        if total_bytes > max_bytes or time.monotonic() > deadline:
            break
    return entries, shared_files.attach(all_parts, descriptor)


def length_of(record: object) -> int | None:
    """Return the length of a record for --batch-budget, or None if the record has no length.

    The length of a dict or a tuple is the length of its longest value. The length of an array is
    that of its first axis, not counting a leading axis of length 1 that a tokenizer may add.
    """
    if isinstance(record, (Mapping, tuple)):
        items = record.values() if isinstance(record, Mapping) else record
        lengths = [length for length in map(length_of, items) if length is not None]
        return max(lengths, default=None)
    shape = getattr(record, "shape", None)
    if isinstance(shape, tuple):
        if len(shape) > 1 and shape[0] == 1:
            return int(shape[1])
        return int(shape[0]) if shape else None
    return len(record) if isinstance(record, Sized) else None


def _to_pickle(prepared: object) -> bytes:
    try:
        return pickle.dumps(prepared, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        # A preparer from a notebook is loaded by cloudpickle, and so are the notebook's classes.
        if "cloudpickle" in sys.modules:
            pickled: bytes = sys.modules["cloudpickle"].dumps(prepared)
            return pickled
        raise _UnsuitableError(f"an object that cannot be pickled ({error})") from None


def _to_arrays(prepared: Any) -> tuple[Layout, _Parts]:
    """Convert an array, a dict of arrays or a tuple of arrays to a layout and the arrays' bytes."""
    import numpy as np

    named: dict[str | int, Any]
    if isinstance(prepared, Mapping):
        named = {str(name): value for name, value in prepared.items()}
    elif isinstance(prepared, tuple) and hasattr(prepared, "_fields"):
        named = dict(zip(prepared._fields, prepared))
    elif isinstance(prepared, tuple):
        named = dict(enumerate(prepared))
    else:
        named = {0: prepared}
    layout: Layout = {}
    parts = []
    for name, value in named.items():
        if isinstance(value, (str, bytes)):
            layout[name] = str(value) if isinstance(value, str) else bytes(value)
            continue
        array = np.asarray(value)
        if array.dtype.kind not in "biufcU" or np.ma.is_masked(value):
            raise _UnsuitableError(
                f"a {type(value).__name__} that is not a plain array of numbers or a text. For a "
                "--model, return an array, or a dict with an array for each of the model's inputs"
            )
        layout[name] = (array.dtype.str, array.shape, array.nbytes)
        parts.append(array.tobytes())
    return layout, parts


def from_arrays(layout: Layout, data: memoryview) -> dict[str | int, Any]:
    """Rebuild the arrays of a prepared record. They share the memory of `data`."""
    import numpy as np

    arrays: dict[str | int, Any] = {}
    start = 0
    for name, description in layout.items():
        if isinstance(description, (str, bytes)):
            arrays[name] = np.array(description, object)
        else:
            dtype, shape, size = description
            arrays[name] = np.ndarray(shape, dtype, data[start : start + size])
            start += size
    return arrays
