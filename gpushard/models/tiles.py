"""The engine that gives a model one tile at a time.

A tile has its spatial axes first, followed by any channels. A model's input also has a batch axis,
and may have its channels before the spatial axes.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpushard.base import Error, UsageError
from gpushard.formats.volumes.geometry import scale_lengths
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import Engine, TileResult, make_tile_result
from gpushard.interfaces.record_kinds import Tiles
from gpushard.job import WorkerSpec
from gpushard.models.options import ColumnOptions
from gpushard.models.ports import Graph, Port, pad_rows
from gpushard.models.runtimes import faults
from gpushard.models.tile_parts import SplittingPredictor

#: The values that are tried for --align when a model fails on a tile.
_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128)
#: The approximate side of the blank tiles with which each alignment is tried.
_PROBE_SIDE = 32

#: For each spatial axis, the output's size relative to the input: a numerator and a denominator.
_Scale = list[tuple[int, int]]


class TilePredictor(Engine):
    """The engine for a model whose input is one or more volumes."""

    def __init__(self, graph: Graph, worker: WorkerSpec, source: Tiles) -> None:
        options = worker.options(ColumnOptions)
        if options.columns or options.keep_columns:
            raise UsageError("A volume has no columns: leave out --columns and --keep-columns.")
        if len(graph.ports) not in (1, len(source.keys)):
            raise UsageError(
                f"The model's inputs are {', '.join(map(str, graph.ports))}, and the job's volumes "
                f"are {', '.join(source.keys)}. Split with one volume for each input."
            )
        self._graph = graph
        self._ports = graph.ports
        self._source = source
        self._allow_nan = worker.common.allow_nan
        self._spatial_ndim = len(source.grid.shape)
        # The next two are learned from the first tile.
        self._output_has_channels_first: dict[str, bool] = {}
        self._scale: _Scale | None = None
        self._predict_in_parts = SplittingPredictor(
            self._predict, source.grid.halo, source.grid.align
        )

    def batches(self, index: int, size: int) -> Iterator[Batch[list[np.ndarray]]]:
        """Yield the shard's only batch, which holds one tile for each of the model's inputs."""
        (batch,) = self._source.batches(index, size)
        tiles_by_name = batch.data if isinstance(batch.data, dict) else {"": batch.data}
        if tiles_by_name.keys() == {port.name for port in self._ports}:
            tiles = [tiles_by_name[port.name] for port in self._ports]
        else:
            tiles = list(tiles_by_name.values())
        if len(tiles) > len(self._ports):
            tiles = [self._join_channels(tiles)]  # Several volumes feed a single input.
        yield replace(batch, data=tiles)

    def compute(self, batch: Batch[list[np.ndarray]], size: int) -> np.ndarray:
        try:
            return self._predict_in_parts(batch.data)
        except Exception as error:
            if isinstance(error, Error) or faults.is_device_error(faults.error_text(error)):
                raise
            if align := self._find_required_alignment(batch.data):
                raise UsageError(
                    f"The model fails on a tile of {list(self._spatial_shape(batch.data[0]))}, "
                    f"but works on sizes that are multiples of {align}. That is typical of a "
                    f"network with pooling. Split into a new --job with --align {align}."
                ) from error
            raise

    def finish(self, batch: Batch[list[np.ndarray]], computed: np.ndarray) -> TileResult:
        has_one_channel = computed.shape[self._spatial_ndim :] == (1,)
        if has_one_channel:
            computed = computed[..., 0]
        scale = self._scale or []
        if all(factor == (1, 1) for factor in scale):
            return make_tile_result(computed, batch, allow_nan=self._allow_nan)
        return make_tile_result(computed, batch, allow_nan=self._allow_nan, scale=scale)

    def _spatial_shape(self, tile: np.ndarray) -> tuple[int, ...]:
        return tile.shape[: self._spatial_ndim]

    def _join_channels(self, tiles: list[np.ndarray]) -> np.ndarray:
        """Concatenate arrays with the same spatial shape along a single, last axis of channels."""
        shape = self._spatial_shape(tiles[0])
        return np.concatenate([tile.reshape(*shape, -1) for tile in tiles], axis=-1)

    def _predict(self, tiles: list[np.ndarray]) -> np.ndarray:
        """Call the model, and crop away any padding that an input of fixed size needed."""
        output, input_shape = self._call(tiles)
        if not self._scale:
            self._scale = self._find_scale(tiles, input_shape, output.shape)
        if self._spatial_shape(output) != scale_lengths(input_shape, self._scale):
            return output  # `finish` will reject this shape.
        unpadded_shape = scale_lengths(self._spatial_shape(tiles[0]), self._scale)
        return output[tuple(slice(length) for length in unpadded_shape)]

    def _call(self, tiles: list[np.ndarray]) -> tuple[np.ndarray, tuple[int, ...]]:
        """Call the model with a tile for each input.

        Returns:
            All outputs as one array with its channels last, and the spatial shape of the model's
            first input, including any padding.
        """
        inputs = [self._to_input(port, tile) for port, tile in zip(self._ports, tiles, strict=True)]
        input_channels_first = self._takes_channels_first(self._ports[0], tiles[0])
        outputs = []
        for name, output in self._call_graph(inputs).items():
            has_channel_axis = output.ndim == self._spatial_ndim + 1
            if self._graph.channels_first and has_channel_axis:
                if name not in self._output_has_channels_first:
                    self._output_has_channels_first[name] = self._detect_channels_first(
                        name, output, inputs, input_channels_first=input_channels_first
                    )
                if self._output_has_channels_first[name]:
                    output = np.moveaxis(output, 0, -1)
            outputs.append(output)
        start = _first_spatial_axis(channels_first=input_channels_first)
        input_shape = inputs[0].shape[start : start + self._spatial_ndim]
        if len(outputs) == 1:
            return outputs[0], input_shape
        if len({self._spatial_shape(output) for output in outputs}) > 1:
            shapes = ", ".join(str(list(output.shape)) for output in outputs)
            raise UsageError(
                "The model's outputs become the channels of one volume, but their shapes are "
                f"{shapes}. Use a --python worker to choose among the outputs."
            )
        return self._join_channels(outputs), input_shape

    def _call_graph(self, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Call the model on a batch of one tile, and return the outputs without the batch axis.

        The tile is repeated if the model needs a larger batch.
        """
        arrays = [
            pad_rows(array, port.fixed_batch_size or self._graph.min_rows)
            for array, port in zip(inputs, self._ports, strict=True)
        ]
        return {name: np.asarray(output)[0] for name, output in self._graph.call(arrays).items()}

    def _find_scale(
        self, tiles: list[np.ndarray], input_shape: Sequence[int], output_shape: Sequence[int]
    ) -> _Scale:
        """Return the integer factors by which the model scales a tile, or else factors of 1."""
        unscaled = [(1, 1)] * self._spatial_ndim
        scale = _whole_factors(input_shape, output_shape)
        if not scale or scale == unscaled or not self._confirm_shrinking(tiles, scale):
            return unscaled
        grid = self._source.grid
        for (_, divisor), tile_length, align, tile_count in zip(
            scale, grid.tile, grid.align, grid.counts, strict=True
        ):
            if tile_count > 1 and (tile_length % divisor or align % divisor):
                raise UsageError(
                    f"The model's output is {divisor} times smaller than its input, so split into "
                    f"a new --job with a --tile and an --align that are multiples of {divisor}."
                )
        return scale

    def _confirm_shrinking(self, tiles: list[np.ndarray], scale: _Scale) -> bool:
        """Return False if a larger tile shows that the model does not shrink by these factors.

        A model that crops a border can look as if it halves a tile: cropping 16 voxels from each
        end turns 64 into 32. A second size of tile tells the two apart.
        """
        repeats = [2 if divisor > 1 else 1 for _, divisor in scale]
        if 2 not in repeats:
            return True
        larger = [np.tile(tile, repeats + [1] * (tile.ndim - self._spatial_ndim)) for tile in tiles]
        with suppress(Exception):  # The model may not accept a larger tile.
            output, input_shape = self._call(larger)
            return _whole_factors(input_shape, output.shape) == scale
        return True

    def _find_required_alignment(self, tiles: list[np.ndarray]) -> int | None:
        """After the model has failed on a tile, find the alignment that the tile lacks.

        Each power of two is tested with a blank tile whose side is an odd multiple of that power.
        Return the smallest power that works. Return None if no power works, or if the failed tile
        was already aligned to that power.
        """
        for align in _ALIGNMENTS:
            odd_factor = (_PROBE_SIDE // align) | 1
            shape = (align * odd_factor,) * self._spatial_ndim
            blanks = [
                np.zeros(shape + tile.shape[self._spatial_ndim :], tile.dtype) for tile in tiles
            ]
            with suppress(Exception):
                self._call(blanks)
                is_aligned = all(length % align == 0 for length in self._spatial_shape(tiles[0]))
                return None if is_aligned else align
        return None

    def _detect_channels_first(
        self, name: str, output: np.ndarray, inputs: list[np.ndarray], *, input_channels_first: bool
    ) -> bool:
        """Return whether an output has its channels first, judging by where its spatial shape is.

        If the shape is ambiguous, the output is assumed to have the layout of the input.
        """
        axis = _first_spatial_axis(channels_first=input_channels_first)
        port_shape = self._ports[0].shape
        is_axis_fixed = bool(port_shape and port_shape[axis])
        if len(set(output.shape)) == 1 and not is_axis_fixed:
            # There are as many channels as the tile is wide. A longer tile settles the question.
            with suppress(Exception):  # The model may not accept a longer tile.
                doubled = [np.concatenate([array, array], axis) for array in inputs]
                output = self._call_graph(doubled)[name]
                inputs = doubled
        spatial_shape = inputs[0].shape[axis : axis + self._spatial_ndim]
        fits_channels_first = output.shape[1:] == spatial_shape
        fits_channels_last = output.shape[:-1] == spatial_shape
        if fits_channels_first == fits_channels_last:
            return input_channels_first
        return fits_channels_first

    def _takes_channels_first(self, port: Port, tile: np.ndarray) -> bool:
        """Return whether an input has its channels first.

        This is always False if the model's library puts channels last. Otherwise it is True for an
        input with a channel axis, unless only the input's last axis fits the tile's channels.
        """
        if not self._graph.channels_first or not port.shape:
            return False
        if len(port.shape) != self._spatial_ndim + 2:  # 2 for the batch and channel axes
            return False
        channels = math.prod(tile.shape[self._spatial_ndim :])
        return port.shape[1] == channels or port.shape[-1] != channels

    def _to_input(self, port: Port, tile: np.ndarray) -> np.ndarray:
        """Convert a tile to a batch of one for a model's input.

        If the input has a fixed size, a smaller tile is padded with zeros, just as the model's own
        convolutions pad.
        """
        channels_first = self._takes_channels_first(port, tile)
        start = _first_spatial_axis(channels_first=channels_first)
        required_shape = (port.shape or ())[start : start + self._spatial_ndim]
        padding = [(0, 0)] * tile.ndim
        for axis, required_length in enumerate(required_shape):
            if not required_length:
                continue
            if tile.shape[axis] > required_length:
                raise UsageError(
                    f"A tile with its halo has the shape {list(tile.shape)}, which is larger than "
                    f"the model's input {port}. Split into a new --job with a smaller --tile."
                )
            padding[axis] = (0, required_length - tile.shape[axis])
        tile = np.pad(tile, padding)
        if channels_first:
            tile = np.moveaxis(tile.reshape(*self._spatial_shape(tile), -1), -1, 0)
        return port.fit(tile[np.newaxis], "The tile")


def _first_spatial_axis(*, channels_first: bool) -> int:
    """Return the index of the first spatial axis in a model's input, which has a batch axis."""
    return 2 if channels_first else 1


def _whole_factors(input_shape: Sequence[int], output_shape: Sequence[int]) -> _Scale | None:
    """Return the scale between two shapes, or None unless each factor is an integer.

    For example, the shapes (64, 64) and (128, 32) give [(2, 1), (1, 2)]. Any further axes of the
    output are channels, and are ignored.
    """
    if len(output_shape) < len(input_shape):
        return None
    scale = []
    for input_length, output_length in zip(input_shape, output_shape, strict=False):
        shorter, longer = sorted((input_length, output_length))
        if shorter == 0 or longer % shorter:
            return None
        scale.append((output_length // shorter, input_length // shorter))
    return scale
