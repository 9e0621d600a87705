"""Call a model on rows of arrays, in the batch sizes that suit the model and its device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from gpushard.base import UsageError
from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import NamedArray
from gpushard.formats.volumes.geometry import round_up
from gpushard.interfaces import kept_columns
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import TableResults
from gpushard.job.result_details import TableForm
from gpushard.models.ports import Graph, pad_rows
from gpushard.models.runtimes import faults, has_gpu

#: A model's outputs by name, each with one row for each record.
Outputs = dict[str, np.ndarray]
#: Waits for a model's outputs, and returns them. Any thread may call it, any number of times.
PendingOutputs = Callable[[], Outputs]

# The default batch has this many records, or fewer if their inputs exceed this many bytes.
_CPU_BATCH_SIZE = 256
_CPU_BATCH_BYTES = 16 << 20
_GPU_BATCH_SIZE = 1024
_GPU_BATCH_BYTES = 96 << 20
#: A new number of rows is rounded up to this many significant bits, which adds at most an eighth.
_SHAPE_BITS = 4
# Differences within these tolerances may be due to a GPU's kernels or to a low precision.
_RELATIVE_TOLERANCE = 0.01
_ABSOLUTE_TOLERANCE = 1e-6


class GraphCaller:
    """The caller of one model, which the engines of all datasets share.

    Attributes:
        default_batch_size: The number of records in a batch, if the records are small.
        max_input_bytes: The limit on the inputs of a batch of the default size.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._is_on_gpu = has_gpu()
        self.default_batch_size = _GPU_BATCH_SIZE if self._is_on_gpu else _CPU_BATCH_SIZE
        self.max_input_bytes = _GPU_BATCH_BYTES if self._is_on_gpu else _CPU_BATCH_BYTES
        self._min_rows = graph.min_rows
        self._max_rows = graph.max_rows
        fixed_sizes = [port.fixed_batch_size for port in graph.ports if port.fixed_batch_size]
        if fixed_sizes:
            self._min_rows = fixed_sizes[0]
            self._max_rows = fixed_sizes[0]
        self._used_row_counts: set[int] = set()
        self._previous: PendingOutputs | None = None

    def allowed_size(self, size: int) -> int:
        """Return the batch size nearest to `size` that the model can take."""
        return max(self._min_rows, min(size, self._max_rows or size))

    def size_for(self, row_bytes: int) -> int:
        """Return the default batch size for records of `row_bytes` bytes."""
        size = max(1, min(self.default_batch_size, self.max_input_bytes // max(1, row_bytes)))
        if self._is_on_gpu:
            return 1 << (size.bit_length() - 1)  # A GPU's kernels work best with a power of two.
        return size

    def launch(self, inputs: Sequence[np.ndarray], size: int, *, is_last: bool) -> PendingOutputs:
        """Start computing a batch. This waits only for the previous batch, unless `is_last` is set.

        A GPU therefore always has work queued. The last batch of a shard is awaited here, as its
        time would otherwise not count as computing.

        Args:
            inputs: An array for each of the model's inputs.
            size: The usual batch size. On a GPU, a shorter batch may be padded up to this size.
            is_last: Whether the batch is the last of its shard.
        """
        count = len(inputs[0])
        # A batch exceeds the model's limit only if the batch is a group, or has a budget.
        step = self._max_rows or count
        parts = [
            self._launch_part([array[start : start + step] for array in inputs], size)
            for start in range(0, count, step)
        ]
        pending = cache(lambda: _concatenate([wait() for wait in parts]))
        previous = self._previous
        self._previous = pending
        if previous:
            with suppress(Exception):  # Whoever needs that batch's outputs gets the error.
                previous()
        if is_last or not self._is_on_gpu:
            self._previous = None
            pending()
        return pending

    def call(self, inputs: Sequence[np.ndarray]) -> Outputs:
        """Return the outputs for some rows, without any padding that the model does not need."""
        return self.launch(inputs, len(inputs[0]), is_last=True)()

    def check_independent(self, inputs: Sequence[np.ndarray]) -> None:
        """Reject a model whose first axis is not the batch axis.

        The test is a batch that holds the first record twice. Both rows should get the same result.
        """
        if not self.graph.may_be_time_first:
            return
        twice = [pad_rows(array[:1], 2) for array in inputs]
        try:
            outputs = self.call(twice)
            repeated_outputs = self.call(twice)
        except Exception as error:
            if faults.is_out_of_memory(faults.error_text(error)):
                return  # Batches will be halved to a single record, so the order cannot matter.
            raise
        for name, array in outputs.items():
            if array.dtype.kind != "f":
                continue
            is_deterministic = _is_close(array, repeated_outputs[name])
            if is_deterministic and not _is_close(array[:1], array[1:]):
                raise UsageError(
                    f"The model's {name!r} for a record depends on the record's place in its "
                    "batch. The first axis of each input and output must be the records, as with "
                    "batch_first=True. Export the model that way, or use --python."
                )

    def _launch_part(self, inputs: Sequence[np.ndarray], size: int) -> PendingOutputs:
        count = len(inputs[0])
        rows = max(self._stable_row_count(count, self.allowed_size(size)), self._min_rows)
        tensors = self.graph.call([pad_rows(array, rows) for array in inputs])

        def wait() -> Outputs:
            outputs = {name: np.asarray(tensor) for name, tensor in tensors.items()}
            for name, array in outputs.items():
                if array.ndim == 0 or len(array) != rows:
                    raise UsageError(
                        f"The model's output {name} has shape {list(array.shape)} for {rows} "
                        "records, so it does not have one row for each record. Use --python to "
                        "pick what to keep."
                    )
            # Copy the arrays, because the runtime may reuse their memory.
            return {name: array[:count].copy() for name, array in outputs.items()}

        return wait

    def _stable_row_count(self, count: int, size: int) -> int:
        """Return the number of rows, up to `size`, to which `count` records should be padded.

        On a GPU, a runtime plans and tunes anew for each shape, so an earlier shape is preferred.
        """
        if not self._is_on_gpu or count >= size:
            rows = count
        elif fitting := [used for used in self._used_row_counts if count <= used <= size]:
            rows = min(fitting)
        else:
            unit = 1 << max(0, count.bit_length() - _SHAPE_BITS)
            rows = min(size, round_up(count, unit))
        self._used_row_counts.add(rows)
        return rows


def to_results(
    batch: Batch[Any], columns: Sequence[NamedArray], *, has_header: bool
) -> TableResults:
    """Return a batch's results, given a column for each of the model's outputs."""
    table = kept_columns.prepend(batch.kept, arrow.build_table(columns, batch.count))
    if has_header:
        table = result_tables.with_header(table)
    return TableResults(table, TableForm.COLUMNS)


def _concatenate(parts: Sequence[Outputs]) -> Outputs:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays agree, relative to the first array's largest finite value."""
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    tolerance = _RELATIVE_TOLERANCE * scale + _ABSOLUTE_TOLERANCE
    return np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
