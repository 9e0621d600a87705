"""Plans for a trial of a tiled job: one box of the volume, in tiles and as a whole."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.formats import volume_files
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.formats.volumes.volume import Choice
from gpushard.job import Plan
from gpushard.job.plan_details import TileDetails
from gpushard.splitter.tiles.plan import shards_of

_MOST_VOXELS = 1 << 22  # in a box that is larger than the job's own tiles
_PLACES = 8


def plans(plan: Plan, *, small: bool) -> tuple[Plan, Plan]:
    """The box is two tiles along each axis, with the job's halo.

    If that is large, or with `small`, the tiles are halved, so that it needs no more memory than
    one of the job's own does.
    """
    details = plan.details_as(TileDetails)
    grid = details.grid
    shape = [min(length, 2 * tile) for length, tile in zip(grid.shape, grid.tile, strict=True)]
    shape[0] = 1 if details.time_axes else shape[0]
    parts = replace(grid, shape=shape)
    if small or math.prod(shape) > _MOST_VOXELS:
        axes = zip(grid.shape, grid.tile, strict=True)
        tile = [_half(tile) if tile < length else tile for length, tile in axes]
        parts = replace(grid, shape=list(map(min, grid.shape, grid.tile)), tile=tile)
    origin = _telling_place(plan, grid, parts)
    voxel_bytes = plan.shards[0].weight // math.prod(grid.padded(0))

    def sample(own: Grid) -> Plan:
        placed = replace(details, grid=own, origin=origin)
        return replace(plan, details=placed, shards=shards_of(own, voxel_bytes))

    return sample(parts), sample(replace(parts, tile=parts.shape))


def _half(tile: int) -> int:
    """A multiple of as high a power of two as the tile is, so that a network pools alike."""
    step = min(tile & -tile, max(1, tile // 2))
    return -(-tile // 2 // step) * step


def _telling_place(plan: Plan, grid: Grid, parts: Grid) -> list[int]:
    """Of several, the one whose tiles differ most. An empty background would pass any trial."""
    choices = [
        sorted({(length - size) * n // 4 // step * step for n in (1, 2, 3, 0)})
        for length, size, step in zip(
            grid.shape, parts.shape, map(math.lcm, grid.tile, grid.align), strict=True
        )
    ]
    places = list(product(*choices))
    places = [places[at] for at in np.random.default_rng(0).permutation(len(places))[:_PLACES]]
    details = plan.details_as(TileDetails)
    path, choice = Path(plan.paths[0]), Choice(details.series, details.channels)
    with volume_files.opened(path, details.inner[0], details.axes_of(0), choice) as volume:

        def variety(place: tuple[int, ...]) -> tuple[int, float]:
            spans = [(at, at + size) for at, size in zip(place, parts.shape, strict=True)]
            array: Any = np.nan_to_num(volume.get(Box.of(spans).slices).real.astype(np.float32))
            tiles = [array[parts.box(index).slices] for index in range(len(parts))]
            return len({(tile.min(), tile.max()) for tile in tiles}), float(array.std())

        return list(max(places, key=variety))
