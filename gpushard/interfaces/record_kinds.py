"""What only some inputs offer to a model: rows of text, files, or tiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from gpushard.base import InputError
from gpushard.formats.volumes.geometry import Box, Grid
from gpushard.interfaces.batch import Batch, Data, Parsed, RawBatch
from gpushard.job import Plan

if TYPE_CHECKING:
    from gpushard.formats.volumes.levels import Levels


@runtime_checkable
class Rows(Protocol):
    """An input that is a table of text."""

    plan: Plan

    def table_rows(self, index: int, size: int) -> Iterator[RawBatch]:
        """A shard's rows as bytes, for a model that parses them itself."""

    def parsed(
        self, batches: Iterable[Batch[Data]], parse: Callable[[Batch[Data]], Parsed]
    ) -> Iterator[Batch[Parsed]]: ...


def first_rows(source: Rows, size: int) -> tuple[int, RawBatch]:
    """The first batch of a table, and its shard. Shards before that hold only empty rows."""
    for index in range(len(source.plan.shards)):
        for batch in source.table_rows(index, size):
            return index, batch
    raise InputError(f"{source.plan.paths[0]} is empty: none of its rows has a cell filled.")


@runtime_checkable
class Files(Protocol):
    """An input whose records are files."""

    plan: Plan

    def paths(self, index: int) -> list[Path]: ...


@runtime_checkable
class Tiles(Protocol):
    """An input that is one or more volumes. Its grid and boxes are those of one time point."""

    grid: Grid
    keys: list[str]  # the name of each volume
    filling: str | None  # as --pad gave it

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]: ...

    def batch_of(self, index: int, data: Any) -> Batch[Any]: ...

    def box(self, index: int) -> Box: ...

    def read(self, index: int, number: int, box: Box) -> Any:
        """Any box of one of the volumes, at a shard's time point. It is not normalised."""

    def levels(self, number: int, method: str | None = None) -> "Levels | None":
        """Those of --normalize; or else those of `method`, which are measured once for the job."""

    def fit(self, index: int, result: Any, scale: Sequence[Sequence[int]] = ()) -> Any:
        """Check a worker's array for a tile, and take its padding off."""
