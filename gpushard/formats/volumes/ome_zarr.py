"""Read and write the metadata of OME-Zarr 0.4 and 0.5.

An OME-Zarr image is a Zarr group that holds a pyramid of arrays. Level 0 has the full resolution,
and viewers use the smaller levels when zoomed out.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import storage
from gpushard.base.json_types import JsonObject
from gpushard.formats.volumes import axis_order, units
from gpushard.formats.volumes.volume import Metadata, Target

#: The order in which OME-Zarr stores axes.
ORDER = "TCZYX"
#: A pyramid ends with the first reduced level whose sides are all at most this long.
_LAST_LEVEL_SIDE = 256
#: An image whose sides are all at most this long gets no reduced levels.
_SINGLE_LEVEL_SIDE = 128
_AXIS_BY_TYPE = {"time": "T", "channel": "C"}
_TYPE_BY_AXIS = {axis: axis_type for axis_type, axis in _AXIS_BY_TYPE.items()}


@dataclass(frozen=True)
class Level:
    """One level of a pyramid."""

    #: The folder of the level's array.
    path: Path
    axes: str
    metadata: Metadata


def find_level(path: Path) -> Level | None:
    """Return the level that a path refers to, or None if the path is not part of an OME-Zarr image.

    For the folder of an image, return the full resolution. For the folder of an array, look for
    that array's level in the metadata of the parent and the grandparent folder.
    """
    # bioformats2raw puts its images into the groups 0, 1 and so on.
    if "bioformats2raw.layout" in _read_attributes(path) and not (path / "1").exists():
        path = path / "0"
    for group in (path, *path.resolve().parents[:2]):
        for image in _read_attributes(group).get("multiscales", ()):
            for level in image["datasets"]:
                if group is path or group / level["path"] == path.resolve():
                    return _parse_level(group, image, level)
    return None


def _read_attributes(group: Path) -> JsonObject:
    """Return a group's OME attributes, in Zarr 3 or Zarr 2. Return {} if they cannot be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (group / "zarr.json").exists():
            return dict(storage.read_json(group / "zarr.json")["attributes"]["ome"])
        return dict(storage.read_json(group / ".zattrs"))
    return {}


def _parse_level(group: Path, image: JsonObject, level: JsonObject) -> Level:
    """Parse `level`, an entry of "datasets" within `image`, which is an entry of "multiscales"."""
    level_path = Path(level["path"])
    if level_path.is_absolute() or ".." in level_path.parts:
        raise ValueError(f"its level {level['path']} lies outside the image's folder")
    # Older versions list only the names of the axes, or nothing.
    axis_entries = [
        {"name": entry} if isinstance(entry, str) else entry for entry in image.get("axes", ORDER)
    ]
    letters = _axis_letters(axis_entries)
    scale, translation = _compose_transformations(image, level, len(letters))

    space_axes = [position for position, letter in enumerate(letters) if letter in axis_order.SPACE]
    space_units = [axis_entries[axis].get("unit") for axis in space_axes]
    sizes, unit = units.to_common_unit([scale[axis] for axis in space_axes], space_units)
    origin, _ = units.to_common_unit([translation[axis] for axis in space_axes], space_units)
    interval = None
    start_time = 0.0
    if "T" in letters:
        time_axis = letters.index("T")
        time_unit = axis_entries[time_axis].get("unit")
        interval = units.seconds(scale[time_axis], time_unit)
        start_time = translation[time_axis] * (units.seconds(1, time_unit) or 0)
    # A scale of 1 without a unit is only the default.
    has_voxel_size = bool(unit) or set(sizes) != {1}
    metadata = Metadata(
        voxel_size=sizes if has_voxel_size else None,
        unit=unit,
        origin=origin if any(origin) else None,
        interval=interval,
        start_time=start_time,
    )
    return Level(group / level_path, "".join(letters), metadata)


def _axis_letters(axis_entries: list[JsonObject]) -> list[str]:
    """Return the letter of each axis, from the axis's type or name."""
    letters = [
        _AXIS_BY_TYPE.get(entry.get("type", ""), entry["name"].upper()) for entry in axis_entries
    ]
    if axis_order.are_valid("".join(letters)):
        return letters
    # The axes of space may have any names. Call them Z, Y and X, by their positions.
    space_axes = [position for position, letter in enumerate(letters) if letter not in ("T", "C")]
    for position, letter in zip(space_axes, axis_order.SPACE[-len(space_axes) :], strict=False):
        letters[position] = letter
    return letters


def _compose_transformations(
    image: JsonObject, level: JsonObject, axis_count: int
) -> tuple[list[float], list[float]]:
    """Apply the level's transformations and then the image's. Return the scale and translation."""
    scale = [1.0] * axis_count
    translation = [0.0] * axis_count
    for entry in (level, image):
        for step in entry.get("coordinateTransformations", ()):
            factors = step.get("scale", [1] * axis_count)
            offsets = step.get("translation", [0] * axis_count)
            scale = [old * factor for old, factor in zip(scale, factors, strict=True)]
            translation = [
                old * factor + offset
                for old, factor, offset in zip(translation, factors, offsets, strict=True)
            ]
    return scale, translation


def pyramid_factors(target: Target) -> Iterator[list[int]]:
    """Yield, for each level, the factor by which each axis is reduced from the full resolution.

    An axis whose voxels are already thick is not halved until the other axes have caught up.
    """
    sizes = _for_all_axes(target, target.metadata.voxel_size)
    factors = [1] * len(target.shape)
    max_side = _SINGLE_LEVEL_SIDE
    while True:
        yield list(factors)
        lengths = [
            math.ceil(length / factor) for length, factor in zip(target.shape, factors, strict=True)
        ]
        reducible_axes = [
            axis
            for axis, letter in enumerate(target.axes)
            if letter in axis_order.SPACE and lengths[axis] > 1
        ]
        if all(lengths[axis] <= max_side for axis in reducible_axes):
            return
        thinnest = min(sizes[axis] * factors[axis] for axis in reducible_axes)
        for axis in reducible_axes:
            # If any voxel size is unknown, `thinnest` is 0 and every axis is halved.
            if not thinnest or sizes[axis] * factors[axis] < 2 * thinnest:
                factors[axis] *= 2
                max_side = _LAST_LEVEL_SIDE


def write_group(path: Path, target: Target, attributes: JsonObject, *, zarr3: bool) -> None:
    """Write the files that make the folder `path` an OME-Zarr image with further `attributes`.

    The version is OME-Zarr 0.5 with `zarr3`, and otherwise 0.4.
    """
    level_entries = _level_entries(target)
    sizes = _for_all_axes(target, target.metadata.voxel_size)
    axis_entries = [
        _axis_entry(letter, target.metadata, has_size=bool(size))
        for letter, size in zip(target.axes, sizes, strict=True)
    ]
    image = {"name": "image", "axes": axis_entries, "datasets": level_entries}
    if zarr3:
        ome_attributes = {"ome": {"version": "0.5", "multiscales": [image]}}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes | ome_attributes}
        (path / "zarr.json").write_text(json.dumps(group))
    else:
        multiscales = [image | {"version": "0.4"}]
        (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
        (path / ".zattrs").write_text(json.dumps(attributes | {"multiscales": multiscales}))


def _level_entries(target: Target) -> list[JsonObject]:
    """Return the entry of "datasets" for each level of the pyramid."""
    metadata = target.metadata
    sizes = [size or 1.0 for size in _for_all_axes(target, metadata.voxel_size)]
    origin = list(_for_all_axes(target, metadata.origin))
    if "T" in target.axes and metadata.interval:
        time_axis = target.axes.index("T")
        sizes[time_axis] = metadata.interval
        origin[time_axis] = metadata.start_time
    entries = []
    for number, factors in enumerate(pyramid_factors(target)):
        scale = [size * factor for size, factor in zip(sizes, factors, strict=True)]
        # Coordinates refer to the centres of voxels, so a larger first voxel moves the origin.
        translation = [
            start + (level_size - size) / 2
            for start, level_size, size in zip(origin, scale, sizes, strict=True)
        ]
        steps = [
            {"type": "scale", "scale": scale},
            {"type": "translation", "translation": translation},
        ]
        entries.append({"path": str(number), "coordinateTransformations": steps})
    return entries


def _for_all_axes(target: Target, space_values: tuple[float, ...] | None) -> tuple[float, ...]:
    """Expand values for the axes of space to all of a target's axes. The other axes get 0."""
    space_axes = axis_order.only_space(target.axes)
    return axis_order.reorder_values(space_values or (), space_axes, target.axes, missing=0.0)


def _axis_entry(letter: str, metadata: Metadata, *, has_size: bool) -> dict[str, str]:
    """Return the entry of "axes" for one axis. `has_size` says that its voxel size is known."""
    entry = {"name": letter.lower(), "type": _TYPE_BY_AXIS.get(letter, "space")}
    length_unit = units.in_ome_zarr(metadata.unit) if has_size else None
    if letter == "T" and metadata.interval:
        entry["unit"] = "second"
    elif length_unit:
        entry["unit"] = length_unit
    return entry
