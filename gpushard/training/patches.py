"""Draw random training patches from volumes on disk.

All randomness comes from the generator that the caller passes in. So a batch depends only on the
seed and the step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpushard.base import InputError, UsageError
from gpushard.formats.volumes.geometry import Box
from gpushard.job import Job, datasets, plan as plans
from gpushard.splitter.tiles.source import TileSource

#: The fraction of a patch's voxels that Noise2Void masks.
_MASKED_FRACTION = 0.015
#: A masked voxel takes the value of a voxel that is at most this far away along each axis.
_NEIGHBOUR_RADIUS = 5


@dataclass(frozen=True)
class Region:
    """A box of a volume, or of a pair of volumes, at all time points."""

    source: TileSource
    box: Box

    @property
    def time_points(self) -> int:
        """The number of time points. The plan has one shard for each time point."""
        return len(self.source.plan.shards)


class PatchSampler:
    """The volumes of a training, divided into regions for training and for validation.

    Args:
        job: The job folder with the volumes' plans.
        side: The requested side of a patch. It is reduced if a volume is smaller.
        multiple: Each side of a patch is rounded down to a multiple of this number.
        held_out_fraction: The fraction of each volume that is held out for validation.

    Attributes:
        ndim: The number of spatial axes.
        channels: The number of channels.
        has_pairs: Whether each volume comes as two noisy halves.
        shape: The spatial shape of a patch.
    """

    def __init__(self, job: Job, side: int, multiple: int, held_out_fraction: float) -> None:
        jobs = [dataset.job for dataset in datasets.list_datasets(job, plans.load(job))]
        self.sources = [TileSource(volume_job, plans.load(volume_job)) for volume_job in jobs]
        self.ndim, self.channels = _common_layout(self.sources)
        self.has_pairs = len(self.sources[0].keys) == 2
        smallest_shape = np.min([source.grid.shape for source in self.sources], axis=0)
        self.shape = tuple(
            int(min(side, length) // multiple * multiple) for length in smallest_shape
        )
        if min(self.shape) == 0:
            raise UsageError(
                f"A patch must be at least {multiple} voxels along each axis, but --patch {side} "
                f"and a volume of {' x '.join(map(str, smallest_shape))} give a smaller patch. "
                "Lower --depth or, if the volume is a stack of 2-D images, use --axes TYX."
            )
        self.training_regions: list[Region] = []
        self.held_out_regions: list[Region] = []
        for source in self.sources:
            training_region, held_out_region = self._divide(source, held_out_fraction)
            self.training_regions.append(training_region)
            if held_out_region:
                self.held_out_regions.append(held_out_region)
        if held_out_fraction and not self.held_out_regions:
            raise UsageError(
                "No volume is two patches long, so nothing can be held out for validation. Lower "
                "--patch, or use --validation 0."
            )

    def draw(self, regions: Sequence[Region], count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random patches, as an array with the axes (patch, half, *space, channel).

        A region is chosen in proportion to its number of voxels.
        """
        sizes = np.array([math.prod(region.box.shape) * region.time_points for region in regions])
        chosen = rng.choice(len(regions), count, p=sizes / sizes.sum())
        return np.stack([self._draw_patch(regions[index], rng) for index in chosen])

    def _draw_patch(self, region: Region, rng: np.random.Generator) -> np.ndarray:
        """Read a patch at a random place and time. Shuffle its halves, and flip it at random."""
        source = region.source
        last_start = np.subtract(region.box.stop, self.shape)
        start = rng.integers(region.box.start, last_start + 1)
        stop = start + self.shape
        box = Box(tuple(start.tolist()), tuple(stop.tolist()))
        time_point = int(rng.integers(region.time_points))
        half_order = rng.permutation(len(source.keys))
        halves = [source.read(time_point, int(half), box) for half in half_order]
        patch = np.array(halves, np.float32).reshape(len(halves), *self.shape, -1)
        if not np.isfinite(patch).all():
            raise InputError(f"{source.plan.paths[0]}, {box}: a voxel is not a finite number.")
        is_flipped = rng.integers(2, size=self.ndim)
        flipped_axes = np.flatnonzero(is_flipped) + 1  # Axis 0 is the half.
        return np.flip(patch, tuple(flipped_axes))

    def _divide(self, source: TileSource, held_out_fraction: float) -> tuple[Region, Region | None]:
        """Return a volume's training region, and its held-out region or None.

        The volume is cut across the axis along which the most patches fit, and the end is held out.
        Each of the two regions is at least one patch long.
        """
        volume_shape = source.grid.shape
        whole_ranges = [(0, length) for length in volume_shape]
        axis = int(np.argmax(np.divide(volume_shape, self.shape)))
        length = volume_shape[axis]
        side = self.shape[axis]
        if not held_out_fraction or length < 2 * side:
            return Region(source, Box.from_spans(whole_ranges)), None
        held_out_length = max(side, round(held_out_fraction * length))
        cut = max(side, length - held_out_length)
        training_ranges = whole_ranges.copy()
        training_ranges[axis] = (0, cut)
        held_out_ranges = whole_ranges.copy()
        held_out_ranges[axis] = (cut, length)
        training_region = Region(source, Box.from_spans(training_ranges))
        held_out_region = Region(source, Box.from_spans(held_out_ranges))
        return training_region, held_out_region


def mask_voxels(patches: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Replace some voxels with the value of a random neighbour, as Noise2Void requires.

    `patches` has the axes (patch, *space, channel). Return the altered patches, and a mask that is
    1 at the replaced voxels and 0 elsewhere.
    """
    shape = np.array(patches.shape[1:-1])
    voxels_per_patch = math.ceil(_MASKED_FRACTION * shape.prod())
    # The arrays of coordinates have the axes (patch, masked voxel, spatial axis).
    targets = rng.integers(shape, size=(len(patches), voxels_per_patch, len(shape)))
    low = np.maximum(0, targets - _NEIGHBOUR_RADIUS)
    high = np.minimum(shape, targets + _NEIGHBOUR_RADIUS + 1)
    neighbours = rng.integers(low, high)
    # Draw again wherever a voxel was chosen as its own neighbour.
    while True:
        is_same = (neighbours == targets).all(axis=-1)
        if not is_same.any():
            break
        neighbours[is_same] = rng.integers(low[is_same], high[is_same])
    patch_numbers = np.arange(len(patches))[:, np.newaxis]
    target_index = (patch_numbers, *np.moveaxis(targets, -1, 0))
    neighbour_index = (patch_numbers, *np.moveaxis(neighbours, -1, 0))
    altered = patches.copy()
    altered[target_index] = patches[neighbour_index]
    mask = np.zeros_like(patches)
    mask[target_index] = 1
    return altered, mask


def _common_layout(sources: Sequence[TileSource]) -> tuple[int, int]:
    """Return the numbers of spatial axes and of channels, which all volumes must share."""
    path_by_layout = {}
    for source in sources:
        layout = (len(source.grid.shape), _count_channels(source))
        path_by_layout[layout] = source.plan.paths[0]
    if len(path_by_layout) > 1:
        first_path, second_path, *_ = path_by_layout.values()
        raise InputError(f"{first_path} and {second_path} differ in their axes or channels.")
    (layout,) = path_by_layout
    return layout


def _count_channels(source: TileSource) -> int:
    """Count a volume's channels by reading its first voxel."""
    ndim = len(source.grid.shape)
    first_voxel = Box((0,) * ndim, (1,) * ndim)
    return int(source.read(0, 0, first_voxel).size)
