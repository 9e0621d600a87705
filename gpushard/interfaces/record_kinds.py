"""Protocols for inputs whose records are of a particular kind: rows of text, files, or tiles.

A model that needs one of these kinds tests its source with `isinstance`. In every method, `index`
is the number of a shard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from gpushard.base import InputError
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.interfaces.batch import Batch, Data, Parsed, RawBatch
from gpushard.job import Plan

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray
    from gpushard.formats.volumes.levels import Levels


@runtime_checkable
class Rows(Protocol):
    """An input that is a table of text."""

    plan: Plan

    def table_rows(self, index: int, size: int) -> Iterator[RawBatch]:
        """Yield a shard's rows as bytes, for a model that does its own parsing."""

    def pieces(self, index: int, piece_bytes: int) -> Iterator[tuple[Rows, float]]:
        """Cut a shard between its rows, so that several processes can read it at once.

        Each piece is a source with a single shard, and can be pickled. It comes with the fraction
        of the whole shard at which the piece ends.
        """

    def parsed(
        self, batches: Iterable[Batch[Data]], parse: Callable[[Batch[Data]], Parsed]
    ) -> Iterator[Batch[Parsed]]:
        """Yield each batch with its data replaced by `parse(batch)`."""


def first_rows(source: Rows, size: int) -> tuple[int, RawBatch]:
    """Return the number of the first shard with a non-empty row, and that shard's first batch."""
    for index in range(len(source.plan.shards)):
        for batch in source.table_rows(index, size):
            return index, batch
    raise InputError(f"{source.plan.paths[0]} is empty: none of its rows has a cell filled.")


@runtime_checkable
class Files(Protocol):
    """An input whose records are files."""

    plan: Plan

    def paths(self, index: int) -> list[Path]:
        """Return the files of a shard. Remote files are downloaded."""

    def listed_paths(self, index: int) -> list[Path]:
        """Return the files of a shard for their names only. They are not checked or fetched."""


@runtime_checkable
class Tree(Protocol):
    """An input whose records have places in a tree of folders: files, or samples with keys."""

    def tree_path(self, record: Any) -> str:
        """Return the path of a record's file, or the record's key, from the top of the tree."""


@runtime_checkable
class Tiles(Protocol):
    """An input of one or more volumes. The grid and all boxes describe a single time point."""

    grid: Grid
    #: The name of each volume.
    keys: list[str]
    #: The value of --pad, or None if the flag was not given.
    filling: str | None

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """Yield one batch: the shard's tile, or a dict of tiles if there are several volumes."""

    def make_batch(self, index: int, data: Data) -> Batch[Data]:
        """Return a batch for a shard's tile, holding `data` that the caller has read."""

    def box(self, index: int) -> Box:
        """Return the box of a shard's tile, including the halo."""

    def read(self, index: int, number: int, box: Box) -> NumpyArray:
        """Read any box of volume `number` at a shard's time point, without normalising."""

    def levels(self, number: int, method: str | None = None) -> Levels | None:
        """Return the levels with which to normalise volume `number`.

        The levels of --normalize take precedence. Without that flag, the levels are measured with
        `method`, once for the whole job. Return None if there is neither the flag nor a `method`.
        """

    def fit(
        self, index: int, result: NumpyArray, scale: Sequence[Sequence[int]] = ()
    ) -> NumpyArray:
        """Check the array that a worker returned for a tile, and remove the tile's padding."""
