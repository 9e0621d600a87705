"""What every volume format's module takes and gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.formats.volumes.geometry import Box

Put = Callable[[Box, Any], None]


@dataclass(frozen=True)
class Metadata:
    """Sizes and origins are in the array's axis order."""

    voxel_size: tuple[float, ...] | None = None
    unit: str | None = None
    origin: tuple[float, ...] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    native: dict[str, Any] = field(default_factory=dict)  # by format: what only that one can hold


@dataclass(frozen=True)
class Volume:
    """An open volume. `get` reads a part of it."""

    shape: tuple[int, ...]
    dtype: Any
    get: Callable[[tuple[slice, ...]], Any]
    metadata: Metadata = field(default_factory=Metadata)
    has_channels: bool = False  # where the format says so
    # For a volume that is a folder: the paths within it that a part may be read from.
    files: Callable[[tuple[slice, ...]], Iterable[Path]] = lambda _: ()


@dataclass(frozen=True)
class Target:
    """A volume to be written. What is never put is zero."""

    shape: tuple[int, ...]
    dtype: Any
    block: tuple[int, ...]  # the size of the boxes that will be put, without channels
    metadata: Metadata
    compress: bool = False
    corner: tuple[int, ...] = ()  # for a tile: where it begins in the volume that it was cut from


def chunks(target: Target) -> tuple[int, ...]:
    """A chunk shape of about 64 voxels a side. If it divides the blocks, each is written once."""
    side = 64 if len(target.block) == 3 else 512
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
    unit = unit if isinstance(unit, str) else None
    return Metadata(sizes, unit, numbers("origin"), attributes, native)


def as_attributes(metadata: Metadata) -> dict[str, Any]:
    known = {"voxel_size": metadata.voxel_size, "unit": metadata.unit, "origin": metadata.origin}
    return {name: value for name, value in known.items() if value} | metadata.attributes
