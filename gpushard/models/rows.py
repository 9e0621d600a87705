"""The engine for any model: named columns in, named arrays out."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from gpushard.base import UsageError
from gpushard.formats import arrow, result_tables
from gpushard.interfaces import kept_columns
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.engine import Engine, Loaded, TableResults, refuse_nan
from gpushard.interfaces.record_kinds import Files, Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.options import ColumnOptions
from gpushard.models.ports import Graph, match, padded
from gpushard.models.runtimes import faults
from gpushard.models.tiles import TilePredictor

_BATCH_BYTES = 1 << 24


def engines(graph: Graph, worker: WorkerSpec) -> Loaded:
    def engine(source: Source) -> Engine:
        if isinstance(source, Tiles):
            return TilePredictor(graph, worker, source)
        columns = source.as_columns(allow_nan=worker.common.allow_nan)
        if columns and not isinstance(source, Files):
            return RowPredictor(graph, worker, columns)
        raise UsageError("This model needs arrays or a table. To read other files, use --python.")

    return engine


class RowPredictor(Engine):
    def __init__(self, graph: Graph, worker: WorkerSpec, columns: Columns) -> None:
        self._ports = ports = graph.ports
        self._call = graph.call
        self._allow_nan = worker.common.allow_nan
        self._columns = columns
        options = worker.options(ColumnOptions)
        self._kept = columns.select(options.keep_columns, "--keep-columns")
        picked = columns.select(options.columns, "--columns")
        # A kept column is not a feature, unless it is picked or an input has its name.
        inputs = {port.name for port in ports}
        rest = [n for n in columns.shown if n not in self._kept or n.rpartition("/")[2] in inputs]
        offered = {name: columns.shown[name] for name in picked or rest}
        self._groups = match(ports, offered, picked=bool(picked), stackable=columns.stackable)
        fixed = next((port.shape[0] for port in ports if port.shape and port.shape[0]), None)
        self._fewest, self._most = (fixed, fixed) if fixed else graph.rows
        with closing(self.batches(columns.first_shard, 1)) as batches:  # a misfit shows now, once
            first = next(batches)
            first = next((one for one in chain([first], batches) if not one.fault), first)
        if first.fault:
            raise first.fault
        row_bytes = sum(array.nbytes for array in first.data.values())
        if graph.may_be_time_first:
            self._check_independent(first)
        self.default_batch_size = max(1, min(self.default_batch_size, _BATCH_BYTES // row_bytes))

    def batches(self, index: int, size: int) -> Generator[Batch[Any], None, None]:
        dtypes = [port.dtype for port in self._ports]
        size = max(self._fewest, min(size, self._most or size))
        for batch in self._columns.batches(index, size, self._groups, dtypes, self._kept):
            if batch.fault:
                yield batch
                continue
            fitted = {
                at: port.fit(batch.data[at], _label(group))
                for at, (port, group) in enumerate(zip(self._ports, self._groups, strict=True))
            }
            yield replace(batch, data=batch.data | fitted)

    def compute(self, batch: Batch[Any], size: int) -> dict[str, Any]:
        # A batch is larger than the model takes only if it is one group of --group-by.
        step = self._most or batch.count
        parts = [self._predict(batch, at, step) for at in range(0, batch.count, step)]
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _check_independent(self, first: Batch[Any]) -> None:
        """Give the model one record twice. If a first axis is not the batch, the results differ."""
        twice = replace(first, data={k: padded(v[:1], 2) for k, v in first.data.items()}, count=2)
        try:
            outputs, again = self.compute(twice, 2), self.compute(twice, 2)
        except Exception as error:
            if faults.is_out_of_memory(f"{type(error).__name__}: {error}"):
                return  # the batch will be halved to a single record, which has no neighbours
            raise
        for name, array in outputs.items():
            repeats = array.dtype.kind == "f" and _alike(array, again[name])  # it draws no lots
            if repeats and not _alike(array[:1], array[1:]):
                raise UsageError(
                    f"The model's {name!r} for a record depends on the record's place in its "
                    "batch. The first axis of each input and output must be the records, as with "
                    "batch_first=True. Export it so, or use --python."
                )

    def _predict(self, batch: Batch[Any], start: int, step: int) -> dict[str, Any]:
        count = min(step, batch.count - start)
        rows = max(count, self._fewest)
        inputs = [padded(batch.data[at][start:][:count], rows) for at in range(len(self._ports))]
        outputs = {name: np.asarray(tensor) for name, tensor in self._call(inputs).items()}
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise UsageError(
                    f"The model's output {name} has shape {list(array.shape)} for {rows} records, "
                    "so it has no row for each. Use --python to pick what to keep."
                )
        return {name: array[:count] for name, array in outputs.items()}

    def finish(self, batch: Batch[Any], computed: Any) -> TableResults:
        if not self._allow_nan:
            for array in computed.values():
                refuse_nan(array, batch)
        # The arrays are copied, as a runtime may use their memory again.
        columns = [result_tables.array_column(name, one.copy()) for name, one in computed.items()]
        table = kept_columns.joined(batch.kept, arrow.table_of(columns, batch.count))
        if self._columns.has_header:
            table = result_tables.with_header(table)
        return TableResults(table, TableForm.COLUMNS)


def _alike(one: Any, other: Any) -> bool:
    """Within what a GPU's kernels, or a low precision, could account for."""
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=0.01 * scale + 1e-6, equal_nan=True)


def _label(group: Sequence[str]) -> str:
    return group[0] if len(group) == 1 else f"The group of {len(group)} columns from {group[0]}"
