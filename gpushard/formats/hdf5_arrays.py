"""HDF5 as a file of arrays: choose its datasets, read them, and write new ones."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import h5py

from gpushard.base import InputError, UsageError, reading
from gpushard.formats import hdf5, hdf5_dialects
from gpushard.formats.arrays import Arrays, Column, Contents, Members, Selection

_LISTED = 30


def choose(path: Path, inner: str | None, wanted: Sequence[str], *, as_stored: bool) -> Selection:
    members, grouped = _members(path, inner, wanted)
    with reading(path), hdf5.read(path) as file:
        if len(members) > 1 and not grouped:
            if not as_stored and (top := next(iter(members.values()))).count("/") > 1:
                hdf5_dialects.check(path, file, top)  # which explains such a file better
            raise UsageError(
                f"{path} holds several datasets: {_listing(file)}. Name one as {path.name}:/NAME, "
                f"several with --dataset, or all of a group's as {path.name}:/GROUP "
                f"(here {path.name}:/)."
            )
        for member in () if as_stored else members.values():
            hdf5_dialects.check(path, file, member)
    with opened(path, members) as arrays:
        return Selection(members, grouped, _linked_files(path, arrays))


@contextmanager
def opened(path: Path, members: Members | None = None) -> Iterator[Arrays]:
    with reading(path):
        file = hdf5.read(path, apart=True)
    with file:
        with reading(path):
            chosen = {name: file[inner] for name, inner in (members or {}).items()}
            found = chosen or dict(hdf5.datasets(file))
        yield found


def attributes(array: Any) -> bytes:
    """Return a small HDF5 file that has the dataset's attributes, or nothing if there are none."""
    if not (found := hdf5.attributes(array)):
        return b""
    image = BytesIO()
    with h5py.File(image, "w") as file:
        hdf5.set_attributes(file, found)
    return zlib.compress(image.getvalue())


def check(columns: Mapping[str, Column]) -> None:
    with h5py.File(BytesIO(), "w") as file:
        _create(file, columns)


def write(path: Path, contents: Contents) -> None:
    with hdf5.create(path) as file:
        _create(file, contents.columns)
        for name, column in contents.columns.items():
            if column.attributes:
                with h5py.File(BytesIO(zlib.decompress(column.attributes))) as image:
                    hdf5.copy_attributes(image, file[name])
        if contents.like:
            with hdf5.read(contents.like) as original:
                for name in contents.described:
                    hdf5.copy_attributes(original[name], file[name])
        for key, value in contents.provenance.items():
            plain = isinstance(value, str | int)
            file.attrs[f"gpushard_{key}"] = value if plain else json.dumps(value)
        filled: Counter[str] = Counter()
        for name, rows in contents.slabs:
            hdf5.put(file[name], filled[name], rows)
            filled[name] += len(rows)


def _create(file: h5py.File, columns: Mapping[str, Column]) -> None:
    for name, column in columns.items():
        try:
            file.create_dataset(name, column.shape, hdf5.storable(column.dtype), column.constant)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"HDF5 cannot hold the result {name!r} ({error}). Merge into a .tsv instead."
            ) from error


def _members(path: Path, inner: str | None, wanted: Sequence[str]) -> tuple[dict[str, str], bool]:
    with reading(path):
        file = hdf5.read(path)
    with file:
        top = _member(file, inner or "/", path)
        if isinstance(top, h5py.Dataset):
            if wanted:
                raise UsageError(f"{path}:{inner} is a dataset already, so leave out --dataset.")
            return {str(inner).strip("/"): str(inner)}, False
        prefix = (inner or "").rstrip("/")
        members, grouped = {}, len(wanted) > 1 or (bool(inner) and not wanted)
        for name in (name.strip("/") for name in wanted or [""]):
            item = _member(top, name or ".", path)
            below = _candidates(item) if isinstance(item, h5py.Group) else {"": item}
            grouped = grouped or (bool(wanted) and isinstance(item, h5py.Group))
            for key in (f"{name}/{rest}".strip("/") for rest in below):
                members[key] = f"{prefix}/{key}"
        if not members:
            raise InputError(f"{path} is empty: it holds no dataset with rows.")
        return members, grouped


def _linked_files(path: Path, arrays: Mapping[str, Any]) -> list[Path]:
    """The other files that external links and virtual datasets read from."""
    found = []
    for name, array in arrays.items():
        if isinstance(array, h5py.Dataset):
            home = Path(array.file.filename)
            sources = array.virtual_sources() if array.is_virtual else ()
            found += [home, *(home.parent / s.file_name for s in sources if s.file_name != ".")]
        if missing := [file for file in found if not file.exists()]:
            # HDF5 would give the fill value for them, and say nothing.
            raise InputError(
                f"The virtual dataset {path}:/{name} needs {missing[0]}, which is gone."
            )
    return [file for file in found if not os.path.samefile(file, path)]


def _member(group: h5py.Group, name: str, path: Path) -> Any:
    try:
        return group[name]
    except (KeyError, OSError, RuntimeError):
        problem = "is a broken link" if group.get(name, getlink=True) else "does not exist"
        raise UsageError(
            f"{name} {problem} in {path}. Its datasets are: {_listing(group.file)}."
        ) from None


def _candidates(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Each dataset with rows, once, however many links lead to it."""
    names: dict[Any, str] = {}
    for name, dataset in hdf5.datasets(group):
        if dataset.shape:
            names.setdefault(dataset, name)
    return {name: dataset for dataset, name in names.items()}


def _listing(file: h5py.File) -> str:
    found = [f"/{name} {dataset.shape}" for name, dataset in _candidates(file).items()]
    return ", ".join(found[:_LISTED] + ["..."] * (len(found) > _LISTED)) or "none"
