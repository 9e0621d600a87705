"""Restore each tile exactly as the model's own package would restore the whole volume."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpushard.base import UsageError, console
from gpushard.formats.volumes.geometry import Box, round_up
from gpushard.formats.volumes.levels import Levels
from gpushard.formats.volumes.volume import pad_array
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import Engine, EngineFactory, TileResult, make_tile_result
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models.care import folder, unet, weights
from gpushard.models.care.folder import Config
from gpushard.models.files import ModelFiles
from gpushard.models.runtimes import has_gpu
from gpushard.models.tile_parts import SplittingPredictor

#: CSBDeep's default normalisation.
_PERCENTILES = "percentile:2,99.8"
_LAST_CHANNEL_WARNING = (
    "warning: under TensorFlow 2, Noise2Void feeds the last channel to every channel's network, "
    "during training too. gpushard does the same, so only the last channel is truly denoised. "
    "Train with single_net_per_channel=False, or with one channel at a time."
)


def load(model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
    """Read a CARE or Noise2Void model, and build its network."""
    contents = folder.read(model)
    try:
        nets = weights.read(contents.weights, contents.config)
        network = unet.build(nets, contents.config)
    except (OSError, KeyError, ValueError) as error:
        raise UsageError(
            f"--model {model.path}: its weights cannot be used: {str(error)[:300]}."
        ) from None
    # Without Noise2Void's bug, the first network gets all channels (None) or channel 0.
    has_last_channel_bug = nets[0].channel not in (None, 0)

    def make_engine(source: Source) -> Engine:
        restorer = Restorer(contents.config, network, source, allow_nan=worker.common.allow_nan)
        if has_last_channel_bug:
            restorer.note += f"\n{_LAST_CHANNEL_WARNING}"
        return restorer

    return make_engine


class _TileInput(NamedTuple):
    """The data that is needed to restore one tile."""

    #: For each group of volumes, the normalised tile with its surroundings.
    images: list[np.ndarray]
    #: Where the tile lies within each image.
    tile_slices: tuple[slice, ...]


class Restorer(Engine):
    """The engine for a CARE or Noise2Void model.

    The engine reads its own box around each tile, and aligns that box to the whole volume. The
    network then pools the same groups of voxels as it would if it were given the whole volume.
    """

    def __init__(
        self,
        config: Config,
        network: Callable[[np.ndarray], np.ndarray],
        source: Source,
        *,
        allow_nan: bool,
    ) -> None:
        if not isinstance(source, Tiles) or len(source.grid.shape) != len(config.axes):
            raise UsageError(
                f"This model needs tiles with the axes {config.axes}. Use `run -i` with a new "
                "--job, and gpushard will work out the tiles."
            )
        source.grid.check_halo(config.tile_requirements.halo)
        self._config = config
        self._source = source
        self._allow_nan = allow_nan
        self._groups = self._group_volumes()
        self._levels = [self._levels_of(group) for group in self._groups]

        # The original packages pad the volume to a multiple of the alignment. cryoCARE pads only
        # the far end of each axis, whereas CSBDeep divides the padding between both ends.
        total_padding = [round_up(length, config.align) - length for length in source.grid.shape]
        self._leading_padding = [0 if config.averages else total // 2 for total in total_padding]
        # On a GPU all tiles get one shape, because TensorFlow tunes each layer anew for each shape.
        self._common_shape = self._largest_shape() if has_gpu() else None

        # Tiles arrive with their axes in the order TZYX, but the network may need another order.
        axis_count = len(config.axes)
        tile_axes = sorted(config.axes, key="TZYX".index)
        network_order = [*(tile_axes.index(axis) for axis in config.axes), axis_count]

        def predict(images: list[np.ndarray]) -> np.ndarray:
            output = network(images[0].transpose(network_order))
            return output.transpose(np.argsort(network_order))

        self._predict = SplittingPredictor(
            predict, halo=[config.reach] * axis_count, align=[config.align] * axis_count
        )
        self.note = self._describe_method()

    def batches(self, index: int, size: int) -> Iterator[Batch[_TileInput]]:
        source = self._source
        context = self._context_box(index)
        volume = Box((0,) * len(context.shape), tuple(source.grid.shape))
        readable = context.overlap(volume)
        assert readable
        padding = [
            (start - context_start, context_stop - stop)
            for (start, stop), (context_start, context_stop) in zip(
                readable.spans, context.spans, strict=True
            )
        ]
        images = []
        for group, levels in zip(self._groups, self._levels, strict=True):
            channels = [
                source.read(index, number, readable).reshape(*readable.shape, -1)
                for number in group
            ]
            image = levels.normalise(np.concatenate(channels, -1))
            images.append(pad_array(image, padding, source.filling or "reflect"))
        yield source.make_batch(index, _TileInput(images, source.box(index).slices_within(context)))

    def compute(self, batch: Batch[_TileInput], size: int) -> np.ndarray:
        images, tile_slices = batch.data
        restored = (
            self._restore(image, tile_slices, levels)
            for image, levels in zip(images, self._levels, strict=True)
        )
        mean: np.ndarray = np.asarray(sum(restored)) / len(images)
        return mean

    def finish(self, batch: Batch[_TileInput], computed: np.ndarray) -> TileResult:
        image = computed[..., 0] if computed.shape[-1] == 1 else computed
        return replace(
            make_tile_result(image, batch, allow_nan=self._allow_nan), has_exact_core=True
        )

    def _restore(
        self, image: np.ndarray, tile_slices: tuple[slice, ...], levels: Levels
    ) -> np.ndarray:
        """Restore one image. Undo the normalisation if the model keeps the number of channels."""
        tile = self._predict([image])[tile_slices]
        if self._config.channels_in == self._config.channels_out:
            return levels.denormalise(tile)
        return tile

    def _group_volumes(self) -> list[list[int]]:
        """Group the volumes' numbers, so that each group supplies the channels of one image."""
        config = self._config
        volumes = range(len(self._source.keys))
        first_voxel = Box((0,) * len(config.axes), (1,) * len(config.axes))
        channel_counts = [self._source.read(0, number, first_voxel).size for number in volumes]
        groups = [[number] for number in volumes] if config.averages else [list(volumes)]
        for group in groups:
            if sum(channel_counts[number] for number in group) != config.channels_in:
                raise UsageError(
                    f"This model takes {console.count(config.channels_in, 'channel')}, and the "
                    f"input has {sum(channel_counts)}. To get a separate output for each input, "
                    "add --each."
                )
        return groups

    def _describe_method(self) -> str:
        if self._source.levels(0):
            method = "--normalize"
        elif self._config.means:
            method = "the model's mean and deviation"
        else:
            method = "the volume's percentiles"
        note = f"Normalising by {method}."
        if len(self._groups) > 1:
            note += f" The {len(self._groups)} volumes are restored separately, and averaged."
        return note

    def _context_box(self, index: int) -> Box:
        """Return an aligned box that contains a tile, and everything that affects the tile's core.

        The box may extend into the padding beyond the volume's borders.
        """
        spans = []
        for axis, (start, stop) in enumerate(self._needed_spans(index)):
            if self._common_shape:
                # Further context does not change the core, so grow the span to the common length.
                length = self._common_shape[axis]
                start = max(0, stop - length)
                stop = start + length
            offset = self._leading_padding[axis]
            spans.append((start - offset, stop - offset))
        return Box.from_spans(spans)

    def _largest_shape(self) -> list[int]:
        """Return, for each axis, the greatest length that any tile needs."""
        spans_by_axis = zip(*map(self._needed_spans, range(len(self._source.grid))), strict=True)
        return [max(stop - start for start, stop in spans) for spans in spans_by_axis]

    def _needed_spans(self, index: int) -> list[tuple[int, int]]:
        """Return the smallest span on each axis for `_context_box`, within the padded volume."""
        grid = self._source.grid
        align = self._config.align
        reach = self._config.reach
        core = grid.core(index % len(grid))
        tile = self._source.box(index)
        spans = []
        for axis, length in enumerate(grid.shape):
            # Alignment is relative to the padded volume, so shift into its coordinates.
            offset = self._leading_padding[axis]
            core_start = _round_down(core.start[axis] + offset, align)
            core_stop = round_up(core.stop[axis] + offset, align)
            start = min(core_start - reach, tile.start[axis] + offset)
            stop = max(core_stop + reach, tile.stop[axis] + offset)
            start = _round_down(max(0, start), align)
            stop = round_up(min(stop, offset + length), align)
            spans.append((start, stop))
        return spans

    def _levels_of(self, group: list[int]) -> Levels:
        """Return the offset and scale that normalise each channel of a group of volumes."""
        config = self._config
        if config.means and config.deviations:
            if self._source.levels(0):
                raise UsageError(
                    "This model has its own mean and deviation, so leave out --normalize."
                )
            return Levels(config.means, config.deviations)
        offsets: list[float] = []
        scales: list[float] = []
        for number in group:
            if levels := self._source.levels(number, _PERCENTILES):
                offsets += levels.offset
                scales += levels.scale
        return Levels(offsets, scales)


def _round_down(position: int, multiple: int) -> int:
    return position // multiple * multiple
