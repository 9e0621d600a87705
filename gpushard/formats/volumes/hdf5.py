"""Volumes in HDF5."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from gpushard.base import InputError
from gpushard.formats import hdf5
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import (
    Put,
    Target,
    Volume,
    as_attributes,
    chunks,
    named_axes,
    neutral,
)


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    with hdf5.read(path) as file:
        found = {f"/{name}": one for name, one in hdf5.datasets(file) if len(one.shape or ()) > 1}
        name = inner or (next(iter(found)) if len(set(found.values())) == 1 else "")
        if name not in found:
            listed = ", ".join(f"{name} {one.shape}" for name, one in found.items()) or "none"
            raise InputError(f"Name the volume in {path} as {path.name}:/NAME. It holds: {listed}.")
        dataset = found[name]
        metadata = neutral(hdf5.attributes(dataset), hdf5=(name, hdf5.attributes(file)))
        axes, is_chunked = named_axes(metadata.attributes, dataset.shape), bool(dataset.chunks)
        yield Volume(dataset.shape, dataset.dtype, dataset.__getitem__, metadata, axes, is_chunked)


def stored_axes(target: Target, wanted: str) -> str:
    return wanted


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    name, top = target.metadata.native.get("hdf5", ("data", {}))
    layout = {"chunks": chunks(target), "compression": "gzip"} if target.compress else {}
    if not target.compress and target.block != target.shape[: len(target.block)]:
        layout = {"chunks": chunks(target)}
    with hdf5.create(path) as file:
        dataset: h5py.Dataset = file.create_dataset(name, target.shape, target.dtype, **layout)
        hdf5.set_attributes(file, top)
        hdf5.set_attributes(dataset, as_attributes(target))

        def put(box: Box, array: Any) -> None:
            dataset[box.slices] = array

        yield put
