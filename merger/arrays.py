"""Join results that are arrays along their first axis, into HDF5 or .npy."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.base import storage
from gpushard.base.errors import Error, UsageError
from gpushard.formats import hdf5, npy, result_arrays
from gpushard.merger.results import Result


@dataclass
class Column:
    dtype: Any
    shape: tuple[int, ...]
    constant: Any = None  # the value of a dataset that has no axes, which is written once


def survey(results: Sequence[Result]) -> dict[str, Column]:
    """Verify the parts and see that they agree. Returns what they come to together."""
    columns: dict[str, Column] = {}
    first: tuple[int, dict[str, str]] | None = None
    for result in results:
        with result_arrays.opened(result.verified(), result.receipt.kind) as arrays:
            layout = {name: _describe(array) for name, array in arrays.items()}
            first = first or (result.receipt.shard, layout)
            if layout != first[1]:
                name = next(n for n in first[1] | layout if first[1].get(n) != layout.get(n))
                raise Error(
                    f"The results disagree: in shard {result.receipt.shard}, {name} is "
                    f"{layout.get(name, 'absent')}, but in shard {first[0]} it is "
                    f"{first[1].get(name, 'absent')}. Make the worker give one type and shape, "
                    "and run it with --restart."
                )
            for name, array in arrays.items():
                if not array.shape:
                    columns[name] = Column(array.dtype, (), array[()])
                    continue
                column = columns.setdefault(name, Column(array.dtype, (0, *array.shape[1:])))
                column.shape = (column.shape[0] + array.shape[0], *array.shape[1:])
                column.dtype = max(column.dtype, array.dtype, key=lambda dtype: dtype.itemsize)
    return columns


def write_hdf5(results: Sequence[Result], path: Path, provenance: Mapping[str, object]) -> None:
    columns = survey(results)
    with hdf5.create(path) as file:
        for name, column in columns.items():
            try:
                file.create_dataset(
                    name, column.shape, hdf5.storable(column.dtype), column.constant
                )
            except (ValueError, TypeError) as error:
                raise UsageError(
                    f"HDF5 cannot hold the result {name!r} ({error}). Merge into a .tsv instead."
                ) from error
        if results and results[0].receipt.kind == "hdf5":
            with hdf5.read(results[0].path) as original:
                groups = {str(above) for name in columns for above in Path(name).parents}
                for name in (*groups, *columns):
                    hdf5.copy_attributes(original[name], file[name])
        for key, value in {"version": version("gpushard"), **provenance}.items():
            file.attrs[f"gpushard_{key}"] = (
                value if isinstance(value, str | int) else json.dumps(value)
            )
        filled = dict.fromkeys(columns, 0)
        for name, rows in _slabs(results):
            hdf5.put(file[name], filled[name], rows)
            filled[name] += len(rows)


def write_npy(results: Sequence[Result], path: Path, provenance: Mapping[str, object]) -> None:
    columns = {name: column for name, column in survey(results).items() if column.shape}
    if len(columns) > 1 or any(column.dtype.hasobject for column in columns.values()):
        held = ", ".join(f"{name}: {result_arrays.describe(c)}" for name, c in columns.items())
        raise UsageError(
            f"A .npy file holds one array of fixed width, and the results are {held}. "
            "Merge them into a .h5 or .tsv file instead."
        )
    column = next(iter(columns.values()), Column(np.dtype(float), (0,)))
    with open(path, "xb") as file:
        npy.write_header(file, column.dtype, column.shape)
        for _, rows in _slabs(results):
            storage.start_writing(file, file.write(rows.astype(column.dtype, copy=False).tobytes()))


def _describe(array: Any) -> str:
    constant = isinstance(array, h5py.Dataset) and not array.shape
    if not array.shape and not constant:
        raise UsageError("A result is a single value, which has no first axis to be joined along.")
    return result_arrays.describe(array) + (f" {array[()]!r}" if constant else "")


def _slabs(results: Sequence[Result]) -> Iterator[tuple[str, Any]]:
    for result in results:
        with result_arrays.opened(result.path, result.receipt.kind) as arrays:
            for name, array in arrays.items():
                for start, stop in hdf5.slabs(array, 0, array.shape[0]) if array.shape else ():
                    yield name, array[start:stop]
