"""Plan a trial of a tiled job, which computes one box of the volume in tiles and as a whole."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from gpushard.formats import volume_files
from gpushard.formats.volumes.geometry import Box, Grid, round_up
from gpushard.formats.volumes.volume import Choice
from gpushard.job import Plan
from gpushard.job.plan_details import TileDetails
from gpushard.splitter.tiles.plan import tile_shards

#: If a box of two tiles on each axis has more voxels than this, the trial uses a box of one tile.
_MAX_BOX_VOXELS = 1 << 22
#: The number of positions for the box that are read and compared.
_CANDIDATE_COUNT = 8


def tiled_and_whole_plans(plan: Plan, *, small: bool) -> tuple[Plan, Plan]:
    """Return two plans for the same box of the volume: one in tiles, and one in a single piece.

    The box is two tiles long on each axis, and the tiles have the job's halo. If that box is too
    large, or if `small` is set, the box has the size of one of the job's tiles, and the trial's
    tiles are half as long. The single piece then needs no more memory than the job does.
    """
    details = plan.details_as(TileDetails)
    grid = details.grid
    shape = [min(length, 2 * tile) for length, tile in zip(grid.shape, grid.tile, strict=True)]
    if details.time_axes:
        shape[0] = 1
    if small or math.prod(shape) > _MAX_BOX_VOXELS:
        half_tile = [
            _half_length(tile) if tile < length else tile
            for length, tile in zip(grid.shape, grid.tile, strict=True)
        ]
        trial_grid = replace(grid, shape=list(map(min, grid.shape, grid.tile)), tile=half_tile)
    else:
        trial_grid = replace(grid, shape=shape)
    origin = _most_varied_origin(plan, grid, trial_grid)
    voxel_bytes = plan.shards[0].weight // math.prod(grid.padded_shape(0))

    def plan_with(new_grid: Grid) -> Plan:
        new_details = replace(details, grid=new_grid, origin=origin)
        return replace(plan, details=new_details, shards=tile_shards(new_grid, voxel_bytes))

    single_piece = replace(trial_grid, tile=trial_grid.shape)
    return plan_with(trial_grid), plan_with(single_piece)


def _half_length(tile: int) -> int:
    """Return about half of a tile's length, such that a network's pooling stays aligned.

    If possible, the result is a multiple of the highest power of two that divides `tile`.
    """
    highest_power_of_two = tile & -tile
    step = min(highest_power_of_two, max(1, tile // 2))
    return round_up((tile + 1) // 2, step)


def _most_varied_origin(plan: Plan, grid: Grid, trial_grid: Grid) -> list[int]:
    """Try several positions for the trial's box, and return the one with the most varied tiles.

    A box of empty background would pass any trial.
    """
    details = plan.details_as(TileDetails)
    choice = Choice(details.series, details.channels)
    path = Path(plan.inputs[0].path)
    with volume_files.open_volume(path, details.inner[0], details.axes_of(0), choice) as volume:

        def variety(origin: tuple[int, ...]) -> tuple[int, float]:
            axes = zip(origin, trial_grid.shape, strict=True)
            box = Box.from_spans([(start, start + length) for start, length in axes])
            array = np.nan_to_num(volume.get(box.slices).real.astype(np.float32))
            tiles = [array[trial_grid.box(index).slices] for index in range(len(trial_grid))]
            distinct_ranges = {(tile.min(), tile.max()) for tile in tiles}
            return len(distinct_ranges), float(array.std())

        return list(max(_candidate_origins(grid, trial_grid), key=variety))


def _candidate_origins(grid: Grid, trial_grid: Grid) -> list[tuple[int, ...]]:
    """Return a deterministic selection of positions for the box, aligned with the job's tiles."""
    steps = map(math.lcm, grid.tile, grid.align)
    starts_by_axis = []
    for volume_length, box_length, step in zip(grid.shape, trial_grid.shape, steps, strict=True):
        room = volume_length - box_length
        quarters = [room * quarter // 4 for quarter in range(4)]
        starts_by_axis.append(sorted({start // step * step for start in quarters}))
    origins = list(product(*starts_by_axis))
    shuffled = np.random.default_rng(0).permutation(len(origins))
    return [origins[position] for position in shuffled[:_CANDIDATE_COUNT]]
