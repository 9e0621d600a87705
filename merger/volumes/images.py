"""Join image tiles: each core once, or with the overlaps blended."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from gpushard.formats.volumes.geometry import Box
from gpushard.merger.volumes.mosaic import Mosaic


def cores(mosaic: Mosaic) -> Iterator[tuple[Box, Any]]:
    for block, (piece,) in mosaic.blocks():
        yield block, mosaic.tiles[piece.tile].read(block)


def blended(mosaic: Mosaic) -> Iterator[tuple[Box, Any]]:
    """A tile's weight rises linearly from its edge, across the overlap."""
    for block, own in cores(mosaic):
        total = np.zeros(own.shape, np.promote_types(own.dtype, np.float64))
        weights = np.zeros(block.shape + (1,) * (own.ndim - len(block.shape)))
        for tile, shared in mosaic.neighbours.of(block):
            ramps = [
                np.minimum(depth + 0.5, max(2 * halo, 0.5))
                for depth, halo in zip(mosaic.depths(tile, shared), mosaic.grid.halo, strict=True)
            ]
            weight = reduce(np.multiply, ramps).reshape(weights[shared.within(block)].shape)
            total[shared.within(block)] += weight * mosaic.tiles[tile].read(shared)
            weights[shared.within(block)] += weight
        total /= weights
        yield block, (np.rint(total) if own.dtype.kind in "biu" else total).astype(own.dtype)
