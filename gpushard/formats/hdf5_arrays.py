"""Select, read and write HDF5 datasets. This module implements `protocols.ArrayFormat`."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import h5py

from gpushard.base import InputError, UsageError, reading
from gpushard.formats import hdf5, hdf5_dialects
from gpushard.formats.arrays import Arrays, ArraySpec, Contents, Members, Selection

_MAX_DATASETS_LISTED = 30


def choose(path: Path, inner: str | None, names: Sequence[str], *, as_stored: bool) -> Selection:
    """Return the datasets that the user selected with FILE:/`inner` and with --dataset `names`.

    Raise UsageError if the file has several datasets and the user selected none. Unless `as_stored`
    is set, raise InputError for a dataset whose first axis is not the records.
    """
    members, grouped = _resolve_members(path, inner, names)
    with reading(path), hdf5.open_for_reading(path) as file:
        if len(members) > 1 and not grouped:
            first_member = next(iter(members.values()))
            is_in_subgroup = first_member.count("/") > 1
            if is_in_subgroup and not as_stored:
                # If the group is a sparse matrix or a pandas table, this gives a clearer error.
                hdf5_dialects.check(path, file, first_member)
            raise UsageError(
                f"{path} holds several datasets: {_list_datasets(file)}. Select one dataset with "
                f"{path.name}:/NAME, several with --dataset, or a whole group with "
                f"{path.name}:/GROUP. To select the whole file, use {path.name}:/."
            )
        if not as_stored:
            for member in members.values():
                hdf5_dialects.check(path, file, member)
    with opened(path, members) as arrays:
        return Selection(members, grouped, _linked_files(path, arrays))


@contextmanager
def opened(path: Path, members: Members | None = None) -> Iterator[Arrays]:
    """Open the datasets in `members`, or every dataset if there are no members."""
    with reading(path):
        file = hdf5.open_for_reading(path, separate_driver=True)
    with file:
        with reading(path):
            if members:
                arrays = {name: file[inner] for name, inner in members.items()}
            else:
                arrays = dict(hdf5.datasets(file))
        yield arrays


def attributes(array: h5py.Dataset) -> bytes:
    """Serialise a dataset's attributes as a small compressed HDF5 file, or b"" if it has none."""
    values = hdf5.attributes(array)
    if not values:
        return b""
    buffer = BytesIO()
    with h5py.File(buffer, "w") as file:
        hdf5.set_attributes(file, values)
    return zlib.compress(buffer.getvalue())


def check(columns: Mapping[str, ArraySpec]) -> None:
    """Raise UsageError if HDF5 cannot hold these arrays, by creating them in memory."""
    with h5py.File(BytesIO(), "w") as file:
        _create_datasets(file, columns)


def write(path: Path, contents: Contents) -> None:
    """Create a file with one dataset for each column."""
    with hdf5.create(path) as file:
        _create_datasets(file, contents.columns)
        _write_attributes(file, contents)
        rows_written: Counter[str] = Counter()
        for name, rows in contents.slabs:
            hdf5.write_rows(file[name], rows_written[name], rows)
            rows_written[name] += len(rows)


def _create_datasets(file: h5py.File, columns: Mapping[str, ArraySpec]) -> None:
    for name, column in columns.items():
        try:
            dtype = hdf5.storable_dtype(column.dtype)
            file.create_dataset(name, column.shape, dtype, data=column.constant)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"HDF5 cannot hold the result {name!r} ({error}). Merge into a .tsv instead."
            ) from error


def _write_attributes(file: h5py.File, contents: Contents) -> None:
    """Write the columns' attributes, the attributes from `contents.like`, and the provenance."""
    for name, column in contents.columns.items():
        if column.attributes:
            with h5py.File(BytesIO(zlib.decompress(column.attributes))) as saved:
                hdf5.copy_attributes(saved, file[name])
    if contents.like:
        with hdf5.open_for_reading(contents.like) as original:
            for name in contents.described:
                hdf5.copy_attributes(original[name], file[name])
    for key, value in contents.provenance.items():
        file.attrs[f"gpushard_{key}"] = value if isinstance(value, str | int) else json.dumps(value)


def _resolve_members(
    path: Path, inner: str | None, names: Sequence[str]
) -> tuple[dict[str, str], bool]:
    """Return the values of `Selection.members` and `Selection.grouped` for the user's selection."""
    with reading(path):
        file = hdf5.open_for_reading(path)
    with file:
        base = _look_up(file, inner or "/", path)
        if isinstance(base, h5py.Dataset):
            if names:
                raise UsageError(f"{path}:{inner} is already a dataset, so leave out --dataset.")
            return {str(inner).strip("/"): str(inner)}, False

        # The worker receives a dict if the user named several datasets, or any group.
        grouped = len(names) > 1 if names else bool(inner)
        base_path = (inner or "").rstrip("/")
        members = {}
        # Without --dataset, the empty name selects the base group itself.
        for name in names or [""]:
            name = name.strip("/")
            item = _look_up(base, name or ".", path)
            if isinstance(item, h5py.Group):
                keys = [f"{name}/{child}".strip("/") for child in _datasets_with_rows(item)]
                if names:
                    grouped = True
            else:
                keys = [name]
            for key in keys:
                members[key] = f"{base_path}/{key}"
        if not members:
            raise InputError(f"{path} is empty: it holds no dataset with rows.")
        return members, grouped


def _linked_files(path: Path, arrays: Arrays) -> list[Path]:
    """Return the other files that the arrays read through external links and virtual datasets."""
    files = []
    for name, array in arrays.items():
        if isinstance(array, h5py.Dataset):
            files += _files_of_dataset(array)
        if missing := [file for file in files if not file.exists()]:
            # HDF5 would silently return the fill value in place of the missing data.
            raise InputError(
                f"The virtual dataset {path}:/{name} needs {missing[0]}, which is missing."
            )
    return [file for file in files if not os.path.samefile(file, path)]


def _files_of_dataset(dataset: h5py.Dataset) -> list[Path]:
    """Return the file that contains a dataset, followed by the sources of a virtual dataset."""
    containing_file = Path(dataset.file.filename)
    files = [containing_file]
    if dataset.is_virtual:
        for source in dataset.virtual_sources():
            if source.file_name != ".":  # "." stands for the containing file
                files.append(containing_file.parent / source.file_name)
    return files


def _look_up(group: h5py.Group, name: str, path: Path) -> h5py.HLObject:
    """Return `group[name]`, or raise a UsageError that lists the file's datasets."""
    try:
        return group[name]
    except (KeyError, OSError, RuntimeError):
        problem = "is a broken link" if group.get(name, getlink=True) else "does not exist"
        raise UsageError(
            f"{name} {problem} in {path}. Its datasets are: {_list_datasets(group.file)}."
        ) from None


def _datasets_with_rows(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Return the datasets that have axes, by path. A dataset with several links appears once."""
    first_paths: dict[h5py.Dataset, str] = {}
    for name, dataset in hdf5.datasets(group):
        if dataset.shape:
            first_paths.setdefault(dataset, name)
    return {name: dataset for dataset, name in first_paths.items()}


def _list_datasets(file: h5py.File) -> str:
    """List the paths and shapes of a file's datasets, for an error message."""
    entries = [f"/{name} {dataset.shape}" for name, dataset in _datasets_with_rows(file).items()]
    if len(entries) > _MAX_DATASETS_LISTED:
        entries = [*entries[:_MAX_DATASETS_LISTED], "..."]
    return ", ".join(entries) or "none"
