"""The sizes, positions and times in an OME-TIFF's XML."""

from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile

from gpushard.formats.volumes import axes as named, units
from gpushard.formats.volumes.volume import Metadata, Plane, Target

_NO_UNIT = "reference frame"  # in OME's terms
_TIME_TOLERANCE = 1e-6  # within which time points count as evenly spaced

#: The attributes of each plane that say where and when it was taken, by its T and Z.
_Places = dict[tuple[int, int], dict[str, str]]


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
    places = _places(pixels)
    first = places.get((0, 0), {})
    sizes, origin, unit = _geometry(pixels, first, space)
    plane = None
    if "Z" not in space and any(sizes):
        plane = _single_plane(pixels, first, unit)
    lengths = int(pixels.get("SizeT", 1)), int(pixels.get("SizeZ", 1))
    return Metadata(
        sizes if any(sizes) else None,
        unit if any(sizes) else None,
        origin if any(origin) else None,
        interval=_interval(pixels, places),
        start_time=_seconds(first),
        native_geometry={"ome": (lengths, places)} if any(places.values()) else {},
        plane=plane,
    )


def _places(pixels: ElementTree.Element) -> _Places:
    """A result's channels need not be the input's, so the first channel speaks for all."""
    places: _Places = {}
    for plane in pixels:
        if plane.tag.endswith("Plane") and not int(plane.get("TheC", 0)):
            key = int(plane.get("TheT", 0)), int(plane.get("TheZ", 0))
            places[key] = {
                name: value
                for name, value in plane.items()
                if name.startswith(("Position", "DeltaT"))
            }
    return places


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


def _seconds(place: dict[str, str]) -> float:
    return float(place.get("DeltaT", 0)) * (units.seconds(1, place.get("DeltaTUnit", "s")) or 0)


def _interval(pixels: ElementTree.Element, places: _Places) -> float | None:
    """Return the stated time between time points, or else that of evenly spaced planes."""
    if stated := float(pixels.get("TimeIncrement", 0)):
        return units.seconds(stated, pixels.get("TimeIncrementUnit", "s"))
    times = [_seconds(place) for (_, z), place in sorted(places.items()) if z == 0]
    if len(times) < 2 or len(times) != int(pixels.get("SizeT", 1)):
        return None
    steps = np.diff(times)
    is_even = steps[0] > 0 and np.allclose(steps, steps[0], rtol=_TIME_TOLERANCE, atol=0)
    return float(steps[0]) if is_even else None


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
    lengths, places = metadata.native_geometry.get("ome", (None, {}))
    if not target.corner and lengths == named.moved(target.shape, axes, "TZ", 1):
        found["Plane"] = [places.get(key, {}) for key in _plane_keys(target, axes)]
    elif any(origin.values()) or metadata.start_time:
        found["Plane"] = [
            _position(origin, z * sizes.get("Z", 0), unit) | _time(metadata, t)
            for t, z in _plane_keys(target, axes)
        ]
    if metadata.interval:
        found["TimeIncrement"] = metadata.interval
    return found


def _plane_keys(target: Target, axes: str) -> Iterator[tuple[int, ...]]:
    """Yield the T and Z of each plane, in the order of the file."""
    outer = axes[: axes.index("Y")]
    for indices in np.ndindex(target.shape[: len(outer)]):
        yield named.moved(indices, outer, "TZ", 0)


def _position(origin: dict[str, float], depth: float, unit: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for axis, position in origin.items():
        found[f"Position{axis}"] = position + depth if axis == "Z" else position
        found[f"Position{axis}Unit"] = unit
    return found


def _time(metadata: Metadata, time_point: int) -> dict[str, Any]:
    if not metadata.start_time or (time_point and not metadata.interval):
        return {}
    return {"DeltaT": metadata.start_time + time_point * (metadata.interval or 0)}
