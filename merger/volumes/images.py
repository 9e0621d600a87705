"""Join image tiles, either by cropping each tile to its core or by blending the overlaps."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from gpushard.formats.volumes.geometry import Box
from gpushard.merger.volumes.mosaic import Mosaic

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray


def cropped_blocks(mosaic: Mosaic) -> Iterator[tuple[Box, NumpyArray]]:
    """Yield the box and the voxels of each tile's core."""
    for block, (piece,) in mosaic.blocks():
        yield block, mosaic.tiles[piece.tile_index].read(block)


def blended_blocks(mosaic: Mosaic) -> Iterator[tuple[Box, NumpyArray]]:
    """Yield each core's box, and the weighted average of all tiles that overlap the core.

    A tile's weight rises linearly from the tile's edge, across the overlap of two halos.
    """
    for block, core in cropped_blocks(mosaic):
        total = np.zeros(core.shape, np.promote_types(core.dtype, np.float64))
        channel_axis_count = core.ndim - len(block.shape)
        weight_sums = np.zeros(block.shape + (1,) * channel_axis_count)
        for tile_index, overlap in mosaic.neighbours.overlapping(block):
            region = overlap.slices_within(block)
            distances = mosaic.seam_distances(tile_index, overlap)
            # Distances are measured to the centre of a voxel, so that no weight is zero.
            ramps = [
                np.minimum(distance + 0.5, max(2 * halo, 0.5))
                for distance, halo in zip(distances, mosaic.grid.halo, strict=True)
            ]
            weights = reduce(np.multiply, ramps).reshape(weight_sums[region].shape)
            total[region] += weights * mosaic.tiles[tile_index].read(overlap)
            weight_sums[region] += weights
        total /= weight_sums
        if core.dtype.kind in "biu":
            total = np.rint(total)
        yield block, total.astype(core.dtype)
