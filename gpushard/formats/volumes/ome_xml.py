"""The sizes, positions and times in an OME-TIFF's XML."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile

from gpushard.formats.volumes import axes as named, units
from gpushard.formats.volumes.volume import Metadata, Plane, Target

_NO_UNIT = "reference frame"  # in OME's terms
_SLICE_TOLERANCE = 0.1  # of a step, as a stage does not stop exactly
_TIME_TOLERANCE = 1e-6  # within which time points count as evenly spaced


@dataclass(frozen=True)
class _Planes:
    """Some attributes of each of an image's planes."""

    lengths: tuple[int, ...]  # of T, Z and C
    attributes: dict[tuple[int, ...], dict[str, str]]  # by the plane's T, Z and C

    def at(self, t: int, z: int, c: int) -> dict[str, str]:
        """The colours of an RGB image share one plane, which is listed under the first."""
        return self.attributes.get((t, z, c), self.attributes.get((t, z, 0), {}))


def read(file: TiffFile, number: int, space: str) -> Metadata:
    """Return the metadata of one of the file's images, whose axes of space are `space`."""
    try:
        root = ElementTree.fromstring(file.ome_metadata or "")
    except ElementTree.ParseError:
        return Metadata()
    images = [element for element in root.iter() if element.get("SizeX")]
    if not images or (number and len(images) != len(file.series)):  # so they cannot be matched
        return Metadata()
    pixels = images[number]
    positions, times = _planes(pixels, "Position"), _planes(pixels, "DeltaT")
    first = positions.at(0, 0, 0)
    sizes, origin, unit = _geometry(pixels, first, space)
    plane = None
    if "Z" not in space and any(sizes):
        plane = _single_plane(pixels, first, unit)
    steps = _time_steps(times)
    return Metadata(
        sizes if any(sizes) else None,
        unit if any(sizes) else None,
        origin if any(origin) else None,
        native={"ome": times} if any(times.attributes.values()) else {},
        interval=_interval(pixels, steps),
        start_time=_seconds(times.at(0, 0, 0)),
        has_uneven_slices=_has_uneven_slices(pixels, positions),
        channel_shifts=_channel_shifts(pixels, positions, times),
        has_uneven_times=not _are_even(steps),
        native_geometry={"ome": positions} if any(positions.attributes.values()) else {},
        plane=plane,
    )


def _planes(pixels: ElementTree.Element, prefix: str) -> _Planes:
    """Return the planes' attributes whose names begin with `prefix`."""
    attributes = {}
    for plane in pixels:
        if plane.tag.endswith("Plane"):
            key = tuple(int(plane.get(f"The{axis}", 0)) for axis in "TZC")
            attributes[key] = {
                name: value for name, value in plane.items() if name.startswith(prefix)
            }
    return _Planes(tuple(int(pixels.get(f"Size{axis}", 1)) for axis in "TZC"), attributes)


def _geometry(
    pixels: ElementTree.Element, first: dict[str, str], space: str
) -> tuple[tuple[float, ...], tuple[float, ...], str | None]:
    """Return the voxel size and the origin along these axes, and the unit of both."""
    sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in space]
    size_units: list[str | None] = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in space]
    voxel_size, unit = units.alike(sizes, size_units)
    positions = [float(first.get(f"Position{axis}", 0)) for axis in space]
    position_units = [first.get(f"Position{axis}Unit") for axis in space]
    origin = units.alike([*positions, 0], [*position_units, size_units[-1]])[0][:-1]
    return voxel_size, origin, unit


def _single_plane(
    pixels: ElementTree.Element, first: dict[str, str], unit: str | None
) -> Plane | None:
    sizes, origin, own_unit = _geometry(pixels, first, "ZYX")
    return Plane(sizes[0], origin[0]) if own_unit == unit and (sizes[0] or origin[0]) else None


def _has_uneven_slices(pixels: ElementTree.Element, positions: _Planes) -> bool:
    """Whether the first stack's slices do not rise by the voxel size from one to the next."""
    slices = [plane for (t, _, c), plane in sorted(positions.attributes.items()) if t == c == 0]
    placed = [_geometry(pixels, plane, "ZYX") for plane in slices if "PositionZ" in plane]
    # Some programs give every slice the position of the whole stack.
    if len({origin[0] for _, origin, _ in placed}) < 2:
        return False
    steps = np.diff([origin[0] for _, origin, _ in placed])
    size = placed[0][0][0]
    return not np.allclose(steps, size, rtol=_SLICE_TOLERANCE, atol=0)


def _channel_shifts(
    pixels: ElementTree.Element, positions: _Planes, times: _Planes
) -> dict[int, dict[str, float]]:
    def place(channel: int) -> tuple[float, ...]:
        origin = _geometry(pixels, positions.at(0, 0, channel), "ZYX")[1]
        return _seconds(times.at(0, 0, channel)), *origin

    channels = [c for t, z, c in positions.attributes if t == z == 0 and c]
    return {
        c: dict(zip("TZYX", np.subtract(place(c), place(0)).tolist(), strict=True))
        for c in channels
    }


def _seconds(place: dict[str, str]) -> float:
    return float(place.get("DeltaT", 0)) * (units.seconds(1, place.get("DeltaTUnit", "s")) or 0)


def _time_steps(times: _Planes) -> list[float]:
    """Return the seconds from each time point to the next, if all of them have a time."""
    firsts = [plane for key, plane in sorted(times.attributes.items()) if key[1:] == (0, 0)]
    if len(firsts) != times.lengths[0] or not all(firsts):
        return []
    return [_seconds(later) - _seconds(earlier) for earlier, later in pairwise(firsts)]


def _are_even(steps: list[float]) -> bool:
    return not steps or bool(np.allclose(steps, steps[0], rtol=_TIME_TOLERANCE, atol=0))


def _interval(pixels: ElementTree.Element, steps: list[float]) -> float | None:
    """Return the stated time between time points, or else that of evenly spaced planes."""
    if stated := float(pixels.get("TimeIncrement", 0)):
        return units.seconds(stated, pixels.get("TimeIncrementUnit", "s"))
    if steps and steps[0] > 0 and _are_even(steps):
        return steps[0]
    return None


def described(target: Target, axes: str, sizes: dict[str, float]) -> dict[str, Any]:
    """Return tifffile's `metadata` for a target. `sizes` has the known voxel sizes, by axis."""
    metadata = target.metadata
    unit = units.in_ome_xml(metadata.unit) or _NO_UNIT
    origin = dict(zip(named.space(axes), metadata.origin or (), strict=False))
    if metadata.plane and "Z" not in axes:
        if metadata.plane.thickness:
            sizes = sizes | {"Z": metadata.plane.thickness}
        if metadata.plane.position:
            origin["Z"] = metadata.plane.position
    found: dict[str, Any] = {"axes": axes}
    found |= {f"PhysicalSize{axis}": size for axis, size in sizes.items()}
    found |= {f"PhysicalSize{axis}Unit": unit for axis in sizes}
    keys = list(_plane_keys(target, axes))
    positions = _kept(metadata.native_geometry.get("ome"), target, axes) or [
        _position(origin, z * sizes.get("Z", 0), unit) for _, z, _ in keys
    ]
    times = _kept(metadata.native.get("ome"), target, axes) or [
        _time(metadata, t) for t, _, _ in keys
    ]
    if any(positions) or any(times):
        found["Plane"] = [where | when for where, when in zip(positions, times, strict=True)]
    if metadata.interval:
        found["TimeIncrement"] = metadata.interval
    return found


def _kept(planes: _Planes | None, target: Target, axes: str) -> list[dict[str, Any]] | None:
    """Return, for each of the target's planes, the attributes of the plane that it was made from.

    If a result has more or fewer channels than its input, the first channel speaks for all.
    """
    if planes is None or target.corner:
        return None
    time_points, depth, channel_count = named.moved(target.shape, axes, "TZC", 1)
    if time_points != planes.lengths[0]:
        return None
    channels = list(target.metadata.chosen_channels or range(planes.lengths[2]))
    if len(channels) != channel_count:
        channels = channels[:1] * channel_count
    return [
        planes.at(t, z * planes.lengths[1] // depth, channels[c])
        for t, z, c in _plane_keys(target, axes)
    ]


def _plane_keys(target: Target, axes: str) -> Iterator[tuple[int, ...]]:
    """Yield the T, Z and C of each plane, in the order of the file."""
    outer = axes[: axes.index("Y")]
    for indices in np.ndindex(target.shape[: len(outer)]):
        yield named.moved(indices, outer, "TZC", 0)


def _position(origin: dict[str, float], depth: float, unit: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if not any(origin.values()):
        return found
    for axis, position in origin.items():
        found[f"Position{axis}"] = position + depth if axis == "Z" else position
        found[f"Position{axis}Unit"] = unit
    return found


def _time(metadata: Metadata, time_point: int) -> dict[str, Any]:
    if not metadata.start_time or (time_point and not metadata.interval):
        return {}
    return {"DeltaT": metadata.start_time + time_point * (metadata.interval or 0)}
