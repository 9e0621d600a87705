"""Read and write plain TIFF, ImageJ's TIFF and OME-TIFF.

This module implements `protocols.VolumeFormat`. In tifffile's terms, a "series" is one image of a
file, and a "keyframe" is the page that describes how all pages of a series are stored. tifffile
calls the axis of colour samples "S".
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import tifffile
from tifffile import TiffFile, TiffPageSeries

from gpushard.base import InputError, UsageError, console
from gpushard.base.json_types import JsonObject
from gpushard.formats.volumes import axis_order, ome_xml, raw, tiff_checks, units
from gpushard.formats.volumes.tiff_pages import PageReader
from gpushard.formats.volumes.volume import Get, Metadata, Put, Target, Volume

_MAX_SERIES_LISTED = 10
# TIFF stores a resolution as a ratio of 32-bit integers. Such a ratio holds a voxel size from 1e-4
# to 1e4 precisely, and a size from 1e-9 to 1e9 with fewer digits.
_PRECISE_SIZE_FACTOR = 1e4
_STORABLE_SIZE_FACTOR = 1e9
#: The resolutions that programs write when they do not know the resolution.
_DEFAULT_RESOLUTIONS = ((1, 1), (72, 72), (96, 96))
#: The size in micrometres of each value of the tag ResolutionUnit: inch, cm, mm and micrometre.
_RESOLUTION_UNIT_MICROMETRES = {2: 25400.0, 3: 10000.0, 4: 1000.0, 5: 1.0}
#: The warning for each kind of image whose stored values differ from what a viewer displays.
_PHOTOMETRIC_WARNINGS = {
    tifffile.PHOTOMETRIC.MINISWHITE: (
        "shows 0 as white. The worker gets the stored values, and the output shows 0 as black"
    ),
    tifffile.PHOTOMETRIC.PALETTE: (
        "has a palette. The worker gets the stored numbers, not colours. The output has no palette"
    ),
}
_IMAGEJ_AXIS_ORDER = "TZCYX"
#: The character codes of the dtypes that ImageJ reads: uint8, uint16, int16 and float32.
_IMAGEJ_DTYPE_CHARS = "BHhf"

# Without a handler, Python would print tifffile's log of a damaged file beside our own error.
tifffile.logger().addHandler(logging.NullHandler())


@contextmanager
def opened(path: Path, inner: str | None) -> Iterator[Volume]:
    """Open a TIFF. `inner` is the number of one of the file's images, if the user chose one."""
    chosen_series = None if inner is None else int(inner)
    # A cached volume is valid only if its linked files are unchanged too, so find those first.
    linked_files = _load_volume(path, chosen_series, _file_versions([path])).linked
    yield _load_volume(path, chosen_series, _file_versions([path, *linked_files]))


def _file_versions(paths: Sequence[Path]) -> tuple[tuple[int, ...], ...]:
    """Return a cache key that changes whenever one of the files changes."""
    stats = map(Path.stat, paths)
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)


def read_structure(path: Path) -> None:
    """Locate every page of every image, and run all checks, to expose any damage."""
    with TiffFile(path) as file:
        for series in file.series:
            if series.dataoffset is None:
                list(series.pages)  # tifffile loads pages lazily
        tiff_checks.check_chain(file)
        tiff_checks.check_first_page(file)
        tiff_checks.check_description(path, file)


@lru_cache(maxsize=8)
def _load_volume(path: Path, chosen_series: int | None, _cache_key: object) -> Volume:
    """Parse a file's structure. The result is cached, because locating many pages is slow."""
    with TiffFile(path) as file:
        tiff_checks.check_chain(file)
        tiff_checks.check_first_page(file)
        series_number = chosen_series or 0
        stack = _stack_of_separate_images(file) if chosen_series is None else None
        is_stacked_from_images = stack is not None
        series = _select_series(path, file, chosen_series) if stack is None else stack
        if chosen_series is None and not is_stacked_from_images:
            tiff_checks.check_description(path, file)

        linked_files = _linked_files(file, series)
        is_one_plain_array = (
            not is_stacked_from_images and not linked_files and series.dataoffset is not None
        )
        if is_one_plain_array:
            stored_dtype = series.dtype.newbyteorder(file.byteorder)
            get = raw.reader(path, series.dataoffset, tuple(series.shape), stored_dtype)
        elif PageReader.can_read(series):
            get = PageReader(series).read
        else:
            get = _whole_series_reader(path, series_number)

        axes = _standard_axes(series.axes)
        metadata = _read_metadata(file, series_number, axes or series.axes)
        if axis_order.are_valid(axes):
            metadata = replace(
                metadata,
                voxel_size=_to_stored_order(metadata.voxel_size, axes),
                origin=_to_stored_order(metadata.origin, axes),
            )
        return Volume(
            tuple(series.shape),
            series.dtype,
            get,
            metadata,
            axes,
            is_stacked_from_images=is_stacked_from_images,
            linked=linked_files,
            warning=_PHOTOMETRIC_WARNINGS.get(series.keyframe.photometric, ""),
        )


def _whole_series_reader(path: Path, series_number: int) -> Get:
    """Return the fallback reader, which decodes the whole image for every read."""
    return lambda slices: tifffile.imread(path, series=series_number)[slices]


def _to_stored_order(values: tuple[float, ...] | None, axes: str) -> tuple[float, ...] | None:
    """Reorder values from ZYX or YX to the order that the axes of space have in `axes`."""
    if not values:
        return values
    return axis_order.reorder_values(values[::-1], "XYZ", axis_order.only_space(axes), missing=0)


def _linked_files(file: TiffFile, series: TiffPageSeries) -> list[Path]:
    """Return the other files that hold some of an image's planes."""
    if not file.is_ome and not series.is_multifile:
        return []
    paths = {page.parent.filehandle.path for page in series.pages if page is not None}
    return sorted(map(Path, paths - {file.filehandle.path}))


def _select_series(path: Path, file: TiffFile, chosen_series: int | None) -> TiffPageSeries:
    """Return the chosen image or the only image. Otherwise raise an error that lists the images."""
    count = len(file.series)
    if not count:
        raise ValueError("it holds no image")
    if chosen_series is None and count == 1:
        return file.series[0]
    if chosen_series is not None and chosen_series < count:
        return file.series[chosen_series]
    listing = "; ".join(
        f"{number} is {' x '.join(map(str, series.shape))}"
        for number, series in enumerate(file.series[:_MAX_SERIES_LISTED])
    )
    raise InputError(
        f"{path} holds {console.count(count, 'separate image')}: {listing}. Choose one by its "
        "number with --series."
    )


def _stack_of_separate_images(file: TiffFile) -> TiffPageSeries | None:
    """Join a file's images into one series, if each is one page and all are stored alike.

    Return None if the images cannot be joined.
    """
    if file.is_ome or len(file.series) < 2:
        return None
    first = file.series[0].keyframe
    for series in file.series:
        page = series.keyframe
        if series.size != page.size:
            return None
        if page.hash != first.hash or page.jpegtables != first.jpegtables:
            return None
    pages = [series.keyframe for series in file.series]
    # "Q" is tifffile's name for an axis of unknown meaning.
    stack = TiffPageSeries(pages, (len(pages), *first.shape), first.dtype, f"Q{first.axes}")
    return stack if PageReader.can_read(stack) else None


def _standard_axes(tifffile_axes: str) -> str:
    """Translate tifffile's axis names: colour samples become C, and any unknown axis becomes Z.

    Return "" for a plain stack of pages, whose first axis has no stated meaning.
    """
    if tifffile_axes[1:] == "YX" and tifffile_axes[0] not in "TZCS":
        return ""
    axes = tifffile_axes.replace("S", "C")
    return "".join(axis if axis in axis_order.ORDER else "Z" for axis in axes)


def _read_metadata(file: TiffFile, series_number: int, axes: str) -> Metadata:
    """Return an image's metadata in the order ZYX or YX. OME-XML takes precedence over the tags."""
    space_axis_count = sum(axis not in "TC" for axis in axes)
    space_axes = "ZYX" if space_axis_count >= 3 else "YX"
    if not file.is_ome:
        return _metadata_from_tags(file, series_number, space_axes)
    from_xml = ome_xml.read(file, series_number, space_axes)
    if from_xml.voxel_size:
        return from_xml
    from_tags = _metadata_from_tags(file, series_number, space_axes)
    return replace(
        from_xml, voxel_size=from_tags.voxel_size, unit=from_tags.unit, origin=None, plane=None
    )


def _metadata_from_tags(file: TiffFile, series_number: int, space_axes: str) -> Metadata:
    """Return the metadata in the resolution tags and in ImageJ's or tifffile's description."""
    page = file.series[series_number].keyframe
    description = _read_description(file, series_number)
    interval = units.seconds(description.get("finterval"), description.get("tunit", "s"))
    x_resolution, y_resolution = page.resolution  # in pixels per unit
    is_default_resolution = (x_resolution, y_resolution) in _DEFAULT_RESOLUTIONS
    unit = description.get("unit")
    scale = 1.0
    if (
        not unit
        and page.resolutionunit in _RESOLUTION_UNIT_MICROMETRES
        and not is_default_resolution
    ):
        unit = "um"
        scale = _RESOLUTION_UNIT_MICROMETRES[page.resolutionunit]
    if not x_resolution or not y_resolution:
        return Metadata(interval=interval)
    if not unit and is_default_resolution and "spacing" not in description:
        return Metadata(interval=interval)

    # ImageJ omits a spacing of 1. In any other file, a missing spacing is unknown.
    spacing = float(description.get("spacing", 1.0 if file.is_imagej else 0.0))
    sizes = {"Z": spacing, "Y": scale / y_resolution, "X": scale / x_resolution}
    size_units = {
        "Z": description.get("zunit", unit),
        "Y": description.get("yunit", unit),
        "X": unit,
    }
    voxel_size, unit = units.to_common_unit(
        [sizes[axis] for axis in space_axes], [size_units[axis] for axis in space_axes]
    )
    # ImageJ stores the pixel at which the coordinate is 0. Subtracting from 0 avoids -0.0.
    zero_pixels = [float(description.get(f"{axis.lower()}origin", 0)) for axis in space_axes]
    origin = tuple(0 - pixel * size for pixel, size in zip(zero_pixels, voxel_size, strict=True))
    return Metadata(voxel_size, unit, origin if any(origin) else None, interval=interval)


def _read_description(file: TiffFile, series_number: int) -> JsonObject:
    """Return ImageJ's description of the file, or else tifffile's description of one image."""
    tifffile_descriptions = file.shaped_metadata or ()
    if file.imagej_metadata:
        return dict(file.imagej_metadata)
    if series_number < len(tifffile_descriptions):
        return dict(tifffile_descriptions[series_number])
    return {}


def stored_axes(target: Target, preferred_axes: str) -> str:
    """Return `preferred_axes` if the file can have that order, and otherwise the order TCZYX.

    In OME-TIFF the last axes must be Y and X, except that three uint8 channels may follow as RGB.
    """
    if not target.is_ome:
        return preferred_axes
    if target.dtype.kind in "iu" and target.dtype.itemsize == 8:
        raise UsageError(
            f"OME-TIFF cannot hold {target.dtype}. Merge into .ome.zarr or .tif instead."
        )
    is_rgb = preferred_axes.endswith("YXC") and target.shape[-1] == 3 and target.dtype == np.uint8
    if preferred_axes.endswith("YX") or is_rgb:
        return preferred_axes
    return axis_order.in_order("TCZYX", preferred_axes)


@contextmanager
def created(path: Path, format: str, target: Target) -> Iterator[Put]:
    """Create an uncompressed TIFF or OME-TIFF, and provide a function that writes one box."""
    dtype = _stored_dtype(target)
    axes = _tifffile_axes(target)
    samples = target.shape[-1] if axes.endswith("S") else 1
    options: dict[str, object] = {"photometric": "rgb" if samples == 3 else "minisblack"}
    if samples > 1:
        options["planarconfig"] = "contig"
    if not target.is_ome:
        target = replace(target, metadata=_in_storable_unit(target.metadata))
    axis_sizes = zip(axis_order.only_space(axes), target.metadata.voxel_size or (), strict=False)
    known_sizes = {axis: size for axis, size in axis_sizes if size > 0}
    if target.is_ome:
        options |= {"ome": True, "metadata": ome_xml.build_metadata(target, axes, known_sizes)}
    else:
        options |= _imagej_options(target, axes, dtype, known_sizes)
    data_offset, _ = tifffile.imwrite(
        path, shape=target.shape, dtype=dtype, returnoffset=True, **options
    )
    yield raw.writer(path, data_offset, target.shape, dtype)


def _stored_dtype(target: Target) -> np.dtype:
    dtype: np.dtype = target.dtype
    if dtype == np.bool_:
        return np.dtype(np.uint8)
    if target.is_ome and dtype == np.float16:
        return np.dtype(np.float32)
    return dtype


def _tifffile_axes(target: Target) -> str:
    """Return tifffile's names for a target's axes. A final axis of channels is called S."""
    axes = target.axes
    if not axes:
        channel_axis_count = len(target.shape) - len(target.block)
        axes = axis_order.SPACE[-len(target.block) :] + "C" * channel_axis_count
    if axes.endswith("C"):
        return axes.removesuffix("C") + "S"
    return axes


def _in_storable_unit(metadata: Metadata) -> Metadata:
    """Convert the voxel size and the origin to a unit in which the resolution tags can hold them.

    For example, the tags cannot hold the size of an atom in metres. If no unit works, warn and drop
    the voxel size and the origin.
    """
    sizes = [size for size in metadata.voxel_size or () if size > 0]
    if _are_within_factor(sizes, _PRECISE_SIZE_FACTOR):
        return metadata
    unit_angstroms = units.angstroms(metadata.unit)
    if unit_angstroms:
        for unit in ("um", "nm", "m"):
            factor = unit_angstroms / (units.angstroms(unit) or 1)
            if _are_within_factor([size * factor for size in sizes], _PRECISE_SIZE_FACTOR):
                voxel_size = _multiply(metadata.voxel_size, factor)
                origin = _multiply(metadata.origin, factor)
                return replace(metadata, voxel_size=voxel_size, origin=origin, unit=unit)
    if _are_within_factor(sizes[-2:], _STORABLE_SIZE_FACTOR):  # The tags hold only Y and X.
        return metadata
    console.warn("the voxel size is left out, as a .tif cannot hold it. Write .ome.tif instead.")
    return replace(metadata, voxel_size=None, origin=None)


def _are_within_factor(sizes: Sequence[float], factor: float) -> bool:
    """Return whether every size is between `1 / factor` and `factor`."""
    return all(1 / factor <= size <= factor for size in sizes)


def _multiply(values: tuple[float, ...] | None, factor: float) -> tuple[float, ...] | None:
    return None if values is None else tuple(value * factor for value in values)


def _imagej_options(
    target: Target, axes: str, dtype: np.dtype, sizes: dict[str, float]
) -> dict[str, object]:
    """Return tifffile's options for a TIFF that is not OME. `sizes` has the known voxel sizes.

    Use ImageJ's variant of TIFF where possible, because viewers read the axes and spacing from it.
    """
    description = _imagej_description(target.metadata, axes, sizes)
    options: dict[str, object] = {"metadata": description, "ome": False}
    if "X" in sizes and "Y" in sizes:
        options["resolution"] = (1 / sizes["X"], 1 / sizes["Y"])
        options["resolutionunit"] = "NONE"
    needs_imagej = bool(sizes) or "T" in axes or "C" in axes
    fits_imagej = (
        axes == axis_order.in_order(_IMAGEJ_AXIS_ORDER, axes)
        and dtype.char in _IMAGEJ_DTYPE_CHARS
        and min(target.shape) > 1  # ImageJ drops axes of length 1
    )
    if needs_imagej and not fits_imagej:
        console.info(
            "ImageJ cannot read these axes and sizes from a .tif. For Fiji, write .ome.tif."
        )
    options["imagej"] = needs_imagej and fits_imagej
    return options


def _imagej_description(metadata: Metadata, axes: str, sizes: dict[str, float]) -> JsonObject:
    """Return the axes, spacing, origin and time interval under the keys that ImageJ uses."""
    description: JsonObject = {"axes": axes}
    if sizes:
        unit = units.length(metadata.unit) or metadata.unit or "pixel"
        description["unit"] = unit.encode("ascii", "backslashreplace").decode()
        if "Z" in axes:
            description["spacing"] = sizes.get("Z", 0)
    for axis, position in zip(axis_order.only_space(axes), metadata.origin or (), strict=False):
        if position and axis in sizes:
            description[f"{axis.lower()}origin"] = -position / sizes[axis]
    if metadata.interval:
        description["finterval"] = metadata.interval
    return description
