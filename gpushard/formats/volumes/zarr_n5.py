"""Read and write volumes in Zarr and N5. This module implements `protocols.VolumeFormat`.

All access goes through TensorStore, and the axes are in the order that TensorStore gives them.
"""

import errno
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import tensorstore as ts

from gpushard.base import storage
from gpushard.base.json_types import JsonObject
from gpushard.formats import array_folders
from gpushard.formats.volumes import axis_order, ome_zarr
from gpushard.formats.volumes.geometry import Box, Grid, cells_touching
from gpushard.formats.volumes.volume import (
    Put,
    Target,
    Volume,
    attributes_for,
    axes_from_attributes,
    chunk_shape,
    metadata_from_attributes,
)

#: The keys that describe an N5 array itself. N5 stores them together with the free attributes.
_N5_RESERVED_KEYS = ("dimensions", "blockSize", "dataType", "compression", "n5")
#: The key in `Metadata.native` for the TensorStore driver with which the input was read.
_NATIVE_KEY = "driver"
_METADATA_FILES = (".zarray", "zarr.json", "attributes.json")


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    """Open a Zarr or N5 array, or the full resolution of an OME-Zarr image."""
    level = ome_zarr.find_level(path)
    array_path = level.path if level and not _is_zarr_array(path) else path
    driver, attributes = _read_driver_and_attributes(array_path)
    store = ts.open(_spec(driver, array_path), read=True).result()
    metadata = metadata_from_attributes(attributes, native={_NATIVE_KEY: driver})
    axes = axes_from_attributes(attributes, store.shape)
    if level:
        metadata = replace(level.metadata, native=metadata.native)
        axes = level.axes
    shape = store.shape
    stored_chunk_shape = store.chunk_layout.write_chunk.shape

    def files(slices: tuple[slice, ...]) -> Iterator[Path]:
        for file in _possible_files(shape, stored_chunk_shape, slices):
            yield array_path.relative_to(path) / file

    yield Volume(
        shape,
        store.dtype.numpy_dtype,
        get=lambda slices: store[slices].read().result(),
        metadata=metadata,
        axes=axes,
        is_chunked=True,
        files=files,
    )


def _is_zarr_array(path: Path) -> bool:
    if (path / "zarr.json").exists():
        return "shape" in storage.read_json(path / "zarr.json")
    return (path / ".zarray").exists()


def _read_driver_and_attributes(path: Path) -> tuple[str, JsonObject]:
    """Return the name of the TensorStore driver for an array, and the array's free attributes."""
    if array_folders.is_n5(path) and not array_folders.is_zarr(path):
        return "n5", _without_n5_keys(storage.read_json(path / "attributes.json"))
    if (path / "zarr.json").exists():
        return "zarr3", storage.read_json(path / "zarr.json").get("attributes", {})
    if (path / ".zattrs").exists():
        return "zarr", storage.read_json(path / ".zattrs")
    return "zarr", {}


def _without_n5_keys(attributes: JsonObject) -> JsonObject:
    return {key: value for key, value in attributes.items() if key not in _N5_RESERVED_KEYS}


def stored_axes(target: Target, preferred_axes: str) -> str:
    """Return `preferred_axes`, or the same axes in OME-Zarr's fixed order for an OME target."""
    return axis_order.in_order(ome_zarr.ORDER, preferred_axes) if target.is_ome else preferred_axes


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    """Create a Zarr or N5 array, or an OME-Zarr image, whose pyramid is added at the end.

    A Zarr output has version 3 if the input had version 3, and otherwise version 2.
    """
    is_input_zarr3 = target.metadata.native.get(_NATIVE_KEY) == "zarr3"
    driver = "zarr3" if format == "zarr" and is_input_zarr3 else format
    is_ome = target.is_ome and format == "zarr"
    attributes = target.metadata.attributes if is_ome else attributes_for(target)
    attributes = json.loads(json.dumps(attributes, default=_to_json_value))
    if target.dtype == bool and (is_ome or format == "n5"):
        target = replace(target, dtype=np.dtype(np.uint8))
    if is_ome:
        store = _create_array(path / "0", driver, target, attributes={})
    else:
        store = _create_array(path, driver, target, attributes)

    def put(box: Box, array: np.ndarray) -> None:
        with _write_errors_as_os_errors():
            store[box.slices].write(array.astype(target.dtype, copy=False)).result()

    yield put
    if is_ome:
        _write_pyramid(path, driver, target, store)
        ome_zarr.write_group(path, target, attributes, zarr3=driver == "zarr3")


def _create_array(
    path: Path, driver: str, target: Target, attributes: JsonObject
) -> ts.TensorStore:
    metadata_by_driver: dict[str, JsonObject] = {
        "n5": _without_n5_keys(attributes),
        "zarr3": {"attributes": attributes, "codecs": [{"name": "zstd"}]},
        "zarr": {},
    }
    if target.is_ome:
        metadata_by_driver["zarr"]["dimension_separator"] = "/"
        metadata_by_driver["zarr3"]["dimension_names"] = list(target.axes.lower())
    with _write_errors_as_os_errors():
        clipped_chunk_shape = list(map(min, chunk_shape(target), target.shape))
        store = ts.open(
            {**_spec(driver, path), "metadata": metadata_by_driver[driver]},
            create=True,
            dtype=target.dtype,
            shape=target.shape,
            fill_value=None if driver == "n5" else target.dtype.type(0),
            chunk_layout=ts.ChunkLayout(chunk_shape=clipped_chunk_shape),
            context=ts.Context({"file_io_sync": False}),  # The merge syncs all files at the end.
        ).result()
    if driver == "zarr" and attributes:
        (path / ".zattrs").write_text(json.dumps(attributes))
    return store


def _write_pyramid(path: Path, driver: str, target: Target, store: ts.TensorStore) -> None:
    """Compute and write each reduced level from the previous level, a few chunks at a time."""
    method = "mode" if target.compress else "mean"  # Labels must not be averaged.
    factor_pairs = pairwise(ome_zarr.pyramid_factors(target))
    for number, (previous_factors, factors) in enumerate(factor_pairs, 1):
        steps = [new // old for new, old in zip(factors, previous_factors, strict=True)]
        reduced = ts.downsample(store, steps, method)
        level_target = replace(target, shape=reduced.shape)
        store = _create_array(path / str(number), driver, level_target, attributes={})
        block = [side * step for side, step in zip(chunk_shape(target), steps, strict=True)]
        grid = Grid(reduced.shape, block, halo=[0] * len(block), align=[1] * len(block))
        for index in range(len(grid)):
            slices = grid.core(index).slices
            with _write_errors_as_os_errors():
                store[slices].write(reduced[slices].read().result()).result()


def _possible_files(
    shape: Sequence[int], stored_chunk_shape: Sequence[int], slices: tuple[slice, ...]
) -> Iterator[Path]:
    """Yield every name that the metadata files, and the chunks that `slices` touch, may have."""
    yield from map(Path, _METADATA_FILES)
    spans = [(part.start, part.stop) for part in slices]
    spans += [(0, length) for length in shape[len(slices) :]]
    for position in cells_touching(spans, stored_chunk_shape):
        coordinates = list(map(str, position))
        # The chunk at (0, 1) may be named 0.1, c.0.1, 0/1 or c/0/1.
        for separator in "./":
            yield Path(separator.join(coordinates))
            yield Path(separator.join(["c", *coordinates]))


def _spec(driver: str, path: Path) -> JsonObject:
    """Return TensorStore's specification of an array."""
    # The path is resolved because TensorStore rejects a path that contains "..".
    return {"driver": driver, "kvstore": {"driver": "file", "path": f"{path.resolve()}/"}}


def _to_json_value(value: object) -> object:
    """Convert an attribute that `json` cannot serialise, such as bytes or a NumPy array."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def _write_errors_as_os_errors() -> Iterator[None]:
    """Convert ValueError, which TensorStore raises for every failure, to an OSError."""
    try:
        yield
    except ValueError as error:
        reason, _, _ = str(error).partition(" [")  # TensorStore appends details in brackets.
        code = errno.ENOSPC if "RESOURCE_EXHAUSTED" in reason else errno.EIO
        raise OSError(code, reason) from error
