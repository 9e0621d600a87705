"""What a worker that stays loaded must offer: a built-in model, or a user's Python function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpushard.base import AttemptError
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.source import Source
from gpushard.job import InputWarning
from gpushard.job.result_details import TableForm

if TYPE_CHECKING:
    from gpushard.formats.arrow import NumpyArray, Table


@dataclass(frozen=True)
class TextResults:
    """Results that are one line each."""

    data: bytes
    rows: int


@dataclass(frozen=True)
class TableResults:
    """Results as an Arrow table. The other fields go into the receipt, as `ArrowDetails`."""

    table: "Table"
    form: TableForm
    several_lines: str = ""
    warnings: Sequence[str] = ()

    @property
    def rows(self) -> int:
        return len(self.table)


@dataclass(frozen=True)
class TileResult:
    array: "NumpyArray"
    scale: Sequence[Sequence[int]] = ()  # if it differs in size: a fraction for each axis
    has_exact_core: bool = False  # whether blending could only spoil it
    rows: int = 1


@dataclass(frozen=True)
class SeveralResults:
    """The results of a batch that was computed in parts."""

    parts: Sequence["BatchResults"]


BatchResults = TextResults | TableResults | TileResult | SeveralResults


class Engine(ABC):
    """The three steps overlap, each in a thread of its own; `compute` has the main one."""

    default_batch_size = 256
    note = ""  # what the run tells the user once the worker has loaded

    @abstractmethod
    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        """Read and parse a shard."""

    @abstractmethod
    def compute(self, batch: Batch[Any], size: int) -> Any:
        """`size` is the usual number of records, for a model that pads to a fixed shape."""

    def remarks(self) -> list[InputWarning]:
        """What there is to say about the files of the shard that was read last."""
        return []

    def finish(self, batch: Batch[Any], computed: Any) -> BatchResults:
        result: BatchResults = computed
        return result

    def names_records(self, batch: Batch[Any], results: BatchResults) -> bool:
        """Whether the results so far say which record each is for. If not, their order does."""
        return False


#: A worker that has loaded. It gives an engine for each dataset: one, or many with --each.
Loaded = Callable[[Source], Engine]


def nan_error(batch: Batch[Any], position: int) -> AttemptError:
    return AttemptError(
        f"the model gave NaN for {batch.locate(min(position, batch.count - 1))}. Check the model, "
        "the input and the GPU's libraries; if NaN is a valid result, say --allow-nan"
    )


def refuse_nan(array: "NumpyArray", batch: Batch[Any]) -> None:
    if array.dtype.kind in "fc" and (found := array != array).any():
        raise nan_error(batch, int(found.reshape(len(array), -1).any(axis=1).argmax()))


def take_tile(
    array: Any, batch: Batch[Any], allow_nan: bool, scale: Sequence[Sequence[int]] = ()
) -> TileResult:
    assert batch.fit is not None
    array = batch.fit(array, scale)
    if not allow_nan:
        refuse_nan(array, batch)
    return TileResult(array, scale=scale)
