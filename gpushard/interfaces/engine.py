"""The interface of a loaded worker, which is a built-in model or a user's Python function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpushard.base import AttemptError
from gpushard.interfaces.batch import Batch, Data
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


@dataclass(frozen=True)
class TableResults:
    """A batch's results as an Arrow table.

    The fields other than `table` are saved in the receipt, as `ArrowDetails`.
    """

    table: Table
    #: What the worker returned for its records, such as lines or named columns.
    form: TableForm
    #: If any record's result has several lines, this is the input location of the first such
    #: record. Otherwise it is "". In a text output, that result would look like several records.
    several_lines: str = ""
    warnings: Sequence[str] = ()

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

    Each batch passes through `batches`, `compute` and `finish`. These three steps overlap, each in
    its own thread. `compute` runs in the main thread.
    """

    default_batch_size = 256
    #: A message that the run shows to the user once the worker has loaded.
    note = ""

    @abstractmethod
    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """Read and parse shard `index`, in batches of `size` records."""

    @abstractmethod
    def compute(self, batch: Batch[Any], size: int) -> Any:
        """Run the model or function on a batch, and return a value for `finish`.

        `size` is the usual batch size, for a model that pads its batches to a fixed shape.
        """

    def input_warnings(self) -> list[InputWarning]:
        """Return the input warnings about the files of the shard that was read last."""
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
