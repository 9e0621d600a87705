"""Boxes, and the grid that cuts a volume into tiles. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gpushard.base import UsageError


class Box(NamedTuple):
    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def of(cls, spans: Sequence[tuple[int, int]]) -> "Box":
        return cls(tuple(start for start, _ in spans), tuple(stop for _, stop in spans))

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.start, self.stop, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.spans)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.spans)

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Where this box lies in an array that holds `outer`."""
        return tuple(slice(a - o, b - o) for (a, b), o in zip(self.spans, outer.start, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        shared = Box(
            tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        )
        return shared if min(shared.shape) > 0 else None

    def __str__(self) -> str:
        return ",".join(f"{start}:{stop}" for start, stop in self.spans)


@dataclass(frozen=True)
class Grid:
    """The cores cover the volume exactly once. A tile's box is its core and its halo."""

    shape: Sequence[int]  # without channels. Time is a first axis, whose tiles are 1 long.
    tile: Sequence[int]
    halo: Sequence[int]
    align: Sequence[int]

    @property
    def counts(self) -> list[int]:
        return [
            math.ceil(length / tile) for length, tile in zip(self.shape, self.tile, strict=True)
        ]

    def __len__(self) -> int:
        return math.prod(self.counts)

    def core(self, index: int) -> Box:
        spans = []
        for length, tile, count in reversed(
            [*zip(self.shape, self.tile, self.counts, strict=True)]
        ):
            index, position = divmod(index, count)
            spans.append((position * tile, min(length, (position + 1) * tile)))
        return Box.of(spans[::-1])

    def box(self, index: int) -> Box:
        """It begins at a multiple of `align`, so that pooling falls as it would untiled."""
        axes = zip(self.core(index).spans, self.shape, self.halo, self.align, strict=True)
        return Box.of(
            [
                (max(0, start - halo) // align * align, min(length, round_up(stop + halo, align)))
                for (start, stop), length, halo, align in axes
            ]
        )

    def padded(self, index: int) -> tuple[int, ...]:
        """The shape that a worker gets. Only the volume's far edges can need padding."""
        return tuple(map(round_up, self.box(index).shape, self.align))

    def scaled(self, scale: Sequence[Sequence[int]]) -> "Grid":
        """For results of another size. `scale` is for the last axes, and so leaves out time."""
        scale = [(1, 1)] * (len(self.shape) - len(scale)) + list(scale)
        return Grid(*(scaled(values, scale) for values in vars(self).values()))

    def check_halo(self, needed: int) -> None:
        for count, tile, halo, align in zip(
            self.counts, self.tile, self.halo, self.align, strict=True
        ):
            if count > 1 and (halo if tile % align else round_up(halo, align)) < needed:
                raise UsageError(
                    f"This model needs a halo of {needed}, and a halo of {halo} would leave seams. "
                    "Leave out --halo from `run -i`, and use a new --job if this one has a plan."
                )


@dataclass(frozen=True)
class TileRequirements:
    """How a network's input must be tiled."""

    axes: str  # such as ZYX
    channels: int
    halo: int
    align: int
    voxel_bytes: int  # of memory, while it computes
    most_voxels: int = 0  # in a tile with its halo, for the devices at hand
    workers: int = 1

    def tile_for(self, shape: Sequence[int], time_points: int) -> list[int]:
        """The largest that fits, unless workers would be left idle. Halos cost less that way."""
        halo, counts = round_up(self.halo, self.align), [1] * len(shape)
        while True:
            tile = [round_up(-(-n // c), self.align) for n, c in zip(shape, counts, strict=True)]
            sides = zip(shape, tile, counts, strict=True)
            voxels = math.prod(min(n, side + halo * min(2, c - 1)) for n, side, c in sides)
            is_few = time_points * math.prod(counts) < self.workers and max(tile) > 2 * halo
            if max(tile) <= halo or not (voxels > self.most_voxels or is_few):
                return tile
            counts[tile.index(max(tile))] += 1


def scaled(lengths: Sequence[int], scale: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """`scale` has a numerator and a denominator for each axis."""
    return tuple(-(-n * up // down) for n, (up, down) in zip(lengths, scale, strict=True))


class Neighbours:
    """Finds the boxes that overlap a box, in a time that does not grow with their number."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        self._cell = [max(lengths) for lengths in zip(*(box.shape for box in boxes), strict=True)]
        self._members: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, box in enumerate(boxes):
            for cell in self._cells(box):
                self._members[cell].append(index)

    def of(self, box: Box) -> list[tuple[int, Box]]:
        """Each one's index and the shared box, in order."""
        near = sorted({index for cell in self._cells(box) for index in self._members.get(cell, ())})
        return [(index, shared) for index in near if (shared := box.overlap(self._boxes[index]))]

    def _cells(self, box: Box) -> Iterator[tuple[int, ...]]:
        axes = zip(box.spans, self._cell, strict=True)
        return product(
            *(range(start // cell, (stop - 1) // cell + 1) for (start, stop), cell in axes)
        )


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
