"""What a worker that stays loaded must offer: a built-in model, or a user's Python function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpushard.base import AttemptError
from gpushard.formats.cells import Types
from gpushard.interfaces.source import Batch, Source
from gpushard.job import Remark


@dataclass(frozen=True)
class TextResults:
    """Results as whole lines. With `types`, they are rows of cells, as in formats/cells.py."""

    data: bytes
    count: int
    types: Types | None = None


@dataclass(frozen=True)
class NoResults:
    """A batch for each of whose records the result is None."""

    count: int


@dataclass(frozen=True)
class ArrayResults:
    """Results as named arrays of `count` rows each, from NumPy or Arrow."""

    columns: dict[str, Any]
    count: int
    header: bool = False  # whether a text output should begin with their names
    inferred: bool = False  # whether types and shapes were inferred, and so may differ by batch
    as_table: bool = False  # whether to keep them as a table even if they are plain arrays


@dataclass(frozen=True)
class TileResult:
    array: Any
    count: int = 1
    scale: Sequence[Sequence[int]] = ()  # if it differs in size: a fraction for each axis
    has_exact_core: bool = False  # whether blending could only spoil it


BatchResults = TextResults | NoResults | ArrayResults | TileResult


class Engine(ABC):
    """The three steps overlap, each in a thread of its own; `compute` has the main one."""

    default_batch_size = 256
    note = ""  # what the run tells the user once the worker has loaded

    @abstractmethod
    def batches(self, index: int, size: int) -> Iterator[Batch]:
        """Read and parse a shard."""

    @abstractmethod
    def compute(self, batch: Batch, size: int) -> Any:
        """`size` is the usual number of records, for a model that pads to a fixed shape."""

    def remarks(self) -> list[Remark]:
        """What there is to say about the files of the shard that was read last."""
        return []

    def finish(self, batch: Batch, computed: Any) -> BatchResults:
        result: BatchResults = computed
        return result

    def names_records(self, batch: Batch, results: BatchResults) -> bool:
        """Whether the results so far say which record each is for. If not, their order does."""
        return False


#: A worker that has loaded. It gives an engine for each dataset: one, or many with --each.
Loaded = Callable[[Source], Engine]


def nan_error(batch: Batch, position: int) -> AttemptError:
    return AttemptError(
        f"the model gave NaN for {batch.locate(min(position, batch.count - 1))}. Check the model, "
        "the input and the GPU's libraries; if NaN is a valid result, say --allow-nan"
    )


def refuse_nan(array: Any, batch: Batch) -> None:
    if not hasattr(array, "dtype"):
        from gpushard.formats import arrow

        if (at := arrow.first_nan(array)) is not None:
            raise nan_error(batch, at)
    elif array.dtype.kind in "fc" and (found := array != array).any():
        raise nan_error(batch, int(found.reshape(len(array), -1).any(axis=1).argmax()))


def take_tile(
    array: Any, batch: Batch, allow_nan: bool, scale: Sequence[Sequence[int]] = ()
) -> TileResult:
    assert batch.fit is not None
    array = batch.fit(array, scale)
    if not allow_nan:
        refuse_nan(array, batch)
    return TileResult(array, scale=scale)
