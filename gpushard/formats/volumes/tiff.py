"""Volumes in TIFF. Only the strips or tiles that a box touches are decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gpushard.base import InputError
from gpushard.formats.volumes import raw
from gpushard.formats.volumes.geometry import Box
from gpushard.formats.volumes.volume import Metadata, Put, Target, Volume

_MICRONS = {2: 25400.0, 3: 10000.0, 4: 1000.0, 5: 1.0}  # in each ResolutionUnit


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        shape, axes, page = tuple(series.shape), series.axes, series.keyframe
        if len(file.series) > 1 or "C" in axes[:-1]:
            raise InputError(
                f"{path} has the axes {axes} in {len(file.series)} series. Tiling needs one "
                "series, with any channels last."
            )
        get: Any = lambda slices: series.asarray()[slices]  # noqa: E731
        if series.dataoffset is not None:
            dtype = series.dtype.newbyteorder(file.byteorder)
            get = raw.reader(path, series.dataoffset, shape, dtype)
        elif page.axes in ("YX", "YXS") and page.shape in (shape, shape[1:]):
            get = partial(_decoded, series)
        yield Volume(shape, series.dtype, get, _metadata(file, axes), axes[-1] in "SC")


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    metadata, channels = target.metadata, target.shape[len(target.block) :]
    dtype = np.dtype(np.uint8) if target.dtype == bool else target.dtype
    axes = "ZYX"[-len(target.block) :] + "S" * len(channels)
    described: dict[str, Any] = {"axes": axes}
    options: dict[str, Any] = {"photometric": "rgb" if channels == (3,) else "minisblack"}
    if channels and channels != (1,):
        options["planarconfig"] = "contig"
    if sizes := (metadata.voxel_size or ())[: len(target.block)]:
        described |= {"unit": metadata.unit or "pixel"} | (
            {"spacing": sizes[0]} if sizes[2:] else {}
        )
        if len(sizes) > 1 and min(sizes) > 0:
            options |= {"resolution": (1 / sizes[-1], 1 / sizes[-2]), "resolutionunit": "NONE"}
    # ImageJ's flavour is the one from which viewers take the spacing. It drops axes of length 1.
    imagej = bool(sizes) and dtype.char in "BHhf" and not channels and min(target.shape) > 1
    offset, _ = tifffile.imwrite(
        path,
        shape=target.shape,
        dtype=dtype,
        imagej=imagej,
        metadata=described,
        returnoffset=True,
        **options,
    )
    yield raw.writer(path, offset, target.shape, dtype)


def _metadata(file: Any, axes: str) -> Metadata:
    page = file.pages.first
    described = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    x, y = page.resolution
    unit, scale = described.get("unit"), 1.0
    if not unit and page.resolutionunit in _MICRONS and (x, y) != (1, 1):
        unit, scale = "um", _MICRONS[page.resolutionunit]
    if not (x and y) or (not unit and (x, y) == (1, 1) and "spacing" not in described):
        return Metadata()
    depth = [float(described.get("spacing", 1))] * (len(axes.rstrip("SC")) == 3)
    return Metadata((*depth, scale / y, scale / x), unit)


def _decoded(series: Any, slices: tuple[slice, ...]) -> Any:
    slices += tuple(slice(0, length) for length in series.shape[len(slices) :])
    if tuple(series.shape) == series.keyframe.shape:
        return _part(series.pages[0], slices)
    return np.stack(
        [_part(series.pages[z], slices[1:]) for z in range(slices[0].start, slices[0].stop)]
    )


def _part(page: Any, slices: tuple[slice, ...]) -> Any:
    key = page.keyframe
    wanted = Box.of([(one.start, one.stop) for one in slices[:2]])
    height, width = (
        (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
    )
    found = np.zeros((*wanted.shape, key.samplesperpixel), key.dtype)
    (top, bottom), (left, right) = wanted.spans
    for y, x in product(
        range(top - top % height, bottom, height), range(left - left % width, right, width)
    ):
        index = y // height * -(-key.imagewidth // width) + x // width
        if size := page.databytecounts[index]:
            page.parent.filehandle.seek(page.dataoffsets[index])
            segment = key.decode(
                page.parent.filehandle.read(size), index, jpegtables=key.jpegtables
            )[0][0]
            here = Box((y, x), (y + height, x + width))
            shared = wanted.overlap(here) or wanted
            found[shared.within(wanted)] = segment[shared.within(here)]
    return found[..., slices[2]] if key.axes == "YXS" else found[..., 0]
