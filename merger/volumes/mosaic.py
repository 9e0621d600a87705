"""Overlapping tiles on disk, and the choice of the tile from which each voxel is taken."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpushard.formats.volumes.geometry import Box, Grid, Neighbours

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray

#: The distance to a seam in a direction in which there is no seam.
_NO_SEAM = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Tile:
    """The result for one box of the volume."""

    box: Box
    #: A .npy file that holds the whole box.
    path: Path
    #: What to call the tile in messages.
    name: str

    def read(self, part: Box) -> NumpyArray:
        """Read a part of the tile. `part` is in the coordinates of the volume."""
        return np.array(np.load(self.path, mmap_mode="r")[part.slices_within(self.box)], order="C")


@dataclass(frozen=True)
class Piece:
    """The part of an output block that comes from one tile."""

    tile_index: int
    box: Box
    #: The voxels of the box that come from this tile, or None if all of them do.
    mask: NumpyArray | None = None


@dataclass(frozen=True)
class Mosaic:
    """All tiles of one output volume."""

    #: The output is written in blocks, which are the cores of this grid.
    grid: Grid
    tiles: Sequence[Tile]
    #: Each tile's core, or None if the tiles do not lie on a grid, as with --ffn.
    cores: Sequence[Box] | None

    @cached_property
    def neighbours(self) -> Neighbours:
        """An index that finds the tiles which overlap a box."""
        return Neighbours([tile.box for tile in self.tiles])

    def blocks(self) -> Iterator[tuple[Box, list[Piece]]]:
        """Yield each output block with its pieces. Each covered voxel is in exactly one piece."""
        if self.cores is not None:
            for tile_index, core in enumerate(self.cores):
                yield core, [Piece(tile_index, core)]
            return
        for block in map(self.grid.core, range(len(self.grid))):
            if overlaps := self.neighbours.overlapping(block):
                yield block, self._divide_block(block, overlaps)

    def seam_distances(self, tile_index: int, part: Box) -> list[NumpyArray]:
        """Return, for each axis, how far each voxel of `part` is from the tile's nearest seam.

        The arrays broadcast to the shape of `part`. The border of the volume is not a seam.
        """
        tile_spans = self.tiles[tile_index].box.spans
        distances = []
        for (start, stop), (tile_start, tile_stop), length in zip(
            part.spans, tile_spans, self.grid.shape, strict=True
        ):
            positions = np.arange(start, stop, dtype=np.int32)
            no_seam = np.full_like(positions, _NO_SEAM)
            from_start = positions - tile_start if tile_start != 0 else no_seam
            from_stop = tile_stop - 1 - positions if tile_stop < length else no_seam
            distances.append(np.minimum(from_start, from_stop))
        return list(np.ix_(*distances))

    def _divide_block(self, block: Box, overlaps: list[tuple[int, Box]]) -> list[Piece]:
        """Give each voxel of a block to the tile in which the voxel is farthest from a seam."""
        best_distance = np.full(block.shape, -1, np.int32)
        owner = np.full(block.shape, -1, np.int32)
        for tile_index, overlap in overlaps:
            region = overlap.slices_within(block)
            distance = reduce(np.minimum, self.seam_distances(tile_index, overlap))
            owner[region][distance > best_distance[region]] = tile_index
            np.maximum(best_distance[region], distance, out=best_distance[region])
        return [
            Piece(tile_index, overlap, mask=owner[overlap.slices_within(block)] == tile_index)
            for tile_index, overlap in overlaps
        ]
