"""The types that all volume formats exchange, and helpers that several formats share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base.json_types import JsonObject
from gpushard.formats.volumes import units
from gpushard.formats.volumes.geometry import Box

#: A function that reads a part of a volume. Any axes after the given slices are read whole.
Get = Callable[[tuple[slice, ...]], np.ndarray]
#: A function that writes an array into a box of a volume.
Put = Callable[[Box, np.ndarray], None]

# The preferred length of a chunk's side in a 3-D volume and in a 2-D image.
_CHUNK_SIDE_3D = 64
_CHUNK_SIDE_2D = 512


@dataclass(frozen=True)
class Plane:
    """The thickness and the Z position of an image that has only one plane. 0 means unknown."""

    thickness: float
    position: float


@dataclass(frozen=True)
class Metadata:
    """The physical geometry of a volume, and its other attributes."""

    #: The size of a voxel, in the order of the array's axes of space. A size of 0 is unknown.
    voxel_size: tuple[float, ...] | None = None
    #: The unit of `voxel_size` and `origin`.
    unit: str | None = None
    #: The position of the first voxel, in the same order as `voxel_size`.
    origin: tuple[float, ...] | None = None
    #: The free attributes of an HDF5 dataset, or of a Zarr or N5 array.
    attributes: JsonObject = field(default_factory=dict)
    #: Details that only one format can store. Each format's module has its own key.
    native: dict[str, Any] = field(default_factory=dict)
    #: The time between time points, in seconds.
    interval: float | None = None
    #: Like `native`, but for details of the voxel grid. They are dropped if the voxel size changes.
    native_geometry: dict[str, Any] = field(default_factory=dict)
    #: The time of the first time point, in seconds.
    start_time: float = 0.0
    #: The geometry along Z, if the array has no Z axis.
    plane: Plane | None = None
    #: The file's names for the array's axes of space, for a format such as MRC that can permute
    #: them. The array keeps its stored order.
    space_names: str = ""
    #: Whether the time points are unevenly spaced, which `interval` cannot describe.
    has_uneven_times: bool = False
    #: Whether the Z slices are unevenly spaced, which `voxel_size` cannot describe.
    has_uneven_slices: bool = False
    #: For each channel's number, the channel's offset from the first channel along T, Z, Y and X.
    channel_shifts: dict[int, dict[str, float]] = field(default_factory=dict)
    #: The numbers that the selected channels have in the file. Empty if all channels are used.
    chosen_channels: Sequence[int] = ()


@dataclass(frozen=True)
class Choice:
    """The part of a file that the user selected. Series and channels are numbered from 0."""

    #: The image to read, in a file that holds several.
    series: int | None = None
    #: The channels to read. Empty means all channels.
    channels: Sequence[int] = ()


#: The choice that selects the whole file.
WHOLE_FILE = Choice()


@dataclass(frozen=True)
class Volume:
    """A volume that is open for reading."""

    shape: tuple[int, ...]
    dtype: np.dtype
    get: Get
    metadata: Metadata = field(default_factory=Metadata)
    #: The names of the axes, such as "TZCYX", or "" if the file does not name them.
    axes: str = ""
    #: Whether the data are stored in chunks, so that boxes are cheaper to read than planes.
    is_chunked: bool = False
    #: For a volume that is a folder: returns the relative paths that reading a part may access.
    files: Callable[[tuple[slice, ...]], Iterable[Path]] = lambda _: ()
    #: Whether the volume was assembled from images that the file stores separately.
    is_stacked_from_images: bool = False
    #: The other files that hold parts of the volume.
    linked: Sequence[Path] = ()
    #: A warning about how the file is read. The text follows the file's name in the message.
    warning: str = ""


@dataclass(frozen=True)
class Target:
    """The description of a volume to be written. Any part that is never written is zero."""

    shape: tuple[int, ...]
    #: A NumPy dtype. A caller may pass None, but must set it before the volume is created.
    dtype: Any
    #: The shape of the boxes that will be written, without channels.
    block: tuple[int, ...]
    metadata: Metadata
    #: Whether the volume holds labels, which are compressed and never averaged.
    compress: bool = False
    #: For a tile: the tile's position in the volume from which it was cut.
    corner: tuple[int, ...] = ()
    #: The names of the axes, or "" if they have no names.
    axes: str = ""
    #: Whether to write OME-TIFF or OME-Zarr rather than plain TIFF or Zarr.
    is_ome: bool = False
    #: The shape of a chunk. If empty, `chunk_shape` chooses it.
    chunks: tuple[int, ...] = ()


def chunk_shape(target: Target) -> tuple[int, ...]:
    """Return the shape of a target's chunks: about 64 voxels a side, or 512 for a 2-D image."""
    if target.chunks:
        return target.chunks
    space_axis_count = len(target.block)
    if "T" in target.axes:
        space_axis_count -= 1
    max_side = _CHUNK_SIDE_3D if space_axis_count == 3 else _CHUNK_SIDE_2D
    block_lengths = map(min, target.block, target.shape)
    sides = [_chunk_side(length, max_side) for length in block_lengths]
    channel_lengths = target.shape[len(sides) :]
    return (*sides, *channel_lengths)


def _chunk_side(block_length: int, max_side: int) -> int:
    """Prefer a side that divides the block, because each chunk is then written only once."""
    for side in range(max_side, max_side // 4, -1):
        if block_length % side == 0:
            return side
    return min(max_side, block_length)


def metadata_from_attributes(attributes: JsonObject, native: dict[str, object]) -> Metadata:
    """Build the metadata for a format that has only free attributes: HDF5, Zarr or N5."""
    voxel_size, unit = _voxel_size_and_unit(attributes)
    if isinstance(unit, bytes):
        unit = unit.decode(errors="replace")
    start_time = attributes.get("seconds_at_first_time_point")
    return Metadata(
        voxel_size=voxel_size,
        unit=unit if isinstance(unit, str) else None,
        origin=_to_floats(attributes.get("origin")),
        attributes=attributes,
        native=native,
        interval=units.seconds(attributes.get("seconds_between_time_points"), "s"),
        start_time=float(start_time) if isinstance(start_time, int | float) else 0.0,
    )


def _voxel_size_and_unit(attributes: JsonObject) -> tuple[tuple[float, ...] | None, object]:
    """Read the voxel size and its unit, trying each common convention for attributes in turn."""
    sizes = _to_floats(attributes.get("voxel_size"))
    unit = attributes.get("unit")
    if sizes:
        return sizes, unit
    if micrometres := _to_floats(attributes.get("element_size_um")):
        return micrometres, "um"
    n5_resolution = attributes.get("pixelResolution")
    if isinstance(n5_resolution, dict):
        sizes = _to_floats(n5_resolution.get("dimensions"))
        unit = n5_resolution.get("unit")
        if sizes:
            return sizes, unit
    axis_units = attributes.get("units")
    if isinstance(axis_units, list) and len(set(axis_units)) == 1:
        return _to_floats(attributes.get("resolution")), axis_units[0]
    return sizes, unit


def _to_floats(value: object) -> tuple[float, ...] | None:
    """Convert a flat sequence of numbers to floats. Return None for any other value."""
    array = np.asarray(value)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        return None
    return tuple(array.astype(float).tolist())


def axes_from_attributes(attributes: JsonObject, shape: tuple[int, ...]) -> str:
    """Return the names of the axes from the attribute `axes`, which N5 files often have.

    Return "" if the attribute does not name every axis validly. Also return "" if there is neither
    a time nor a channel axis, so that a purely spatial array keeps its stored order.
    """
    attribute = attributes.get("axes")
    if not isinstance(attribute, str | list | np.ndarray) or not np.size(attribute):
        return ""
    names = list(attribute)
    axes = "".join(map(str, names)).upper()
    has_one_name_per_axis = len(names) == len(shape) == len(set(axes))
    are_known = set("YX") <= set(axes) <= set("TCZYX")
    has_time_or_channels = "T" in axes or "C" in axes
    return axes if has_one_name_per_axis and are_known and has_time_or_channels else ""


def attributes_for(target: Target) -> JsonObject:
    """Return the free attributes that describe a target in HDF5, Zarr or N5."""
    metadata = target.metadata
    geometry = {
        "voxel_size": metadata.voxel_size,
        "unit": metadata.unit,
        "origin": metadata.origin,
        "seconds_between_time_points": metadata.interval,
        "seconds_at_first_time_point": metadata.start_time,
    }
    attributes: JsonObject = {name: value for name, value in geometry.items() if value}
    attributes |= metadata.attributes
    if target.axes:
        attributes["axes"] = list(target.axes.lower())
    return attributes


def pad_array(array: np.ndarray, padding: list[tuple[int, int]], filling: str) -> np.ndarray:
    """Pad an array.

    Args:
        array: The array to pad.
        padding: The number of values to add before and after each of the leading axes.
        filling: A value of --pad: "zero", or a mode of `numpy.pad` such as "reflect".
    """
    if not any(before or after for before, after in padding):
        return array
    mode: Any = "constant" if filling == "zero" else filling
    no_padding = [(0, 0)] * (array.ndim - len(padding))
    return np.pad(array, padding + no_padding, mode)
