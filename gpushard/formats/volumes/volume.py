"""What every volume format's module takes and gives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.formats.volumes import units
from gpushard.formats.volumes.geometry import Box

Put = Callable[[Box, Any], None]


@dataclass(frozen=True)
class Plane:
    """What a file says of Z for an image that has only one plane. 0 is unknown."""

    thickness: float
    position: float


@dataclass(frozen=True)
class Metadata:
    """Sizes and origins are in the order of the array's axes of space. A size of 0 is unknown."""

    voxel_size: tuple[float, ...] | None = None
    unit: str | None = None
    origin: tuple[float, ...] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    native: dict[str, Any] = field(default_factory=dict)  # by format: what only that one can hold
    interval: float | None = None  # between time points, in seconds
    # Like `native`, but it describes the voxels' grid, so it is dropped when their size changes.
    native_geometry: dict[str, Any] = field(default_factory=dict)
    start_time: float = 0.0  # of the first time point, in seconds
    plane: Plane | None = None  # if the array has no axis for Z
    # What the file calls the array's axes of space, where it permutes them and they stay as stored.
    space_names: str = ""
    has_uneven_times: bool = False  # which `start_time` and `interval` cannot describe
    has_uneven_slices: bool = False  # which `origin` and `voxel_size` cannot describe
    # For each channel, how far it lies from the first along T, Z, Y and X.
    channel_shifts: dict[int, dict[str, float]] = field(default_factory=dict)
    chosen_channels: Sequence[int] = ()  # by their numbers in the file, if not all are used


@dataclass(frozen=True)
class Choice:
    """The part of a file that the user chose. Both count from 0."""

    series: int | None = None  # one of several images
    channels: Sequence[int] = ()


#: All of a file.
WHOLE = Choice()


@dataclass(frozen=True)
class Volume:
    """An open volume. `get` reads a part of it."""

    shape: tuple[int, ...]
    dtype: Any
    get: Callable[[tuple[slice, ...]], Any]
    metadata: Metadata = field(default_factory=Metadata)
    axes: str = ""  # such as TZCYX, where the file names them
    is_chunked: bool = False  # whether boxes are cheaper to read than planes
    # For a volume that is a folder: the paths within it that a part may be read from.
    files: Callable[[tuple[slice, ...]], Iterable[Path]] = lambda _: ()
    is_appended: bool = False  # whether it is made of images that the file keeps apart
    linked: Sequence[Path] = ()  # other files that hold a part of it
    warning: str = ""  # about how it is read: a sentence without its subject, which is the file


@dataclass(frozen=True)
class Target:
    """A volume to be written. What is never put is zero."""

    shape: tuple[int, ...]
    dtype: Any
    block: tuple[int, ...]  # the size of the boxes that will be put, without channels
    metadata: Metadata
    compress: bool = False
    corner: tuple[int, ...] = ()  # for a tile: where it begins in the volume that it was cut from
    axes: str = ""  # if they are named
    is_ome: bool = False
    chunks: tuple[int, ...] = ()  # if not those that `chunks` would choose


def chunks(target: Target) -> tuple[int, ...]:
    """A chunk shape of about 64 voxels a side. If it divides the blocks, each is written once."""
    if target.chunks:
        return target.chunks
    side = 64 if len(target.block) - ("T" in target.axes) == 3 else 512
    spatial = [
        next((n for n in range(side, side // 4, -1) if block % n == 0), min(side, block))
        for block in map(min, target.block, target.shape)
    ]
    return (*spatial, *target.shape[len(spatial) :])


def neutral(attributes: dict[str, Any], **native: Any) -> Metadata:
    """The metadata of a format that has only free attributes."""

    def numbers(name: str) -> tuple[float, ...] | None:
        value = np.asarray(attributes.get(name, ""))
        return (
            tuple(value.astype(float).tolist())
            if value.ndim == 1 and value.dtype.kind in "iuf"
            else None
        )

    sizes, unit = numbers("voxel_size"), attributes.get("unit")
    if not sizes and numbers("element_size_um"):
        sizes, unit = numbers("element_size_um"), "um"
    if not sizes and isinstance(n5 := attributes.get("pixelResolution"), dict):
        sizes, unit = neutral({"voxel_size": n5.get("dimensions", "")}).voxel_size, n5.get("unit")
    if not sizes and isinstance(listed := attributes.get("units"), list) and len(set(listed)) == 1:
        sizes, unit = numbers("resolution"), listed[0]
    unit = unit.decode(errors="replace") if isinstance(unit, bytes) else unit
    unit = unit if isinstance(unit, str) else None
    interval = units.seconds(attributes.get("seconds_between_time_points"), "s")
    start = attributes.get("seconds_at_first_time_point")
    start = float(start) if isinstance(start, int | float) else 0.0
    return Metadata(sizes, unit, numbers("origin"), attributes, native, interval, start_time=start)


def named_axes(attributes: dict[str, Any], shape: tuple[int, ...]) -> str:
    """Those that an attribute `axes` gives, as N5's does. Those of space alone stay as stored."""
    given = attributes.get("axes")
    names = list(given) if isinstance(given, str | list | np.ndarray) and np.size(given) else []
    axes = "".join(map(str, names)).upper()
    is_whole = len(names) == len(shape) == len(set(axes)) and set("YX") <= set(axes) <= set("TCZYX")
    return axes if is_whole and set(axes) & set("TC") else ""


def as_attributes(target: Target) -> dict[str, Any]:
    metadata = target.metadata
    known = {"voxel_size": metadata.voxel_size, "unit": metadata.unit, "origin": metadata.origin}
    more = {
        "seconds_between_time_points": metadata.interval,
        "seconds_at_first_time_point": metadata.start_time,
    }
    ours = {name: value for name, value in (known | more).items() if value}
    return ours | metadata.attributes | ({"axes": list(target.axes.lower())} if target.axes else {})


def filled(array: Any, padding: list[tuple[int, int]], filling: str) -> Any:
    """`padding` is for the leading axes, and `filling` is a value of --pad."""
    if not any(map(any, padding)):
        return array
    mode: Any = "constant" if filling == "zero" else filling
    return np.pad(array, padding + [(0, 0)] * (array.ndim - len(padding)), mode)
