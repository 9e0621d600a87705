"""Volumes in TIFF: plain, ImageJ's and OME's."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gpushard.base import InputError, UsageError, console
from gpushard.formats.volumes import axes as named, ome_xml, raw, tiff_checks, units
from gpushard.formats.volumes.tiff_pages import Pages
from gpushard.formats.volumes.volume import Metadata, Put, Target, Volume

_SERIES_SHOWN = 10
_LARGEST_SIZE = 1e4  # of a voxel, in a unit that suits it
_MEANINGLESS = ((1, 1), (72, 72), (96, 96))  # what programs write when they know no resolution
_MICRONS = {2: 25400.0, 3: 10000.0, 4: 1000.0, 5: 1.0}  # in each ResolutionUnit
_DISPLAYED_OTHERWISE = {
    tifffile.PHOTOMETRIC.MINISWHITE: (
        "shows 0 as white. The worker gets the stored values, and the output shows 0 as black"
    ),
    tifffile.PHOTOMETRIC.PALETTE: (
        "has a palette. The worker gets the stored numbers, not colours, and the output has none"
    ),
}

# Without a handler, Python would print tifffile's remarks on a damaged file beside our own error.
tifffile.logger().addHandler(logging.NullHandler())


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    """`inner` is the number of one of the file's images, if the user chose one."""
    chosen = None if inner is None else int(inner)
    # A cached volume is good only while its linked files are unchanged too.
    linked = _volume(path, chosen, _stamps([path])).linked
    yield _volume(path, chosen, _stamps([path, *linked]))


def _stamps(paths: Sequence[Path]) -> tuple[tuple[int, ...], ...]:
    stats = map(Path.stat, paths)
    return tuple((one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in stats)


def read_structure(path: Path) -> None:
    """Find every page of every image."""
    with tifffile.TiffFile(path) as file:
        for series in file.series:
            if series.dataoffset is None:
                list(series.pages)
        tiff_checks.check_chain(file)
        tiff_checks.check_first_page(file)
        tiff_checks.check_description(path, file)


@lru_cache(maxsize=8)
def _volume(path: Path, chosen: int | None, _cache_key: object) -> Volume:
    """The volume is cached, as finding the pages takes a time that grows with their number."""
    with tifffile.TiffFile(path) as file:
        tiff_checks.check_chain(file)
        tiff_checks.check_first_page(file)
        number = chosen or 0
        stack = _appended_stack(file) if chosen is None else None
        series = stack or _series(path, file, chosen)
        if chosen is None and not stack:
            tiff_checks.check_description(path, file)
        get: Any = lambda slices: tifffile.imread(path, series=number)[slices]  # noqa: E731
        linked = _linked(file, series)
        if not stack and not linked and series.dataoffset is not None:
            dtype = series.dtype.newbyteorder(file.byteorder)
            get = raw.reader(path, series.dataoffset, tuple(series.shape), dtype)
        elif Pages.can_read(series):
            get = Pages(series).read
        axes = _axes(series.axes)
        metadata = _metadata(file, number, axes or series.axes)
        if named.are_valid(axes):  # they were read in the order Z, Y, X
            sizes, origin = (
                values and named.moved(values[::-1], "XYZ", named.space(axes), 0)
                for values in (metadata.voxel_size, metadata.origin)
            )
            metadata = replace(metadata, voxel_size=sizes, origin=origin)
        return Volume(
            tuple(series.shape),
            series.dtype,
            get,
            metadata,
            axes,
            is_appended=bool(stack),
            linked=linked,
            warning=_DISPLAYED_OTHERWISE.get(series.keyframe.photometric, ""),
        )


def _linked(file: Any, series: Any) -> list[Path]:
    """Return the other files that hold some of an image's planes."""
    if not file.is_ome and not series.is_multifile:
        return []
    paths = {page.parent.filehandle.path for page in series.pages if page is not None}
    return sorted(map(Path, paths - {file.filehandle.path}))


def _series(path: Path, file: Any, chosen: int | None) -> Any:
    count = len(file.series)
    if not count:
        raise ValueError("it holds no image")
    if (chosen is None and count == 1) or (chosen is not None and chosen < count):
        return file.series[chosen or 0]
    shown = enumerate(file.series[:_SERIES_SHOWN])
    listed = "; ".join(f"{at} is {' x '.join(map(str, one.shape))}" for at, one in shown)
    raise InputError(
        f"{path} holds {console.count(count, 'separate image')}: {listed}. Choose one by its "
        "number with --series."
    )


def _appended_stack(file: Any) -> Any:
    """Return the file's images as one series, if each is one page and all are stored alike."""
    if file.is_ome or len(file.series) < 2:
        return None
    first = file.series[0].keyframe
    for series in file.series:
        page = series.keyframe
        if series.size != page.size or (page.hash, page.jpegtables) != (
            first.hash,
            first.jpegtables,
        ):
            return None
    pages = [series.keyframe for series in file.series]
    stack = tifffile.TiffPageSeries(
        pages, (len(pages), *first.shape), first.dtype, f"Q{first.axes}"
    )
    return stack if Pages.can_read(stack) else None


def _axes(said: str) -> str:
    """Colours are channels, and an axis with no meaning is Z. A mere stack has no named axes."""
    axes = "".join(axis if axis in "TZYXC" else "C" if axis == "S" else "Z" for axis in said)
    return "" if said[1:] == "YX" and said[0] not in "TZCS" else axes


def _metadata(file: Any, number: int, axes: str) -> Metadata:
    space = "ZYX"[-max(2, sum(axis not in "TC" for axis in axes)) :]
    ome = ome_xml.read(file, number, space) if file.is_ome else Metadata()
    if ome.voxel_size:
        return ome
    tagged = _tagged_metadata(file, number, space)
    if not file.is_ome:
        return tagged
    return replace(ome, voxel_size=tagged.voxel_size, unit=tagged.unit, origin=None, plane=None)


def _tagged_metadata(file: Any, number: int, space: str) -> Metadata:
    """Return what the resolution tags say, with ImageJ's or tifffile's description."""
    page = file.series[number].keyframe
    shaped = (file.shaped_metadata or ())[number : number + 1]
    described = file.imagej_metadata or (shaped[0] if shaped else {})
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
    if not target.is_ome:
        target = replace(target, metadata=_in_fitting_unit(target.metadata))
    sizes = dict(zip(named.space(axes), target.metadata.voxel_size or (), strict=False))
    sizes = {axis: size for axis, size in sizes.items() if size > 0}
    if target.is_ome:
        options |= {"ome": True, "metadata": ome_xml.described(target, axes, sizes)}
    else:
        options |= _for_imagej(target, axes, dtype, sizes)
    offset, _ = tifffile.imwrite(
        path, shape=target.shape, dtype=dtype, returnoffset=True, **options
    )
    yield raw.writer(path, offset, target.shape, dtype)


def _in_fitting_unit(metadata: Metadata) -> Metadata:
    """A TIFF's resolution is a ratio of 32-bit numbers, which cannot hold an atom in metres."""
    sizes = [size for size in metadata.voxel_size or () if size > 0]
    if all(1 / _LARGEST_SIZE <= size <= _LARGEST_SIZE for size in sizes):
        return metadata
    own = units.angstroms(metadata.unit)
    for unit in ("um", "nm", "m"):
        factor = (own or 0) / (units.angstroms(unit) or 1)  # 0 if its own unit is unknown
        if all(1 / _LARGEST_SIZE <= size * factor <= _LARGEST_SIZE for size in sizes):
            voxel_size, origin = (
                values and tuple(value * factor for value in values)
                for values in (metadata.voxel_size, metadata.origin)
            )
            return replace(metadata, voxel_size=voxel_size, origin=origin, unit=unit)
    if all(1e-9 <= size <= 1e9 for size in sizes[-2:]):  # with fewer digits, but it can be held
        return metadata
    console.warn("the voxel size is left out, as a .tif cannot hold it. Write .ome.tif instead.")
    return replace(metadata, voxel_size=None, origin=None)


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
    for axis, place in zip(named.space(axes), metadata.origin or (), strict=False):
        described |= (
            {f"{axis.lower()}origin": -place / sizes[axis]} if place and axis in sizes else {}
        )
    described |= {"finterval": metadata.interval} if metadata.interval else {}
    # It has a fixed order of axes, and drops those of length 1.
    fits = axes == named.in_order("TZCYX", axes) and dtype.char in "BHhf" and min(target.shape) > 1
    is_described = bool(sizes or set(axes) & set("TC"))
    if is_described and not fits:
        console.info(
            "ImageJ cannot read these axes and sizes from a .tif. For Fiji, write .ome.tif."
        )
    return options | {"imagej": fits and is_described}
