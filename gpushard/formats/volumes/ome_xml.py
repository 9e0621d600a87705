"""Read and write the voxel sizes, positions and times in the XML of an OME-TIFF.

In the XML, a `Pixels` element describes one image. Each of its `Plane` children may give the stage
position and the time of one 2-D plane.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile

from gpushard.base.json_types import JsonObject
from gpushard.formats.volumes import axis_order, units
from gpushard.formats.volumes.volume import Metadata, Plane, Target

#: OME's name for the unit of a length whose real unit is unknown.
_UNKNOWN_UNIT = "reference frame"
#: The key in `Metadata.native` for the planes' times, and in `native_geometry` for their positions.
_NATIVE_KEY = "ome"
#: The relative error allowed in the step between slices, because a stage does not stop exactly.
_SLICE_TOLERANCE = 0.1
#: The relative error allowed in the step between evenly spaced time points.
_TIME_TOLERANCE = 1e-6


@dataclass(frozen=True)
class _PlaneAttributes:
    """One group of attributes, either positions or times, for each plane of an image."""

    #: The image's lengths along T, Z and C.
    lengths: tuple[int, ...]
    #: The attributes of each plane, keyed by the plane's (T, Z, C).
    by_plane: dict[tuple[int, ...], dict[str, str]]

    def get(self, time_point: int, z: int, channel: int) -> dict[str, str]:
        """Return a plane's attributes, or else the attributes of the first channel's plane.

        The colours of an RGB image share one plane, which is listed under the first channel.
        """
        first_channel = self.by_plane.get((time_point, z, 0), {})
        return self.by_plane.get((time_point, z, channel), first_channel)


class _PlaneGeometry(NamedTuple):
    """The voxel size of an image, and the position of one of its planes, in a common unit."""

    voxel_size: tuple[float, ...]
    position: tuple[float, ...]
    unit: str | None


def read(file: TiffFile, series_number: int, space_axes: str) -> Metadata:
    """Return the metadata of one of a file's images. `space_axes` is "ZYX" or "YX".

    Return empty metadata if the XML is invalid, or cannot be matched to the file's images.
    """
    try:
        root = ElementTree.fromstring(file.ome_metadata or "")
    except ElementTree.ParseError:
        return Metadata()
    images = [element for element in root.iter() if element.get("SizeX")]
    if not images or (series_number and len(images) != len(file.series)):
        return Metadata()
    pixels = images[series_number]
    positions = _read_plane_attributes(pixels, "Position")
    times = _read_plane_attributes(pixels, "DeltaT")
    first_plane = positions.get(0, 0, 0)
    sizes, origin, unit = _read_geometry(pixels, first_plane, space_axes)
    plane = None
    if "Z" not in space_axes and any(sizes):
        plane = _read_single_plane(pixels, first_plane, unit)
    time_steps = _time_steps(times)
    return Metadata(
        voxel_size=sizes if any(sizes) else None,
        unit=unit if any(sizes) else None,
        origin=origin if any(origin) else None,
        native={_NATIVE_KEY: times} if any(times.by_plane.values()) else {},
        interval=_read_interval(pixels, time_steps),
        start_time=_plane_seconds(times.get(0, 0, 0)),
        has_uneven_slices=_has_uneven_slices(pixels, positions),
        channel_shifts=_channel_shifts(pixels, positions, times),
        has_uneven_times=not _are_even(time_steps),
        native_geometry={_NATIVE_KEY: positions} if any(positions.by_plane.values()) else {},
        plane=plane,
    )


def _read_plane_attributes(pixels: ElementTree.Element, prefix: str) -> _PlaneAttributes:
    """Return each plane's attributes whose names begin with `prefix`."""
    by_plane = {}
    for child in pixels:
        if child.tag.endswith("Plane"):
            key = tuple(int(child.get(f"The{axis}", 0)) for axis in "TZC")
            by_plane[key] = {name: text for name, text in child.items() if name.startswith(prefix)}
    lengths = tuple(int(pixels.get(f"Size{axis}", 1)) for axis in "TZC")
    return _PlaneAttributes(lengths, by_plane)


def _read_geometry(pixels: ElementTree.Element, plane: dict[str, str], axes: str) -> _PlaneGeometry:
    """Return the voxel size and a plane's position along `axes`, both in the unit of the X size."""
    sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in axes]
    size_units: list[str | None] = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in axes]
    voxel_size, unit = units.to_common_unit(sizes, size_units)
    coordinates = [float(plane.get(f"Position{axis}", 0)) for axis in axes]
    coordinate_units = [plane.get(f"Position{axis}Unit") for axis in axes]
    # Append a dummy value in the unit of the voxel size, so that the coordinates get that unit.
    converted, _ = units.to_common_unit([*coordinates, 0], [*coordinate_units, size_units[-1]])
    return _PlaneGeometry(voxel_size, converted[:-1], unit)


def _read_single_plane(
    pixels: ElementTree.Element, plane: dict[str, str], unit: str | None
) -> Plane | None:
    """Return the thickness and Z position of a 2-D image, or None if neither is known in `unit`."""
    geometry = _read_geometry(pixels, plane, "ZYX")
    thickness = geometry.voxel_size[0]
    z_position = geometry.position[0]
    if geometry.unit == unit and (thickness or z_position):
        return Plane(thickness, z_position)
    return None


def _has_uneven_slices(pixels: ElementTree.Element, positions: _PlaneAttributes) -> bool:
    """Return whether the Z positions in the first stack do not increase by the voxel size."""
    slices = [
        _read_geometry(pixels, plane, "ZYX")
        for (time_point, _, channel), plane in sorted(positions.by_plane.items())
        if time_point == 0 and channel == 0 and "PositionZ" in plane
    ]
    z_positions = [geometry.position[0] for geometry in slices]
    # Some programs give every slice the position of the whole stack.
    if len(set(z_positions)) < 2:
        return False
    z_size = slices[0].voxel_size[0]
    return not np.allclose(np.diff(z_positions), z_size, rtol=_SLICE_TOLERANCE, atol=0)


def _channel_shifts(
    pixels: ElementTree.Element, positions: _PlaneAttributes, times: _PlaneAttributes
) -> dict[int, dict[str, float]]:
    """Return the offset of each further channel from the first channel, along T, Z, Y and X."""

    def coordinates(channel: int) -> tuple[float, ...]:
        position = _read_geometry(pixels, positions.get(0, 0, channel), "ZYX").position
        return (_plane_seconds(times.get(0, 0, channel)), *position)

    shifts = {}
    for time_point, z, channel in positions.by_plane:
        if time_point == 0 and z == 0 and channel != 0:
            offsets = np.subtract(coordinates(channel), coordinates(0)).tolist()
            shifts[channel] = dict(zip("TZYX", offsets, strict=True))
    return shifts


def _plane_seconds(plane: dict[str, str]) -> float:
    """Return the time of a plane in seconds, or 0 if the time or its unit is unknown."""
    seconds_per_unit = units.seconds(1, plane.get("DeltaTUnit", "s")) or 0
    return float(plane.get("DeltaT", 0)) * seconds_per_unit


def _time_steps(times: _PlaneAttributes) -> list[float]:
    """Return the seconds between consecutive time points, or [] if any time point has no time."""
    first_planes = [
        plane
        for (_, z, channel), plane in sorted(times.by_plane.items())
        if z == 0 and channel == 0
    ]
    if len(first_planes) != times.lengths[0] or not all(first_planes):
        return []
    return [
        _plane_seconds(later) - _plane_seconds(earlier) for earlier, later in pairwise(first_planes)
    ]


def _are_even(steps: list[float]) -> bool:
    return not steps or bool(np.allclose(steps, steps[0], rtol=_TIME_TOLERANCE, atol=0))


def _read_interval(pixels: ElementTree.Element, steps: list[float]) -> float | None:
    """Return the stated seconds between time points, or else the step if all steps are equal."""
    if increment := float(pixels.get("TimeIncrement", 0)):
        return units.seconds(increment, pixels.get("TimeIncrementUnit", "s"))
    if steps and steps[0] > 0 and _are_even(steps):
        return steps[0]
    return None


def build_metadata(target: Target, axes: str, sizes: dict[str, float]) -> JsonObject:
    """Return the `metadata` argument from which tifffile writes a target's OME-XML.

    Args:
        target: The volume to be written.
        axes: tifffile's names for the target's axes.
        sizes: The voxel size along each axis for which it is known.
    """
    metadata = target.metadata
    unit = units.in_ome_xml(metadata.unit) or _UNKNOWN_UNIT
    origin = dict(zip(axis_order.only_space(axes), metadata.origin or (), strict=False))
    if metadata.plane and "Z" not in axes:
        if metadata.plane.thickness:
            sizes = sizes | {"Z": metadata.plane.thickness}
        if metadata.plane.position:
            origin["Z"] = metadata.plane.position
    result: JsonObject = {"axes": axes}
    result |= {f"PhysicalSize{axis}": size for axis, size in sizes.items()}
    result |= {f"PhysicalSize{axis}Unit": unit for axis in sizes}

    # Prefer the input's own attributes for each plane. Otherwise assume evenly spaced planes.
    plane_keys = list(_plane_keys(target, axes))
    positions = _inherited_attributes(metadata.native_geometry.get(_NATIVE_KEY), target, axes)
    if not positions:
        z_size = sizes.get("Z", 0)
        positions = [_position_attributes(origin, z * z_size, unit) for _, z, _ in plane_keys]
    times = _inherited_attributes(metadata.native.get(_NATIVE_KEY), target, axes)
    if not times:
        times = [_time_attributes(metadata, time_point) for time_point, _, _ in plane_keys]
    if any(positions) or any(times):
        result["Plane"] = [position | time for position, time in zip(positions, times, strict=True)]
    if metadata.interval:
        result["TimeIncrement"] = metadata.interval
    return result


def _inherited_attributes(
    input_planes: _PlaneAttributes | None, target: Target, axes: str
) -> list[JsonObject] | None:
    """Return, for each plane of a target, the attributes of the input plane that it was made from.

    Return None if the target is a tile, or if it differs from the input in its number of time
    points. If it differs in its number of channels, every channel gets the attributes of the first
    input channel.
    """
    if input_planes is None or target.corner:
        return None
    input_time_points, input_depth, input_channel_count = input_planes.lengths
    time_points, depth, channel_count = axis_order.reorder_values(
        target.shape, axes, "TZC", missing=1
    )
    if time_points != input_time_points:
        return None
    input_channels = list(target.metadata.chosen_channels or range(input_channel_count))
    if len(input_channels) != channel_count:
        input_channels = input_channels[:1] * channel_count
    return [
        input_planes.get(time_point, z * input_depth // depth, input_channels[channel])
        for time_point, z, channel in _plane_keys(target, axes)
    ]


def _plane_keys(target: Target, axes: str) -> Iterator[tuple[int, ...]]:
    """Yield the (T, Z, C) of each plane of a target, in the order in which they are stored."""
    outer_axes = axes[: axes.index("Y")]
    for indices in np.ndindex(target.shape[: len(outer_axes)]):
        yield axis_order.reorder_values(indices, outer_axes, "TZC", missing=0)


def _position_attributes(origin: dict[str, float], z_offset: float, unit: str) -> JsonObject:
    """Return the position of the plane at `z_offset` from the origin, or {} if the origin is 0."""
    if not any(origin.values()):
        return {}
    attributes: JsonObject = {}
    for axis, position in origin.items():
        attributes[f"Position{axis}"] = (position + z_offset) if axis == "Z" else position
        attributes[f"Position{axis}Unit"] = unit
    return attributes


def _time_attributes(metadata: Metadata, time_point: int) -> JsonObject:
    """Return the time of a time point, or {} if the series starts at 0 or the time is unknown."""
    if not metadata.start_time or (time_point and not metadata.interval):
        return {}
    return {"DeltaT": metadata.start_time + time_point * (metadata.interval or 0)}
