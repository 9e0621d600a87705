"""The engine that feeds a model with batches of named columns, and returns named arrays."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from gpushard.base import UsageError
from gpushard.formats import arrow, result_tables
from gpushard.interfaces import kept_columns
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features
from gpushard.interfaces.engine import Engine, EngineFactory, TableResults, check_no_nan
from gpushard.interfaces.record_kinds import Files, Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.options import ColumnOptions
from gpushard.models.ports import Graph, match_columns, pad_rows
from gpushard.models.runtimes import faults
from gpushard.models.tiles import TilePredictor

#: The default batch size is lowered until a batch's inputs fit in this many bytes.
_MAX_BATCH_BYTES = 1 << 24
# Differences within these tolerances may be due to a GPU's kernels or to a low precision.
_RELATIVE_TOLERANCE = 0.01
_ABSOLUTE_TOLERANCE = 1e-6


def engine_factory(graph: Graph, worker: WorkerSpec) -> EngineFactory:
    """Return a function that makes the right engine, for rows or for tiles, for each source."""

    def make_engine(source: Source) -> Engine:
        if isinstance(source, Tiles):
            return TilePredictor(graph, worker, source)
        columns = source.as_columns(allow_nan=worker.common.allow_nan)
        if columns and not isinstance(source, Files):
            return RowPredictor(graph, worker, columns)
        raise UsageError("This model needs arrays or a table. To read other files, use --python.")

    return make_engine


class RowPredictor(Engine):
    """The engine for a model whose input is a table, or arrays with one row for each record."""

    def __init__(self, graph: Graph, worker: WorkerSpec, columns: Columns) -> None:
        self._ports = graph.ports
        self._call = graph.call
        self._allow_nan = worker.common.allow_nan
        self._columns = columns
        options = worker.options(ColumnOptions)
        self._kept = columns.select(options.keep_columns, "--keep-columns")
        self._groups = self._match_columns(columns.select(options.columns, "--columns"))

        self._min_rows = graph.min_rows
        self._max_rows = graph.max_rows
        fixed_sizes = [port.fixed_batch_size for port in graph.ports if port.fixed_batch_size]
        if fixed_sizes:
            self._min_rows = fixed_sizes[0]
            self._max_rows = fixed_sizes[0]

        # Reading a batch now reports unsuitable data once, instead of once for each shard.
        first = self._first_valid_batch()
        if graph.may_be_time_first:
            self._check_independent(first)
        row_bytes = sum(array.nbytes for array in first.data.values())
        rows_that_fit = _MAX_BATCH_BYTES // row_bytes
        self.default_batch_size = max(1, min(self.default_batch_size, rows_that_fit))

    def batches(self, index: int, size: int) -> Generator[Batch[Features], None, None]:
        dtypes = [port.dtype for port in self._ports]
        size = max(self._min_rows, min(size, self._max_rows or size))
        for batch in self._columns.batches(index, size, self._groups, dtypes, self._kept):
            if batch.fault:
                yield batch
                continue
            data = dict(batch.data)
            for number, (port, group) in enumerate(zip(self._ports, self._groups, strict=True)):
                data[number] = port.fit(batch.data[number], _group_label(group))
            yield replace(batch, data=data)

    def compute(self, batch: Batch[Features], size: int) -> dict[str, np.ndarray]:
        # A batch exceeds the model's limit only if the batch is one large group of --group-by.
        step = self._max_rows or batch.count
        parts = [self._predict(batch, start, step) for start in range(0, batch.count, step)]
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def finish(self, batch: Batch[Features], computed: dict[str, np.ndarray]) -> TableResults:
        if not self._allow_nan:
            for array in computed.values():
                check_no_nan(array, batch)
        # Copy the arrays, because the runtime may reuse their memory.
        columns = [
            result_tables.build_array_column(name, array.copy()) for name, array in computed.items()
        ]
        table = kept_columns.prepend(batch.kept, arrow.build_table(columns, batch.count))
        if self._columns.has_header:
            table = result_tables.with_header(table)
        return TableResults(table, TableForm.COLUMNS)

    def _match_columns(self, picked: Sequence[str]) -> list[list[str]]:
        """Return the columns for each of the model's inputs. `picked` is what --columns selects."""
        columns = self._columns
        # A kept column is not a feature, unless the user picks it or an input has its name.
        input_names = {port.name for port in self._ports}
        features = picked or [
            name
            for name in columns.descriptions
            if name not in self._kept or name.rpartition("/")[2] in input_names
        ]
        available = {name: columns.descriptions[name] for name in features}
        return match_columns(
            self._ports, available, picked=bool(picked), stackable=columns.stackable
        )

    def _first_valid_batch(self) -> Batch[Features]:
        """Return the first shard's first record that can be parsed, as a batch.

        If no record of that shard can be parsed, raise the first record's error.
        """
        with closing(self.batches(self._columns.first_shard, 1)) as batches:
            first = next(batches)
            if not first.fault:
                return first
            for batch in batches:
                if not batch.fault:
                    return batch
        raise first.fault

    def _check_independent(self, first: Batch[Features]) -> None:
        """Reject a model whose first axis is not the batch axis.

        The test is a batch that holds the same record twice. Both rows should get the same result.
        """
        data = {number: pad_rows(array[:1], 2) for number, array in first.data.items()}
        twice = replace(first, data=data, count=2)
        try:
            outputs = self.compute(twice, 2)
            repeated_outputs = self.compute(twice, 2)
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

    def _predict(self, batch: Batch[Features], start: int, step: int) -> dict[str, np.ndarray]:
        """Call the model on up to `step` records from `start`, padded if the model needs more."""
        count = min(step, batch.count - start)
        rows = max(count, self._min_rows)
        inputs = [
            pad_rows(batch.data[number][start : start + count], rows)
            for number in range(len(self._ports))
        ]
        outputs = {name: np.asarray(tensor) for name, tensor in self._call(inputs).items()}
        for name, array in outputs.items():
            if array.ndim == 0 or len(array) != rows:
                raise UsageError(
                    f"The model's output {name} has shape {list(array.shape)} for {rows} records, "
                    "so it does not have one row for each record. Use --python to pick what to "
                    "keep."
                )
        return {name: array[:count] for name, array in outputs.items()}


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays agree, relative to the first array's largest finite value."""
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    tolerance = _RELATIVE_TOLERANCE * scale + _ABSOLUTE_TOLERANCE
    return np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)


def _group_label(group: Sequence[str]) -> str:
    return (
        group[0]
        if len(group) == 1
        else f"The group of {len(group)} columns that starts with {group[0]}"
    )
