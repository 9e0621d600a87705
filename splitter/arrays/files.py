"""Open the arrays of an HDF5 or .npy input, and decide which the user means."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpushard.base.errors import InputError, UsageError
from gpushard.formats import hdf5
from gpushard.formats import kinds as formats
from gpushard.formats.npy import NpyFile

_LISTED = 30


@contextmanager
def opened(path: Path, members: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """`members` maps the names that a worker sees to the datasets' paths."""
    if formats.of_file(path) == "npy":
        with _readable(path):
            array = NpyFile(path)
        yield dict.fromkeys(members, array)
        return
    with _readable(path):
        file = hdf5.read(path)
    with file:
        with _readable(path):
            found = {name: file[inner] for name, inner in members.items()}
        yield found


def rows(array: Any, start: int, stop: int, path: Path) -> Any:
    with _readable(f"{path}, rows {start:,} to {stop:,},"):
        return np.asarray(array[start:stop])


def choose(path: Path, inner: str | None, wanted: Sequence[str]) -> tuple[dict[str, str], bool]:
    """The members, and whether a worker gets them as a dict."""
    if formats.of_file(path) == "npy":
        if inner or wanted:
            raise UsageError(f"{path} is a .npy file, which has no datasets to name.")
        return {"data": ""}, False
    with _readable(path):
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
        if len(members) > 1 and not grouped:
            raise UsageError(
                f"{path} holds several datasets: {_listing(file)}. Name one as {path.name}:/NAME, "
                f"several with --dataset, or all of a group's as {path.name}:/GROUP "
                f"(here {path.name}:/)."
            )
        return members, grouped


def linked_files(path: Path, arrays: Mapping[str, Any]) -> list[Path]:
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


@contextmanager
def _readable(place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        if getattr(error, "errno", None):
            raise  # the file system's fault, not the file's
        raise InputError(
            f"{place} cannot be read ({error}). It may be cut off or damaged, or need a filter "
            "that HDF5_PLUGIN_PATH must point to."
        ) from error
