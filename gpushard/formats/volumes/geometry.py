"""Boxes, and the grid that cuts a volume into tiles. This module does no I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gpushard.base import UsageError


class Box(NamedTuple):
    """A rectangular part of a volume. `start` is inclusive and `stop` is exclusive."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def from_spans(cls, spans: Sequence[tuple[int, int]]) -> "Box":
        """Build a box from a (start, stop) pair for each axis."""
        return cls(tuple(start for start, _ in spans), tuple(stop for _, stop in spans))

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The (start, stop) pair of each axis."""
        return list(zip(self.start, self.stop, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of the box along each axis."""
        return tuple(stop - start for start, stop in self.spans)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slices that select this box from the whole volume."""
        return tuple(slice(start, stop) for start, stop in self.spans)

    def slices_within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the slices that select this box from an array that holds the box `outer`."""
        return tuple(
            slice(start - offset, stop - offset)
            for (start, stop), offset in zip(self.spans, outer.start, strict=True)
        )

    def overlap(self, other: "Box") -> "Box | None":
        """Return the intersection of two boxes, or None if they do not overlap."""
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        intersection = Box(start, stop)
        return intersection if min(intersection.shape) > 0 else None

    def __str__(self) -> str:
        return ",".join(f"{start}:{stop}" for start, stop in self.spans)


@dataclass(frozen=True)
class Grid:
    """A division of a volume into tiles, which are numbered with the last axis varying fastest.

    The cores of the tiles cover the volume exactly once. A tile's box is its core plus its halo.
    Each field has one value for each axis.
    """

    #: The shape of the volume, without channels. Time, if present, is the first axis.
    shape: Sequence[int]
    #: The shape of a core. Its length along the time axis is 1.
    tile: Sequence[int]
    #: The width of the border on each side of a core.
    halo: Sequence[int]
    #: A tile's start, and the shape that a worker receives, are multiples of these numbers.
    align: Sequence[int]

    @property
    def counts(self) -> list[int]:
        """The number of tiles along each axis."""
        return [
            math.ceil(length / tile) for length, tile in zip(self.shape, self.tile, strict=True)
        ]

    def __len__(self) -> int:
        return math.prod(self.counts)

    def core(self, index: int) -> Box:
        """Return the box of a tile without its halo."""
        axes = list(zip(self.shape, self.tile, self.counts, strict=True))
        spans: list[tuple[int, int]] = []
        for length, tile, count in reversed(axes):
            index, position = divmod(index, count)
            start = position * tile
            spans.insert(0, (start, min(length, start + tile)))
        return Box.from_spans(spans)

    def box(self, index: int) -> Box:
        """Return the box of a tile with its halo, clipped to the volume.

        The box begins at a multiple of `align`, so that a network's pooling windows fall where they
        would without tiling.
        """
        axes = zip(self.core(index).spans, self.shape, self.halo, self.align, strict=True)
        spans = []
        for (core_start, core_stop), length, halo, align in axes:
            start = _round_down(max(0, core_start - halo), align)
            stop = min(length, round_up(core_stop + halo, align))
            spans.append((start, stop))
        return Box.from_spans(spans)

    def padded_shape(self, index: int) -> tuple[int, ...]:
        """Return the shape that a worker receives for a tile: the box, padded to align it.

        Only the tiles at the far edges of the volume can need padding.
        """
        return tuple(map(round_up, self.box(index).shape, self.align))

    def scaled(self, scale: Sequence[Sequence[int]]) -> "Grid":
        """Return the grid for results that differ in size from their tiles.

        `scale` has a (numerator, denominator) for each of the last axes, so it may omit time.
        """
        unscaled_axes = len(self.shape) - len(scale)
        full_scale = [(1, 1)] * unscaled_axes + list(scale)
        return Grid(
            shape=scale_lengths(self.shape, full_scale),
            tile=scale_lengths(self.tile, full_scale),
            halo=scale_lengths(self.halo, full_scale),
            align=scale_lengths(self.align, full_scale),
        )

    def check_halo(self, needed: int) -> None:
        """Raise UsageError if an axis with several tiles has a narrower halo than `needed`."""
        for count, tile, halo, align in zip(
            self.counts, self.tile, self.halo, self.align, strict=True
        ):
            # If the cores are aligned, then aligning the boxes widens every halo.
            effective_halo = round_up(halo, align) if tile % align == 0 else halo
            if count > 1 and effective_halo < needed:
                raise UsageError(
                    f"This model needs a halo of {needed}, and a halo of {halo} would leave seams. "
                    "Leave out --halo from `run -i`, and use a new --job if this job already has a "
                    "plan."
                )


@dataclass(frozen=True)
class TileRequirements:
    """The constraints that a network and the available devices put on tiles."""

    #: The network's axes of space, such as "ZYX".
    axes: str
    #: The number of channels in the network's input.
    channels: int
    halo: int
    align: int
    #: The memory that the network uses for each voxel while it computes.
    voxel_bytes: int
    #: The number of voxels, including the halo, in the largest tile that fits on the devices.
    max_voxels: int = 0
    #: The number of workers that need tiles.
    workers: int = 1

    def choose_tile(self, shape: Sequence[int], time_points: int) -> list[int]:
        """Return the shape of the largest core that fits in memory and keeps all workers busy.

        Large tiles are preferred, because they spend less of their time on halos.
        """
        halo = round_up(self.halo, self.align)
        counts = [1] * len(shape)  # the number of tiles along each axis
        while True:
            tile = [
                round_up(divide_up(length, count), self.align)
                for length, count in zip(shape, counts, strict=True)
            ]
            longest_side = max(tile)
            is_too_large = _largest_box_voxels(shape, tile, counts, halo) > self.max_voxels
            has_idle_workers = time_points * math.prod(counts) < self.workers
            should_split = is_too_large or (has_idle_workers and longest_side > 2 * halo)
            if not should_split or longest_side <= halo:
                return tile
            counts[tile.index(longest_side)] += 1


def _largest_box_voxels(
    shape: Sequence[int], tile: Sequence[int], counts: Sequence[int], halo: int
) -> int:
    """Return the number of voxels in the largest tile, including its halo."""
    voxels = 1
    for length, side, count in zip(shape, tile, counts, strict=True):
        sides_with_halo = min(2, count - 1)
        voxels *= min(length, side + halo * sides_with_halo)
    return voxels


def scale_lengths(lengths: Sequence[int], scale: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Multiply each length by a (numerator, denominator) pair, rounding up."""
    return tuple(
        divide_up(length * numerator, denominator)
        for length, (numerator, denominator) in zip(lengths, scale, strict=True)
    )


class Neighbours:
    """A spatial index of boxes, whose lookup time does not grow with the number of boxes.

    Space is divided into cells of the size of the largest box, so each box touches few cells.
    """

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        shapes = [box.shape for box in boxes]
        self._cell_shape = [max(lengths) for lengths in zip(*shapes, strict=True)]
        self._indices_by_cell: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, box in enumerate(boxes):
            for cell in self._cells_touching(box):
                self._indices_by_cell[cell].append(index)

    def overlapping(self, box: Box) -> list[tuple[int, Box]]:
        """Return the index and the intersection of each box that overlaps `box`, in index order."""
        candidates: set[int] = set()
        for cell in self._cells_touching(box):
            candidates.update(self._indices_by_cell.get(cell, ()))
        overlaps = []
        for index in sorted(candidates):
            if intersection := box.overlap(self._boxes[index]):
                overlaps.append((index, intersection))
        return overlaps

    def _cells_touching(self, box: Box) -> Iterator[tuple[int, ...]]:
        return cells_touching(box.spans, self._cell_shape)


def cells_touching(
    spans: Sequence[tuple[int, int]], cell_shape: Sequence[int]
) -> Iterator[tuple[int, ...]]:
    """Return the coordinates of the cells of a regular grid that a box with these spans touches."""
    cell_ranges = [
        range(start // size, (stop - 1) // size + 1)
        for (start, stop), size in zip(spans, cell_shape, strict=True)
    ]
    return product(*cell_ranges)


def divide_up(dividend: int, divisor: int) -> int:
    """Divide two integers, rounding up."""
    return -(-dividend // divisor)


def round_up(length: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `length`."""
    return divide_up(length, multiple) * multiple


def _round_down(length: int, multiple: int) -> int:
    return length // multiple * multiple
