"""The engine that gives a model one tile at a time."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.base import UsageError
from gpushard.interfaces.engine import Engine, TileResult, take_tile
from gpushard.interfaces.source import Batch, Tiles
from gpushard.job import WorkerSpec
from gpushard.models.options import ColumnOptions
from gpushard.models.ports import Graph, Port, padded


class TilePredictor(Engine):
    def __init__(self, graph: Graph, worker: WorkerSpec, source: Tiles) -> None:
        self._ports = ports = graph.ports
        options = worker.options(ColumnOptions)
        if options.columns or options.keep_columns:
            raise UsageError("A volume has no columns: leave out --columns and --keep-columns.")
        if len(ports) not in (1, len(source.keys)):
            raise UsageError(
                f"The model's inputs are {', '.join(map(str, ports))}, and the job's volumes are "
                f"{', '.join(source.keys)}. Split with one volume for each input."
            )
        self._graph = graph
        self._source = source
        self._output_first: bool | None = None  # where its channels are, once that is known
        self._allow_nan = worker.common.allow_nan
        self._axes = len(source.grid.shape)

    def batches(self, index: int, size: int) -> Iterator[Batch]:
        (batch,) = self._source.batches(index, size)
        named = batch.data if isinstance(batch.data, dict) else {"": batch.data}
        by_name = named.keys() == {port.name for port in self._ports}
        tiles = [named[port.name] for port in self._ports] if by_name else list(named.values())
        shape = tiles[0].shape[: self._axes]
        if len(tiles) > len(self._ports):  # as channels
            tiles = [np.concatenate([tile.reshape(*shape, -1) for tile in tiles], axis=-1)]
        firsts = [self._is_channels_first(*both) for both in zip(self._ports, tiles, strict=True)]
        fitted = [self._fit(*each) for each in zip(self._ports, tiles, firsts, strict=True)]
        yield replace(batch, data=(fitted, shape, firsts[0]))

    def compute(self, batch: Batch, size: int) -> Any:
        fitted, _, first = batch.data
        output = self._predict(fitted)
        if not self._graph.channels_first or output.ndim != self._axes + 1:
            return output
        if self._output_first is None:
            self._output_first = self._has_channels_first(output, fitted, first)
        return np.moveaxis(output, 0, -1) if self._output_first else output

    def _predict(self, fitted: list[Any]) -> Any:
        rows = [(port.shape or (None,))[0] or self._graph.rows[0] for port in self._ports]
        outputs = self._graph.call([padded(*both) for both in zip(fitted, rows, strict=True)])
        if len(outputs) != 1:
            raise UsageError(
                f"The model's outputs are {', '.join(outputs)}, and a volume can take only one. "
                "Pick it in a --python worker."
            )
        return np.asarray(outputs.popitem()[1])[0]

    def _has_channels_first(self, output: Any, fitted: list[Any], input_first: bool) -> bool:
        """The output's shape tells, unless it has as many channels as the tile is wide."""
        axis, shape = 1 + input_first, self._ports[0].shape
        if len(set(output.shape)) == 1 and not (shape and shape[axis]):
            with suppress(Exception):  # a model need not take a tile of twice the length
                doubled = [np.concatenate([one, one], axis) for one in fitted]
                output, fitted = self._predict(doubled), doubled
        space = fitted[0].shape[axis:][: self._axes]
        fits_first, fits_last = output.shape[1:] == space, output.shape[:-1] == space
        return input_first if fits_first == fits_last else bool(fits_first)

    def finish(self, batch: Batch, computed: Any) -> TileResult:
        fitted, shape, first = batch.data
        if computed.shape[: self._axes] == fitted[0].shape[1 + first :][: self._axes]:
            computed = computed[tuple(map(slice, shape))]
        if computed.shape[self._axes :] == (1,):
            computed = computed[..., 0]
        return take_tile(computed, batch, self._allow_nan)

    def _is_channels_first(self, port: Port, tile: Any) -> bool:
        """The input's shape says where its channels are, or else its library's custom does."""
        if not self._graph.channels_first or not port.shape or len(port.shape) != self._axes + 2:
            return False
        channels = math.prod(tile.shape[self._axes :])
        return port.shape[1] == channels or port.shape[-1] != channels

    def _fit(self, port: Port, tile: Any, channels_first: bool) -> Any:
        """A model of fixed size gets a smaller tile padded with zeros, as its own padding would."""
        wanted = (port.shape or (None,))[1 + channels_first :][: self._axes]
        missing = [(length or has) - has for length, has in zip(wanted, tile.shape, strict=False)]
        if min(missing, default=0) < 0:
            raise UsageError(
                f"A tile with its halo has the shape {list(tile.shape)}, which is larger than the "
                f"model's input {port}. Split into a new --job with a smaller --tile."
            )
        padding = [(0, after) for after in missing] + [(0, 0)] * (tile.ndim - len(missing))
        tile = np.pad(tile, padding)
        if channels_first:
            tile = np.moveaxis(tile.reshape(*tile.shape[: self._axes], -1), -1, 0)
        return port.fit(tile[None], "The tile")
