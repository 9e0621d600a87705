"""The engine that gives a TensorFlow model one tile at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.base import UsageError
from gpushard.interfaces.engine import Engine, TileResult, take_tile
from gpushard.interfaces.source import Batch, Tiles
from gpushard.job import WorkerSpec
from gpushard.models.options import ColumnOptions
from gpushard.models.ports import Graph, Port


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
        self._call = graph.call
        self._source = source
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
        fitted = [self._fit(port, tile) for port, tile in zip(self._ports, tiles, strict=True)]
        yield replace(batch, data=(fitted, shape))

    def compute(self, batch: Batch, size: int) -> Any:
        outputs = self._call(batch.data[0])
        if len(outputs) != 1:
            raise UsageError(
                f"The model's outputs are {', '.join(outputs)}, and a volume can take only one. "
                "Pick it in a --python worker."
            )
        return np.asarray(outputs.popitem()[1])[0]

    def finish(self, batch: Batch, computed: Any) -> TileResult:
        fitted, shape = batch.data
        if computed.shape[: self._axes] == fitted[0].shape[1 : 1 + self._axes]:
            computed = computed[tuple(map(slice, shape))]
        if computed.shape[self._axes :] == (1,):
            computed = computed[..., 0]
        return take_tile(computed, batch, self._allow_nan)

    def _fit(self, port: Port, tile: Any) -> Any:
        """A model of fixed size gets a smaller tile padded with zeros, as its own padding would."""
        wanted = (port.shape or (None,))[1 : 1 + self._axes]
        missing = [(length or has) - has for length, has in zip(wanted, tile.shape, strict=False)]
        if min(missing, default=0) < 0:
            raise UsageError(
                f"A tile with its halo has the shape {list(tile.shape)}, which is larger than the "
                f"model's input {port}. Split into a new --job with a smaller --tile."
            )
        padding = [(0, after) for after in missing] + [(0, 0)] * (tile.ndim - len(missing))
        return port.fit(np.pad(tile, padding)[None], "The tile")
