"""Restore a tile as the model's own tool would restore the whole volume."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.base import UsageError, console
from gpushard.formats.volumes.geometry import Box, round_up
from gpushard.formats.volumes.levels import Levels
from gpushard.formats.volumes.volume import filled
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import Engine, Loaded, TileResult, take_tile
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models.care import folder, unet, weights
from gpushard.models.care.folder import Config
from gpushard.models.files import Model
from gpushard.models.tile_parts import Parts

_PERCENTILES = "percentile:2,99.8"  # CSBDeep's default
_SLIP = (
    "warning: Noise2Void under TensorFlow 2 gives every channel's network the last channel, in "
    "training too. gpushard does the same, so only the last channel is truly denoised. Train with "
    "single_net_per_channel=False, or with one channel at a time."
)


def load(found: Model, worker: WorkerSpec) -> Loaded:
    contents = folder.read(found)
    try:
        nets = weights.read(contents.weights, contents.config)
        network = unet.compiled(nets, contents.config)
    except (OSError, KeyError, ValueError) as error:
        raise UsageError(
            f"--model {found.path}: its weights cannot be used: {str(error)[:300]}."
        ) from None

    def engine(source: Source) -> Engine:
        restorer = Restorer(contents.config, network, worker.common.allow_nan, source)
        restorer.note += f"\n{_SLIP}" * bool(nets[0].channel)
        return restorer

    return engine


class Restorer(Engine):
    """It reads its own box around each tile, so that pooling falls as it would for the whole."""

    def __init__(
        self, config: Config, network: Callable[[Any], Any], allow_nan: bool, source: Source
    ) -> None:
        if not isinstance(source, Tiles) or len(source.grid.shape) != len(config.axes):
            raise UsageError(
                f"This model needs tiles with the axes {config.axes}. Use `run -i` with a new "
                "--job, which works them out."
            )
        source.grid.check_halo(config.needs.halo)
        self._config = config
        self._source = source
        self._allow_nan = allow_nan
        axes, volumes = len(config.axes), range(len(source.keys))
        corner = Box((0,) * axes, (1,) * axes)
        channels = [source.read(0, number, corner).size for number in volumes]
        self._groups = [[number] for number in volumes] if config.averages else [list(volumes)]
        if any(sum(channels[n] for n in group) != config.channels_in for group in self._groups):
            raise UsageError(
                f"This model takes {console.count(config.channels_in, 'channel')}, and the input "
                f"has {sum(channels)}. For an output of each input, say --each."
            )
        self._levels = list(map(self._levels_of, self._groups))
        # cryoCARE fills only the far ends, and CSBDeep both.
        spare = [round_up(length, config.align) - length for length in source.grid.shape]
        self._lead = [0 if config.averages else length // 2 for length in spare]
        seen = "".join(sorted(config.axes, key="TZYX".index))
        order = [*map(seen.index, config.axes), axes]

        def predict(images: list[Any]) -> Any:
            return network(images[0].transpose(order)).transpose(np.argsort(order))

        self._parts = Parts(predict, [config.reach] * axes, [config.align] * axes)
        how = "the model's mean and deviation" if config.means else "the volume's percentiles"
        how = "--normalize" if source.levels(0) else how
        self.note = f"Normalising by {how}."
        self.note += f" The {len(volumes)} volumes are restored apart, and averaged." * (
            len(self._groups) > 1
        )

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        tile, around = self._source.box(index), self._around(index)
        inside = around.overlap(Box((0,) * len(tile.shape), tuple(self._source.grid.shape)))
        assert inside
        padding = [
            (a - c, d - b) for (a, b), (c, d) in zip(inside.spans, around.spans, strict=True)
        ]
        images = []
        for group, levels in zip(self._groups, self._levels, strict=True):
            read = [self._source.read(index, n, inside).reshape(*inside.shape, -1) for n in group]
            image = levels.applied(np.concatenate(read, -1))
            images.append(filled(image, padding, self._source.filling or "reflect"))
        yield self._source.batch_of(index, (images, tile.within(around)))

    def compute(self, batch: Batch[Any], size: int) -> Any:
        (images, tile), config = batch.data, self._config
        total = 0
        for image, levels in zip(images, self._levels, strict=True):
            restored = self._parts([image])[tile]
            is_mapped_back = config.channels_in == config.channels_out
            total += levels.undone(restored) if is_mapped_back else restored
        return total / len(images)

    def finish(self, batch: Batch[Any], computed: Any) -> TileResult:
        image = computed[..., 0] if computed.shape[-1] == 1 else computed
        return replace(take_tile(image, batch, self._allow_nan), has_exact_core=True)

    def _around(self, index: int) -> Box:
        """It holds the tile, and all that the tile's core depends on. It may pass the borders."""
        grid, align, reach = self._source.grid, self._config.align, self._config.reach
        core, tile, spans = grid.core(index % len(grid)), self._source.box(index), []
        for own, box, lead, length in zip(
            core.spans, tile.spans, self._lead, grid.shape, strict=True
        ):
            start = min((own[0] + lead) // align * align - reach, box[0] + lead)
            stop = max(round_up(own[1] + lead, align) + reach, box[1] + lead)
            start, stop = max(0, start) // align * align, round_up(min(stop, lead + length), align)
            spans.append((start - lead, stop - lead))
        return Box.of(spans)

    def _levels_of(self, group: list[int]) -> Levels:
        config = self._config
        if config.means and config.deviations:
            if self._source.levels(0):
                raise UsageError(
                    "This model has its own mean and deviation, so leave out --normalize."
                )
            return Levels(config.means, config.deviations)
        found = [one for number in group if (one := self._source.levels(number, _PERCENTILES))]
        return Levels(
            [n for one in found for n in one.offset], [n for one in found for n in one.scale]
        )
