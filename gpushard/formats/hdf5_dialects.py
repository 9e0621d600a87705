"""Reject HDF5 datasets whose first axis is not the records, such as parts of a sparse matrix.

Such datasets are recognised by the attributes and names that each program leaves in its files.
"""

import re
from pathlib import Path, PurePosixPath

import h5py

from gpushard.base import InputError

_SPARSE_ENCODINGS = ("csr_matrix", "csc_matrix")
#: Maps an attribute of a dataset to the column-major program that writes that attribute.
_COLUMN_MAJOR_ATTRIBUTES = {"MATLAB_class": "MATLAB", "rhdf5-NA.OK": "R's rhdf5"}
#: The first bytes of the files that Julia, which is also column-major, writes.
_JULIA_MAGIC = (b"Julia data file", b"HDF5-based Julia")
_JULIA_MAGIC_BYTES = 16


def check(path: Path, file: h5py.File, inner: str) -> None:
    """Raise InputError if the first axis of the dataset at `inner` is not the records."""
    dataset_path = PurePosixPath("/", inner)
    dataset = file[str(dataset_path)]
    # A block of pandas' fixed format is a plain matrix, which the user must have named on purpose.
    is_pandas_block = re.fullmatch(r"block\d+_values", dataset_path.name)
    for parent_path in dataset_path.parents:
        group = file[str(parent_path)]
        if _is_sparse_matrix(group):
            raise _not_records_error(
                f"{path}:{group.name} is a sparse matrix, whose datasets are not rows",
                "Save it as a dense matrix, for example with scipy's `toarray`",
            )
        if "pandas_type" in group.attrs and not is_pandas_block:
            raise _not_records_error(
                f"{path}:{group.name} is a pandas table, whose columns are regrouped by type",
                "Convert it with `pandas.read_hdf(...).to_parquet(...)`",
            )
    if len(dataset.shape or ()) < 2:
        return
    if "LOOM_SPEC_VERSION" in file.attrs or {"row_attrs", "col_attrs", "matrix"} <= file.keys():
        raise _not_records_error(
            f"{path} is a loom file, whose matrices have a row for each gene",
            "Save the matrices transposed",
        )
    if writer := _column_major_writer(path, dataset):
        raise _not_records_error(
            f"{path}:{dataset_path} was written by {writer}, which stores the axes in reverse "
            f"order: {list(dataset.shape[::-1])} is stored as {list(dataset.shape)}",
            "Save it transposed, or as Parquet or CSV",
        )


def _is_sparse_matrix(group: h5py.Group) -> bool:
    encoding = group.attrs.get("encoding-type", "")
    encoding = encoding.decode() if isinstance(encoding, bytes) else str(encoding)
    if encoding in _SPARSE_ENCODINGS:
        return True
    if {"h5sparse_format", "MATLAB_sparse"} & group.attrs.keys():
        return True
    return all(name in group for name in ("data", "indices", "indptr"))


def _column_major_writer(path: Path, dataset: h5py.Dataset) -> str | None:
    """Return the name of the column-major program that wrote a dataset, or None."""
    for attribute, writer in _COLUMN_MAJOR_ATTRIBUTES.items():
        if attribute in dataset.attrs:
            return writer
    with open(path, "rb") as file:
        return "Julia" if file.read(_JULIA_MAGIC_BYTES).startswith(_JULIA_MAGIC) else None


def _not_records_error(problem: str, advice: str) -> InputError:
    return InputError(
        f"{problem}. {advice}. Use --as-stored only if the stored first axis really is your "
        "records and the worker expects that layout."
    )
