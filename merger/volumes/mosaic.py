"""Overlapping tiles on disk, and which of them each voxel of the output is taken from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.formats.volumes.geometry import Box, Grid, Neighbours

_FAR = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Tile:
    box: Box
    path: Path  # a .npy file
    name: str  # for messages

    def read(self, part: Box) -> Any:
        return np.array(np.load(self.path, mmap_mode="r")[part.within(self.box)], order="C")


@dataclass(frozen=True)
class Piece:
    tile: int
    box: Box
    mask: Any = None  # if only some voxels of the box come from this tile


@dataclass(frozen=True)
class Mosaic:
    grid: Grid  # the output is written by its cores
    tiles: Sequence[Tile]
    cores: Sequence[Box] | None  # each tile's; None for tiles that lie anyhow

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours([tile.box for tile in self.tiles])

    def blocks(self) -> Iterator[tuple[Box, list[Piece]]]:
        """Each voxel that a tile covers is in exactly one piece."""
        if self.cores is not None:
            yield from ((core, [Piece(at, core)]) for at, core in enumerate(self.cores))
            return
        for block in map(self.grid.core, range(len(self.grid))):
            if found := self.neighbours.of(block):
                yield block, self._by_depth(block, found)

    def depths(self, tile: int, part: Box) -> list[Any]:
        """For each axis, how far inside the tile each voxel is. The volume's edge is no seam."""
        found = []
        for (start, stop), (low, high), length in zip(
            part.spans, self.tiles[tile].box.spans, self.grid.shape, strict=True
        ):
            at = np.arange(start, stop, dtype=np.int32)
            far = np.full_like(at, _FAR)
            found.append(
                np.minimum(at - low if low else far, high - 1 - at if high < length else far)
            )
        return list(np.ix_(*found))

    def _by_depth(self, block: Box, found: list[tuple[int, Box]]) -> list[Piece]:
        deepest = np.full(block.shape, -1, np.int32)
        owner = np.full(block.shape, -1, np.int32)
        for tile, shared in found:
            depth = reduce(np.minimum, self.depths(tile, shared))
            owner[shared.within(block)][depth > deepest[shared.within(block)]] = tile
            np.maximum(deepest[shared.within(block)], depth, out=deepest[shared.within(block)])
        return [Piece(tile, shared, owner[shared.within(block)] == tile) for tile, shared in found]
