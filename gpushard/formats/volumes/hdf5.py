"""Read and write volumes in HDF5. This module implements `protocols.VolumeFormat`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from gpushard.base import InputError
from gpushard.formats import hdf5
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import (
    Put,
    Target,
    Volume,
    attributes_for,
    axes_from_attributes,
    chunk_shape,
    metadata_from_attributes,
)

#: The key in `Metadata.native` for the dataset's path and the attributes of the whole file.
_NATIVE_KEY = "hdf5"


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    """Open the dataset at `inner`, or else the file's only dataset that has several axes."""
    with hdf5.open_for_reading(path) as file:
        name, dataset = _find_dataset(path, file, inner)
        attributes = hdf5.attributes(dataset)
        native: dict[str, object] = {_NATIVE_KEY: (name, hdf5.attributes(file))}
        yield Volume(
            dataset.shape,
            dataset.dtype,
            get=dataset.__getitem__,
            metadata=metadata_from_attributes(attributes, native),
            axes=axes_from_attributes(attributes, dataset.shape),
            is_chunked=bool(dataset.chunks),
        )


def _find_dataset(path: Path, file: h5py.File, inner: str | None) -> tuple[str, h5py.Dataset]:
    """Return the path and the dataset of the volume, or raise an error that lists the choices."""
    volumes = {
        f"/{name}": dataset for name, dataset in hdf5.datasets(file) if len(dataset.shape or ()) > 1
    }
    # Several links may lead to one dataset, so count the distinct datasets.
    if not inner and len(set(volumes.values())) == 1:
        inner = next(iter(volumes))
    if inner is None or inner not in volumes:
        listing = ", ".join(f"{name} {dataset.shape}" for name, dataset in volumes.items())
        raise InputError(
            f"Name the volume in {path} as {path.name}:/NAME. It holds: {listing or 'none'}."
        )
    return inner, volumes[inner]


def stored_axes(target: Target, preferred_axes: str) -> str:
    """Return `preferred_axes`, because HDF5 can store any order."""
    return preferred_axes


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    """Create a file with one dataset, which has the input's dataset name if the input was HDF5."""
    name, file_attributes = target.metadata.native.get(_NATIVE_KEY, ("data", {}))
    is_written_in_parts = target.block != target.shape[: len(target.block)]
    storage_options: dict[str, object] = {}
    if target.compress or is_written_in_parts:
        storage_options["chunks"] = chunk_shape(target)
    if target.compress:
        storage_options["compression"] = "gzip"
    with hdf5.create(path) as file:
        dataset = file.create_dataset(name, target.shape, target.dtype, **storage_options)
        hdf5.set_attributes(file, file_attributes)
        hdf5.set_attributes(dataset, attributes_for(target))

        def put(box: Box, array: np.ndarray) -> None:
            dataset[box.slices] = array

        yield put
