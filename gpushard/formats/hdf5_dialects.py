"""Recognise HDF5 whose datasets are not what they seem, by what its writer has noted in it."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import h5py

from gpushard.base import InputError

_SPARSE = ("csr_matrix", "csc_matrix")
#: An attribute that a column-major writer leaves on a dataset or on the file, and that writer.
_COLUMN_MAJOR = {"MATLAB_class": "MATLAB", "rhdf5-NA.OK": "R's rhdf5"}
_JULIA = (b"Julia data file", b"HDF5-based Julia")


def check(path: Path, file: h5py.File, inner: str) -> None:
    """Refuse the dataset at `inner` unless its first axis is one of records."""
    place = PurePosixPath("/", inner)
    dataset = file[str(place)]
    for group in (file[str(above)] for above in place.parents):
        if _is_sparse(group):
            raise _refusal(
                f"{path}:{group.name} is a sparse matrix, whose datasets are not rows",
                "Save it dense, for example with scipy's `toarray`",
            )
        # One block of pandas' fixed format is a plain matrix, and must have been named on purpose.
        if "pandas_type" in group.attrs and not re.fullmatch(r"block\d+_values", place.name):
            raise _refusal(
                f"{path}:{group.name} is a pandas table, whose columns are regrouped by type",
                "Convert it with `pandas.read_hdf(...).to_parquet(...)`",
            )
    if len(dataset.shape or ()) < 2:
        return
    if "LOOM_SPEC_VERSION" in file.attrs or {"row_attrs", "col_attrs", "matrix"} <= file.keys():
        raise _refusal(
            f"{path} is a loom file, whose matrices have a row for each gene",
            "Save them transposed",
        )
    if writer := _column_major_writer(path, dataset):
        raise _refusal(
            f"{path}:{place} was written by {writer}, which stores the axes in reverse order: "
            f"{list(dataset.shape[::-1])} is stored as {list(dataset.shape)}",
            "Save it transposed, or as Parquet or CSV",
        )


def _is_sparse(group: h5py.Group) -> bool:
    encoding = group.attrs.get("encoding-type", "")
    encoding = encoding.decode() if isinstance(encoding, bytes) else str(encoding)
    marked = encoding in _SPARSE or {"h5sparse_format", "MATLAB_sparse"} & group.attrs.keys()
    return bool(marked) or all(name in group for name in ("data", "indices", "indptr"))


def _column_major_writer(path: Path, dataset: Any) -> str | None:
    for mark, writer in _COLUMN_MAJOR.items():
        if mark in dataset.attrs:
            return writer
    with open(path, "rb") as file:
        return "Julia" if file.read(16).startswith(_JULIA) else None


def _refusal(what: str, remedy: str) -> InputError:
    return InputError(
        f"{what}. {remedy}. Only if the stored first axis really is your records, and the worker "
        "expects them as they are stored, say --as-stored."
    )
