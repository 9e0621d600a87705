"""What OME-Zarr 0.4 and 0.5 say about an image, and the pyramid that viewers want."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpushard.base import storage
from gpushard.formats.volumes import axes as named, units
from gpushard.formats.volumes.volume import Metadata, Target

ORDER = "TCZYX"
_SMALLEST_SIDE = 256
_BY_TYPE = {"time": "T", "channel": "C"}


@dataclass(frozen=True)
class Level:
    path: Path  # of its array
    axes: str
    metadata: Metadata


def find(path: Path) -> Level | None:
    """A group's full resolution, or what the group above an array says of it."""
    if "bioformats2raw.layout" in _attributes(path) and not (path / "1").exists():
        path = path / "0"
    for group in (path, *path.resolve().parents[:2]):
        for image in _attributes(group).get("multiscales", ()):
            for level in image["datasets"]:
                if group is path or group / level["path"] == path.resolve():
                    return _level(group, image, level)
    return None


def _attributes(group: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (group / "zarr.json").exists():
            return dict(storage.read_json(group / "zarr.json")["attributes"]["ome"])
        return dict(storage.read_json(group / ".zattrs"))
    return {}


def _level(group: Path, image: dict[str, Any], level: dict[str, Any]) -> Level:
    if Path(level["path"]).is_absolute() or ".." in Path(level["path"]).parts:
        raise ValueError(f"its level {level['path']} lies outside it")
    listed: list[Any] = [
        {"name": one} if isinstance(one, str) else one for one in image.get("axes", ORDER)
    ]
    letters: list[str] = [_BY_TYPE.get(one.get("type"), one["name"].upper()) for one in listed]
    if not named.are_valid("".join(letters)):  # those of space may have any names
        space = list("ZYX"[-sum(letter not in ("T", "C") for letter in letters) :])
        letters = [one if one in ("T", "C") or not space else space.pop(0) for one in letters]
    scale, shift = [1.0] * len(letters), [0.0] * len(letters)
    for step in (
        step for one in (level, image) for step in one.get("coordinateTransformations", ())
    ):
        factors, added = (
            step.get("scale", [1] * len(scale)),
            step.get("translation", [0] * len(scale)),
        )
        scale = [old * factor for old, factor in zip(scale, factors, strict=True)]
        shift = [old * f + more for old, f, more in zip(shift, factors, added, strict=True)]
    space_at = [at for at, letter in enumerate(letters) if letter in named.SPACE]
    each = [listed[at].get("unit") for at in space_at]
    sizes, unit = units.alike([scale[at] for at in space_at], each)
    origin, _ = units.alike([shift[at] for at in space_at], each)
    interval, start_time = None, 0.0
    if "T" in letters:
        at = letters.index("T")
        interval = units.seconds(scale[at], listed[at].get("unit"))
        start_time = shift[at] * (units.seconds(1, listed[at].get("unit")) or 0)
    is_known = unit or set(sizes) != {1}
    metadata = Metadata(
        sizes if is_known else None,
        unit,
        origin if any(origin) else None,
        interval=interval,
        start_time=start_time,
    )
    return Level(group / level["path"], "".join(letters), metadata)


def factors(target: Target) -> Iterator[list[int]]:
    """For each level, how many voxels of the full resolution make one of its own along each axis.

    An axis whose voxels are thick already is not halved until the others have caught up.
    """
    sizes = _along(target, target.metadata.voxel_size, 0.0)
    found = [1] * len(target.shape)
    while True:
        yield list(found)
        lengths = [math.ceil(n / factor) for n, factor in zip(target.shape, found, strict=True)]
        space = [
            at for at, axis in enumerate(target.axes) if axis in named.SPACE and lengths[at] > 1
        ]
        if max((lengths[at] for at in space), default=0) <= _SMALLEST_SIDE // (
            1 + (max(found) < 2)
        ):
            return
        thinnest = min(sizes[at] * found[at] for at in space)
        for at in space:
            found[at] *= 2 if not thinnest or sizes[at] * found[at] < 2 * thinnest else 1


def describe(path: Path, target: Target, attributes: dict[str, Any], *, zarr3: bool) -> None:
    metadata, axes = target.metadata, target.axes
    sizes = [size or 1.0 for size in _along(target, metadata.voxel_size, 0.0)]
    sizes = [
        (metadata.interval or 1.0) if a == "T" else s for a, s in zip(axes, sizes, strict=True)
    ]
    origin, levels = list(_along(target, metadata.origin, 0.0)), []
    if "T" in axes and metadata.interval:
        origin[axes.index("T")] = metadata.start_time
    for number, own in enumerate(factors(target)):
        scale = [size * factor for size, factor in zip(sizes, own, strict=True)]
        # Coordinates are those of the voxels' centres.
        shift = [at + (new - old) / 2 for at, new, old in zip(origin, scale, sizes, strict=True)]
        steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
        levels.append({"path": str(number), "coordinateTransformations": steps})
    known = _along(target, metadata.voxel_size, 0.0)
    image = {
        "name": "image",
        "axes": [_axis(axis, metadata, bool(size)) for axis, size in zip(axes, known, strict=True)],
        "datasets": levels,
    }
    if zarr3:
        own_part = {"ome": {"version": "0.5", "multiscales": [image]}}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes | own_part}
        (path / "zarr.json").write_text(json.dumps(group))
        return
    (path / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    (path / ".zattrs").write_text(
        json.dumps(attributes | {"multiscales": [image | {"version": "0.4"}]})
    )


def _along(target: Target, values: tuple[float, ...] | None, missing: float) -> tuple[float, ...]:
    return named.moved(values or (), named.space(target.axes), target.axes, missing)


def _axis(axis: str, metadata: Metadata, has_size: bool) -> dict[str, str]:
    kind = {letter: kind for kind, letter in _BY_TYPE.items()}.get(axis, "space")
    unit = units.in_ome_zarr(metadata.unit) if has_size else None
    unit = "second" if axis == "T" and metadata.interval else unit
    return {"name": axis.lower(), "type": kind} | ({"unit": unit} if unit else {})
