"""Draw training patches from volumes on disk. Each batch depends only on the seed and its step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpushard.base import InputError, UsageError
from gpushard.formats.volumes.geometry import Box
from gpushard.job import Job, datasets, plan as plans
from gpushard.splitter.tiles.source import TileSource

_MASKED_SHARE = 0.015
_NEIGHBOURHOOD = 5  # the radius from which a masked voxel takes its value


@dataclass(frozen=True)
class Region:
    """A part of a volume, or of a pair, at each of its time points."""

    source: TileSource
    box: Box


class Patches:
    def __init__(self, job: Job, side: int, align: int, held_out: float) -> None:
        plan = plans.load(job)
        jobs = [dataset.job for dataset in datasets.of(job, plan)]
        self.sources = [TileSource(own, plans.load(own)) for own in jobs]
        kinds = {(len(one.grid.shape), _channels(one)): one.plan.paths[0] for one in self.sources}
        if len(kinds) > 1:
            raise InputError("{} and {} differ in their axes or channels.".format(*kinds.values()))
        ((self.axes, self.channels),) = kinds
        self.are_pairs = len(self.sources[0].keys) == 2
        least = np.min([source.grid.shape for source in self.sources], axis=0)
        self.shape = tuple(int(min(side, length) // align * align) for length in least)
        if not min(self.shape):
            raise UsageError(
                f"A patch must be at least {align} voxels along each axis, and --patch {side} of a "
                f"volume of {' x '.join(map(str, least))} is not. Lower --depth. For a stack of "
                "2-D images, say --axes TYX."
            )
        parts = [self._parted(source, held_out) for source in self.sources]
        self.trained = [first for first, _ in parts]
        self.held_out = [second for _, second in parts if second]
        if held_out and not self.held_out:
            raise UsageError(
                "No volume is two patches long, so nothing can be held out. Lower --patch, or say "
                "--validation 0."
            )

    def drawn(self, regions: Sequence[Region], count: int, rng: np.random.Generator) -> Any:
        """An array of patches, by half, voxel and channel. They are flipped at random."""
        sizes = np.array(
            [math.prod(one.box.shape) * len(one.source.plan.shards) for one in regions]
        )
        patches = []
        for region in (
            regions[at] for at in rng.choice(len(regions), count, p=sizes / sizes.sum())
        ):
            start = rng.integers(region.box.start, np.subtract(region.box.stop, self.shape) + 1)
            box = Box(tuple(start.tolist()), tuple((start + self.shape).tolist()))
            source, time = region.source, int(rng.integers(len(region.source.plan.shards)))
            halves = [
                source.read(time, int(half), box) for half in rng.permutation(len(source.keys))
            ]
            patch = np.array(halves, np.float32).reshape(len(halves), *self.shape, -1)
            if not np.isfinite(patch).all():
                raise InputError(f"{source.plan.paths[0]}, {box}: a voxel is not a finite number.")
            patches.append(
                np.flip(patch, tuple(1 + np.flatnonzero(rng.integers(2, size=self.axes))))
            )
        return np.stack(patches)

    def _parted(self, source: TileSource, share: float) -> tuple[Region, Region | None]:
        """The end of the axis that is most patches long is held out."""
        spans = [(0, length) for length in source.grid.shape]
        axis = int(np.argmax(np.divide(source.grid.shape, self.shape)))
        length, side = source.grid.shape[axis], self.shape[axis]
        if not share or length < 2 * side:
            return Region(source, Box.of(spans)), None
        cut = max(side, length - max(side, round(share * length)))
        first, second = (
            [*spans[:axis], span, *spans[axis + 1 :]] for span in ((0, cut), (cut, length))
        )
        return Region(source, Box.of(first)), Region(source, Box.of(second))


def masked(patches: Any, rng: np.random.Generator) -> tuple[Any, Any]:
    """For Noise2Void: some voxels take a neighbour's value. Returns the patches, and where."""
    shape, count = np.array(patches.shape[1:-1]), len(patches)
    each = math.ceil(_MASKED_SHARE * shape.prod())
    places = rng.integers(shape, size=(count, each, len(shape)))
    low, high = (
        np.maximum(0, places - _NEIGHBOURHOOD),
        np.minimum(shape, places + _NEIGHBOURHOOD + 1),
    )
    others = rng.integers(low, high)
    while (same := (others == places).all(-1)).any():
        others[same] = rng.integers(low[same], high[same])
    rows = np.arange(count)[:, None]
    there, taken = ((rows, *np.moveaxis(one, -1, 0)) for one in (places, others))
    changed, mask = patches.copy(), np.zeros_like(patches)
    changed[there], mask[there] = patches[taken], 1
    return changed, mask


def _channels(source: TileSource) -> int:
    axes = len(source.grid.shape)
    return int(source.read(0, 0, Box((0,) * axes, (1,) * axes)).size)
