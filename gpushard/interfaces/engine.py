"""The interface of a loaded worker, which is a built-in model or a user's Python function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from gpushard.base import AttemptError
from gpushard.interfaces.batch import DEFAULT_BATCH_BYTES, Batch, Data
from gpushard.interfaces.source import Source
from gpushard.job import InputWarning
from gpushard.job.result_details import TableForm

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray, Table


@dataclass(frozen=True)
class TextResults:
    """A batch's results as text, with one line for each result."""

    data: bytes
    rows: int
    #: With --explode, the number of results of each record.
    row_counts: Sequence[int] | None = None

    def as_table(self) -> TableResults:
        """Return the same lines in the form of a table."""
        from gpushard.formats import result_rows

        table = result_rows.build_row_table(self.data.decode().split("\n")[:-1])
        return TableResults(table, TableForm.LINES, row_counts=self.row_counts)


@dataclass(frozen=True)
class TableResults:
    """A batch's results as an Arrow table.

    `form`, `several_lines` and `warnings` are saved in the receipt, as `ArrowDetails`.
    """

    table: Table
    #: What the worker returned for its records, such as lines or named columns.
    form: TableForm
    #: If any record's result has several lines, this is the input location of the first such
    #: record. Otherwise it is "". In a text output, that result would look like several records.
    several_lines: str = ""
    warnings: Sequence[str] = ()
    #: With --explode, the number of rows of each record.
    row_counts: Sequence[int] | None = None

    @property
    def rows(self) -> int:
        """The number of rows in the table."""
        return len(self.table)


@dataclass(frozen=True)
class TileResult:
    """The array that a worker computed for one tile."""

    array: NumpyArray
    #: The size of the result relative to the tile, as a (numerator, denominator) for each axis.
    #: Empty if the result has the size of the tile.
    scale: Sequence[Sequence[int]] = ()
    #: Whether the core is already exact, so that blending with neighbours could only add error.
    has_exact_core: bool = False
    rows: int = 1


@dataclass(frozen=True)
class SeveralResults:
    """The results of a batch that was computed in parts."""

    parts: Sequence[BatchResults]


BatchResults = TextResults | TableResults | TileResult | SeveralResults


class Engine(ABC):
    """The adapter through which a loaded worker turns one dataset's shards into results.

    Each batch passes through `batches`, `stage`, `compute` and `finish`. The first two steps run in
    the reading thread, `compute` in the main thread, and `finish` in the writing thread. The
    reading thread may already be at the next shard.
    """

    default_batch_size = 256
    #: The most bytes in a batch as it is read, unless the user has set the batch size.
    max_batch_bytes = DEFAULT_BATCH_BYTES
    #: The same limit for a batch of prepared records.
    max_prepared_bytes = 2 * DEFAULT_BATCH_BYTES
    #: A message that the run shows to the user once the worker has loaded.
    note = ""

    @abstractmethod
    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """Read and parse shard `index`, in batches of `size` records."""

    def stage(self, batch: Batch[Any]) -> object:
        """Do any work for `compute` that can be done ahead. The result becomes `batch.staged`.

        `compute` must also accept a batch that was not staged, such as one that is tried again.
        """
        return None

    @abstractmethod
    def compute(self, batch: Batch[Any], size: int) -> Any:
        """Run the model or function on a batch, and return a value for `finish`.

        `size` is the usual batch size, for a model that pads its batches to a fixed shape.
        """

    def input_warnings(self, index: int) -> list[InputWarning]:
        """Return the input warnings about the files of a shard that has been read."""
        return []

    def finish(self, batch: Batch[Any], computed: Any) -> BatchResults:
        """Convert the value that `compute` returned into the batch's results."""
        results: BatchResults = computed
        return results

    def names_records(self, batch: Batch[Any], results: BatchResults) -> bool:
        """Return whether every result so far, including this batch's, identifies its record.

        If not, only the order of the results shows which record each result belongs to.
        """
        return False


#: Yields what an engine's preparer returns for each item, in order. If a preparer's process crashes
#: or hangs on an item, an exception takes the place of that item's result.
PrepareEach = Callable[[Iterable[Any]], Iterator[Any]]


class PreparingEngine(Engine):
    """An engine with a built-in preparer, which runs in the same way as that of --prepare.

    The items that the preparer is called with are the engine's own choice.
    """

    #: A function that can be pickled. The engines of all datasets must have equal preparers.
    preparer: Callable[[Any], object]

    @abstractmethod
    def prepared_batches(
        self, index: int, size: int, prepare_each: PrepareEach
    ) -> Iterator[Batch[Any]]:
        """Do what `batches` does, calling the preparer only through `prepare_each`."""

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        return self.prepared_batches(index, size, partial(map, self.preparer))


#: A loaded worker: a function that makes an engine for a dataset's source. A plain job has one
#: dataset, and a job with --each has many.
EngineFactory = Callable[[Source], Engine]


def nan_error(batch: Batch[Data], position: int) -> AttemptError:
    """Return the error for a NaN in the result of the record at `position`."""
    location = batch.locate(min(position, batch.count - 1))
    return AttemptError(
        f"the model gave NaN for {location}. Check the model, "
        "the input and the GPU's libraries. If NaN is a valid result, use --allow-nan"
    )


def check_no_nan(array: NumpyArray, batch: Batch[Data]) -> None:
    """Raise AttemptError if the array that was computed for a batch contains NaN."""
    if array.dtype.kind not in "fc":
        return
    is_nan = array != array  # only NaN differs from itself
    if is_nan.any():
        row_has_nan = is_nan.reshape(len(array), -1).any(axis=1)
        raise nan_error(batch, int(row_has_nan.argmax()))


def make_tile_result(
    array: NumpyArray,
    batch: Batch[Data],
    *,
    allow_nan: bool,
    scale: Sequence[Sequence[int]] = (),
) -> TileResult:
    """Check the array that a worker computed for a tile, and remove the tile's padding."""
    assert batch.fit is not None
    array = batch.fit(array, scale)
    if not allow_nan:
        check_no_nan(array, batch)
    return TileResult(array, scale=scale)
