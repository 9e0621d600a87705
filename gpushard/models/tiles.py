"""The engine that gives a model one tile at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpushard.base import Error, UsageError
from gpushard.formats.volumes.geometry import scaled
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import Engine, TileResult, take_tile
from gpushard.interfaces.record_kinds import Tiles
from gpushard.job import WorkerSpec
from gpushard.models.options import ColumnOptions
from gpushard.models.ports import Graph, Port, padded
from gpushard.models.runtimes import faults
from gpushard.models.tile_parts import Parts

_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128)
_SMALL = 32  # about the side of the blank tiles with which the alignment is tried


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
        self._outputs_first: dict[str, bool] = {}  # where their channels are, once that is known
        self._allow_nan = worker.common.allow_nan
        self._axes = len(source.grid.shape)
        self._scale: list[tuple[int, int]] | None = None
        self._parts = Parts(self._predict, source.grid.halo, source.grid.align)

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        (batch,) = self._source.batches(index, size)
        named = batch.data if isinstance(batch.data, dict) else {"": batch.data}
        by_name = named.keys() == {port.name for port in self._ports}
        tiles = [named[port.name] for port in self._ports] if by_name else list(named.values())
        if len(tiles) > len(self._ports):  # as channels
            shape = tiles[0].shape[: self._axes]
            tiles = [np.concatenate([tile.reshape(*shape, -1) for tile in tiles], axis=-1)]
        yield replace(batch, data=tiles)

    def compute(self, batch: Batch[Any], size: int) -> Any:
        try:
            return self._parts(batch.data)
        except Exception as error:
            is_ours = isinstance(error, Error) or faults.is_of_device(
                f"{type(error).__name__}: {error}"
            )
            if not is_ours and (align := self._alignment(batch.data)):
                raise UsageError(
                    f"The model fails on a tile of {list(batch.data[0].shape[: self._axes])}, and "
                    f"works on sizes that are multiples of {align}, as a network that pools does. "
                    f"Split into a new --job with --align {align}."
                ) from error
            raise

    def finish(self, batch: Batch[Any], computed: Any) -> TileResult:
        if computed.shape[self._axes :] == (1,):
            computed = computed[..., 0]
        is_scaled = self._scale and set(self._scale) != {(1, 1)}
        return take_tile(
            computed, batch, self._allow_nan, self._scale if self._scale and is_scaled else ()
        )

    def _predict(self, tiles: list[Any]) -> Any:
        """The outputs side by side as channels, less the padding that a fixed size needed."""
        output, given = self._call(tiles)
        self._scale = self._scale or self._scale_of(tiles, given, output.shape)
        if output.shape[: self._axes] != scaled(given, self._scale):
            return output  # which `finish` refuses
        return output[tuple(map(slice, scaled(tiles[0].shape[: self._axes], self._scale)))]

    def _call(self, tiles: list[Any]) -> tuple[Any, tuple[int, ...]]:
        """The model's output, and the size of what it was given."""
        firsts = [self._is_channels_first(*both) for both in zip(self._ports, tiles, strict=True)]
        fitted = [self._fit(*each) for each in zip(self._ports, tiles, firsts, strict=True)]
        outputs = []
        for name, output in self._outputs(fitted).items():
            if self._graph.channels_first and output.ndim == self._axes + 1:
                if name not in self._outputs_first:
                    self._outputs_first[name] = self._has_channels_first(
                        name, output, fitted, firsts[0]
                    )
                output = np.moveaxis(output, 0, -1) if self._outputs_first[name] else output
            outputs.append(output)
        given = fitted[0].shape[1 + firsts[0] :][: self._axes]
        if len(outputs) == 1:
            return outputs[0], given
        if len({output.shape[: self._axes] for output in outputs}) > 1:
            shapes = ", ".join(str(list(output.shape)) for output in outputs)
            raise UsageError(
                f"The model's outputs become the channels of one volume, but their shapes are "
                f"{shapes}. Pick among them in a --python worker."
            )
        return np.concatenate(
            [one.reshape(*one.shape[: self._axes], -1) for one in outputs], -1
        ), given

    def _outputs(self, fitted: list[Any]) -> dict[str, Any]:
        rows = [(port.shape or (None,))[0] or self._graph.rows[0] for port in self._ports]
        outputs = self._graph.call([padded(*both) for both in zip(fitted, rows, strict=True)])
        return {name: np.asarray(output)[0] for name, output in outputs.items()}

    def _scale_of(
        self, tiles: list[Any], given: Sequence[int], made: Sequence[int]
    ) -> list[tuple[int, int]]:
        """The whole factors by which the model changes the size; 1 if there are none."""
        same, grid = [(1, 1)] * self._axes, self._source.grid
        if not (scale := _factors(given, made)) or scale == same:
            return same
        # A model that crops a border can give half of one size, but not of two.
        larger = [
            np.tile(one, [1 + (d > 1) for _, d in scale] + [1] * (one.ndim - self._axes))
            for one in tiles
        ]
        with suppress(Exception):  # a model need not take a larger tile
            output, size = self._call(larger) if any(down > 1 for _, down in scale) else (None, ())
            if output is not None and _factors(size, output.shape) != scale:
                return same
        for (_, down), tile, align, count in zip(
            scale, grid.tile, grid.align, grid.counts, strict=True
        ):
            if count > 1 and (tile % down or align % down):
                raise UsageError(
                    f"The model's output is {down} times smaller than its input, so split into a "
                    f"new --job with a --tile and an --align that are multiples of {down}."
                )
        return scale

    def _alignment(self, tiles: list[Any]) -> int | None:
        """The least power of two whose odd multiples the model takes, unless the tile fits it."""
        for align in _ALIGNMENTS:
            side = align * (_SMALL // align | 1)
            blanks = [
                np.zeros((side,) * self._axes + one.shape[self._axes :], one.dtype) for one in tiles
            ]
            with suppress(Exception):
                self._call(blanks)
                return align if any(n % align for n in tiles[0].shape[: self._axes]) else None
        return None

    def _has_channels_first(
        self, name: str, output: Any, fitted: list[Any], input_first: bool
    ) -> bool:
        """The output's shape tells, unless it has as many channels as the tile is wide."""
        axis, shape = 1 + input_first, self._ports[0].shape
        if len(set(output.shape)) == 1 and not (shape and shape[axis]):
            with suppress(Exception):  # a model need not take a tile of twice the length
                doubled = [np.concatenate([one, one], axis) for one in fitted]
                output, fitted = self._outputs(doubled)[name], doubled
        space = fitted[0].shape[axis:][: self._axes]
        fits_first, fits_last = output.shape[1:] == space, output.shape[:-1] == space
        return input_first if fits_first == fits_last else bool(fits_first)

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


def _factors(given: Sequence[int], made: Sequence[int]) -> list[tuple[int, int]] | None:
    pairs = list(zip(given, made, strict=False))
    if len(pairs) < len(given) or any(not min(pair) or max(pair) % min(pair) for pair in pairs):
        return None
    return [(new // min(old, new), old // min(old, new)) for old, new in pairs]
