"""Volumes in Zarr and N5, through TensorStore and in its order of axes."""

import errno
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from gpushard.base import storage
from gpushard.formats import array_folders
from gpushard.formats.volumes import axes as named, ome_zarr
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.formats.volumes.volume import (
    Put,
    Target,
    Volume,
    as_attributes,
    chunks,
    named_axes,
    neutral,
)

_N5_KEYS = ("dimensions", "blockSize", "dataType", "compression", "n5")


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    level = ome_zarr.find(path)
    array = level.path if level and not _is_array(path) else path
    if array_folders.is_n5(array) and not array_folders.is_zarr(array):
        saved = storage.read_json(array / "attributes.json")
        driver, attributes = "n5", {key: saved[key] for key in saved if key not in _N5_KEYS}
    elif (array / "zarr.json").exists():
        driver, attributes = "zarr3", storage.read_json(array / "zarr.json").get("attributes", {})
    else:
        own = array / ".zattrs"
        driver, attributes = "zarr", storage.read_json(own) if own.exists() else {}
    volume = ts.open(_spec(driver, array), read=True).result()
    metadata, axes = neutral(attributes, driver=driver), named_axes(attributes, volume.shape)
    if level:
        metadata, axes = replace(level.metadata, native=metadata.native), level.axes
    files = partial(_files, volume.shape, volume.chunk_layout.write_chunk.shape)
    yield Volume(
        volume.shape,
        volume.dtype.numpy_dtype,
        lambda slices: volume[slices].read().result(),
        metadata,
        axes,
        is_chunked=True,
        files=lambda slices: (array.relative_to(path) / file for file in files(slices)),
    )


def _is_array(path: Path) -> bool:
    if (path / "zarr.json").exists():
        return "shape" in storage.read_json(path / "zarr.json")
    return (path / ".zarray").exists()


def stored_axes(target: Target, wanted: str) -> str:
    return named.in_order(ome_zarr.ORDER, wanted) if target.is_ome else wanted


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    driver = (
        "zarr3" if (format, target.metadata.native.get("driver")) == ("zarr", "zarr3") else format
    )
    is_ome = target.is_ome and format == "zarr"
    given = target.metadata.attributes if is_ome else as_attributes(target)
    attributes = json.loads(json.dumps(given, default=_plain))
    if target.dtype == bool and (is_ome or format == "n5"):
        target = replace(target, dtype=np.dtype(np.uint8))
    volume = _new(path / "0" if is_ome else path, driver, target, {} if is_ome else attributes)

    def put(box: Box, array: Any) -> None:
        with _writable():
            volume[box.slices].write(array.astype(target.dtype, copy=False)).result()

    yield put
    if is_ome:
        _add_levels(path, driver, target, volume)
        ome_zarr.describe(path, target, attributes, zarr3=driver == "zarr3")


def _new(path: Path, driver: str, target: Target, attributes: dict[str, Any]) -> Any:
    own: dict[str, dict[str, Any]] = {
        "n5": {key: value for key, value in attributes.items() if key not in _N5_KEYS},
        "zarr3": {"attributes": attributes, "codecs": [{"name": "zstd"}]},
        "zarr": {},
    }
    if target.is_ome:
        own["zarr"]["dimension_separator"] = "/"
        own["zarr3"]["dimension_names"] = list(target.axes.lower())
    with _writable():
        volume = ts.open(
            {**_spec(driver, path), "metadata": own[driver]},
            create=True,
            dtype=target.dtype,
            shape=target.shape,
            fill_value=None if driver == "n5" else target.dtype.type(0),
            chunk_layout=ts.ChunkLayout(chunk_shape=list(map(min, chunks(target), target.shape))),
            context=ts.Context({"file_io_sync": False}),  # `merge` syncs them all at the end
        ).result()
    if driver == "zarr" and attributes:
        (path / ".zattrs").write_text(json.dumps(attributes))
    return volume


def _add_levels(path: Path, driver: str, target: Target, volume: Any) -> None:
    """Each is made from the one before, a few chunks at a time. Labels are not averaged."""
    for number, (finer, own) in enumerate(pairwise(ome_zarr.factors(target)), 1):
        steps = [new // old for new, old in zip(own, finer, strict=True)]
        smaller = ts.downsample(volume, steps, "mode" if target.compress else "mean")
        volume = _new(path / str(number), driver, replace(target, shape=smaller.shape), {})
        block = [length * step for length, step in zip(chunks(target), steps, strict=True)]
        grid = Grid(smaller.shape, block, [0] * len(block), [1] * len(block))
        for box in map(grid.core, range(len(grid))):
            with _writable():
                volume[box.slices].write(smaller[box.slices].read().result()).result()


def _files(shape: Sequence[int], chunk: Sequence[int], slices: tuple[slice, ...]) -> Iterator[Path]:
    """The metadata, and the chunks that a part touches, in each way that they may be named."""
    yield from map(Path, (".zarray", "zarr.json", "attributes.json"))
    spans = [(one.start, one.stop) for one in slices] + [(0, size) for size in shape[len(slices) :]]
    ranges = (
        range(a // size, (b - 1) // size + 1) for (a, b), size in zip(spans, chunk, strict=True)
    )
    for position in product(*ranges):
        words = list(map(str, position))
        yield from (Path(mark.join(key)) for mark in "./" for key in (words, ["c", *words]))


def _spec(driver: str, path: Path) -> dict[str, Any]:
    """TensorStore refuses a path with .. in it."""
    return {"driver": driver, "kvstore": {"driver": "file", "path": f"{path.resolve()}/"}}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def _writable() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's one exception
        reason = str(error).partition(" [")[0]
        raise OSError(
            errno.ENOSPC if "RESOURCE_EXHAUSTED" in reason else errno.EIO, reason
        ) from error
