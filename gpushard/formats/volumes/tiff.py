"""Volumes in TIFF: plain, ImageJ's and OME's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from gpushard.base import InputError, UsageError, console
from gpushard.formats.volumes import axes as named, raw, units
from gpushard.formats.volumes.tiff_pages import Pages
from gpushard.formats.volumes.volume import Metadata, Put, Target, Volume

_MEANINGLESS = ((1, 1), (72, 72), (96, 96))  # what programs write when they know no resolution
_MICRONS = {2: 25400.0, 3: 10000.0, 4: 1000.0, 5: 1.0}  # in each ResolutionUnit


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    stat = path.stat()
    yield _volume(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=4)
def _volume(path: Path, _stamp: tuple[int, ...]) -> Volume:
    """It is kept, as finding the pages takes a time that grows with their number."""
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        if len(file.series) > 1:
            raise InputError(
                f"{path} holds {len(file.series)} separate images, and tiling needs one. Save each "
                "by itself, and use --each."
            )
        get: Any = lambda slices: tifffile.imread(path)[slices]  # noqa: E731
        if series.dataoffset is not None:
            dtype = series.dtype.newbyteorder(file.byteorder)
            get = raw.reader(path, series.dataoffset, tuple(series.shape), dtype)
        elif Pages.can_read(series):
            get = Pages(series).read
        axes = _axes(series.axes)
        metadata = _metadata(file, axes or series.axes)
        if named.are_valid(axes):  # they were read in the order Z, Y, X
            sizes, origin = (
                values and named.moved(values[::-1], "XYZ", named.space(axes), 0)
                for values in (metadata.voxel_size, metadata.origin)
            )
            metadata = replace(metadata, voxel_size=sizes, origin=origin)
        return Volume(tuple(series.shape), series.dtype, get, metadata, axes)


def _axes(said: str) -> str:
    """Colours are channels, and an axis with no meaning is Z. A mere stack has no named axes."""
    axes = "".join(axis if axis in "TZYXC" else "C" if axis == "S" else "Z" for axis in said)
    return "" if said[1:] == "YX" and said[0] not in "TZCS" else axes


def _metadata(file: Any, axes: str) -> Metadata:
    space = "ZYX"[-max(2, sum(axis not in "TC" for axis in axes)) :]
    if file.is_ome and (found := _ome_metadata(file.ome_metadata, space)).voxel_size:
        return found
    page = file.pages.first
    described = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    interval = units.seconds(described.get("finterval"), described.get("tunit", "s"))
    x, y = page.resolution
    unit, scale = described.get("unit"), 1.0
    if not unit and page.resolutionunit in _MICRONS and (x, y) not in _MEANINGLESS:
        unit, scale = "um", _MICRONS[page.resolutionunit]
    if not (x and y) or (not unit and (x, y) in _MEANINGLESS and "spacing" not in described):
        return Metadata(interval=interval)
    # ImageJ leaves out a spacing of 1.
    sizes = [float(described.get("spacing", file.is_imagej)), scale / y, scale / x]
    each = [described.get("zunit", unit), described.get("yunit", unit), unit]
    voxel_size, unit = units.alike(sizes[-len(space) :], each[-len(space) :])
    # ImageJ says at which pixel the origin lies.
    pixels = [float(described.get(f"{axis.lower()}origin", 0)) for axis in space]
    origin = tuple(0 - pixel * size for pixel, size in zip(pixels, voxel_size, strict=True))
    return Metadata(voxel_size, unit, origin if any(origin) else None, interval=interval)


def _ome_metadata(xml: str, space: str) -> Metadata:
    try:
        pixels = next(one for one in ElementTree.fromstring(xml).iter() if one.get("SizeX"))
    except (ElementTree.ParseError, StopIteration):
        return Metadata()
    sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in space]
    each: list[str | None] = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in space]
    step = float(pixels.get("TimeIncrement", 0)), pixels.get("TimeIncrementUnit", "s")
    voxel_size, unit = units.alike(sizes, each) if any(sizes) else (None, None)
    plane = next((one.attrib for one in pixels if one.tag.endswith("Plane")), {})
    places = [float(plane.get(f"Position{axis}", 0)) for axis in space]
    theirs: list[str | None] = [plane.get(f"Position{axis}Unit") for axis in space]
    origin = units.alike([*places, 0], [*theirs, each[-1]])[0][:-1]
    return Metadata(
        voxel_size, unit, origin if any(origin) else None, interval=units.seconds(*step)
    )


def stored_axes(target: Target, wanted: str) -> str:
    if not target.is_ome:
        return wanted
    if target.dtype.kind in "iu" and target.dtype.itemsize == 8:
        raise UsageError(
            f"OME-TIFF cannot hold {target.dtype}. Merge into .ome.zarr or .tif instead."
        )
    is_colour = wanted.endswith("YXC") and target.shape[-1] == 3 and target.dtype == np.uint8
    return wanted if wanted.endswith("YX") or is_colour else named.in_order("TCZYX", wanted)


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    dtype = np.dtype(np.uint8) if target.dtype == bool else target.dtype
    dtype = np.dtype(np.float32) if target.is_ome and dtype == np.float16 else dtype
    axes = target.axes or "ZYX"[-len(target.block) :] + "C" * (
        len(target.shape) - len(target.block)
    )
    axes = axes[:-1] + axes[-1].replace("C", "S")  # in TIFF's terms
    samples = target.shape[-1] if axes[-1] == "S" else 1
    options: dict[str, Any] = {"photometric": "rgb" if samples == 3 else "minisblack"}
    options |= {"planarconfig": "contig"} if samples > 1 else {}
    sizes = dict(zip(named.space(axes), target.metadata.voxel_size or (), strict=False))
    sizes = {axis: size for axis, size in sizes.items() if size > 0}
    if target.is_ome:
        options |= {"ome": True, "metadata": {"axes": axes} | _for_ome(target, axes, sizes)}
    else:
        options |= _for_imagej(target, axes, dtype, sizes)
    offset, _ = tifffile.imwrite(
        path, shape=target.shape, dtype=dtype, returnoffset=True, **options
    )
    yield raw.writer(path, offset, target.shape, dtype)


def _origin(target: Target, axes: str) -> dict[str, float]:
    return dict(zip(named.space(axes), target.metadata.origin or (), strict=False))


def _for_ome(target: Target, axes: str, sizes: dict[str, float]) -> dict[str, Any]:
    metadata = target.metadata
    unit = units.in_ome_xml(metadata.unit) or "reference frame"  # which is OME's for no unit
    described: dict[str, Any] = {f"PhysicalSize{axis}": size for axis, size in sizes.items()}
    described |= {f"PhysicalSize{axis}Unit": unit for axis in sizes}
    if any((origin := _origin(target, axes)).values()):
        outer, described["Plane"] = axes[: axes.index("Y")], []
        for place in np.ndindex(target.shape[: len(outer)]):
            depth = dict(zip(outer, place, strict=True)).get("Z", 0) * sizes.get("Z", 0)
            plane: dict[str, Any] = {
                f"Position{a}": at + depth * (a == "Z") for a, at in origin.items()
            }
            described["Plane"].append(plane | {f"Position{axis}Unit": unit for axis in origin})
    return described | ({"TimeIncrement": metadata.interval} if metadata.interval else {})


def _for_imagej(target: Target, axes: str, dtype: Any, sizes: dict[str, float]) -> dict[str, Any]:
    """ImageJ's flavour is the one from which viewers take the axes and the spacing."""
    metadata = target.metadata
    described: dict[str, Any] = {"axes": axes}
    options: dict[str, Any] = {"metadata": described, "ome": False}
    if sizes:
        unit = units.length(metadata.unit) or metadata.unit or "pixel"
        described |= {"unit": unit.encode("ascii", "backslashreplace").decode()}
        described |= {"spacing": sizes.get("Z", 0)} if "Z" in axes else {}
    if "X" in sizes and "Y" in sizes:
        options |= {"resolution": (1 / sizes["X"], 1 / sizes["Y"]), "resolutionunit": "NONE"}
    for axis, place in _origin(target, axes).items():
        described |= (
            {f"{axis.lower()}origin": -place / sizes[axis]} if place and axis in sizes else {}
        )
    described |= {"finterval": metadata.interval} if metadata.interval else {}
    # It has a fixed order of axes, and drops those of length 1.
    fits = axes == named.in_order("TZCYX", axes) and dtype.char in "BHhf" and min(target.shape) > 1
    is_described = bool(sizes or set(axes) & set("TC"))
    if is_described and not fits:
        console.say(
            "ImageJ cannot read these axes and sizes from a .tif. For Fiji, write .ome.tif."
        )
    return options | {"imagej": fits and is_described}
