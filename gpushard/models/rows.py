"""The engine that feeds a model with batches of named columns, and returns named arrays."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

from gpushard.base import UsageError
from gpushard.formats import result_tables
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features
from gpushard.interfaces.engine import Engine, EngineFactory, TableResults, check_no_nan
from gpushard.interfaces.record_kinds import Files, Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models.graph_calls import GraphCaller, PendingOutputs, to_results
from gpushard.models.options import ColumnOptions, FeedingOptions, PaddingOptions
from gpushard.models.ports import Graph, match_inputs
from gpushard.models.stacked_records import RecordPredictor
from gpushard.models.tiles import TilePredictor


def engine_factory(graph: Graph, worker: WorkerSpec) -> EngineFactory:
    """Return a function that makes the right engine for each source: of rows, records or tiles."""
    caller = GraphCaller(graph)
    feeding = worker.options(FeedingOptions)
    is_padded = worker.options(PaddingOptions).pad_value is not None

    def choose_engine(source: Source) -> Engine:
        if isinstance(source, Tiles):
            if is_padded:
                raise UsageError("--pad-value applies to records. For tiles, use --pad.")
            return TilePredictor(graph, worker, source)
        if feeding.prepare:
            return RecordPredictor(caller, worker, source)
        columns = source.as_columns(allow_nan=worker.common.allow_nan)
        if not columns or isinstance(source, Files):
            raise UsageError(
                "This model needs arrays or a table. To read other files, use --prepare or "
                "--python."
            )
        if feeding.batch_budget or is_padded:
            return RecordPredictor(caller, worker, source)
        return RowPredictor(caller, worker, columns)

    def make_engine(source: Source) -> Engine:
        engine = choose_engine(source)
        engine.note = "\n".join(note for note in (graph.note, engine.note) if note)
        return engine

    return make_engine


class RowPredictor(Engine):
    """The engine for a model whose input is a table, or arrays with one row for each record."""

    def __init__(self, caller: GraphCaller, worker: WorkerSpec, columns: Columns) -> None:
        self._caller = caller
        self._ports = caller.graph.ports
        self._allow_nan = worker.common.allow_nan
        self._columns = columns
        options = worker.options(ColumnOptions)
        self._kept = columns.select(options.keep_columns, "--keep-columns")
        picked = columns.select(options.columns, "--columns")
        self._groups = match_inputs(self._ports, columns, picked, self._kept)

        # Reading a batch now reports unsuitable data once, instead of once for each shard.
        first_inputs = list(self._first_valid_batch().data.values())
        caller.check_independent(first_inputs)
        self.default_batch_size = caller.size_for(sum(array[:1].nbytes for array in first_inputs))
        # As it is read, a number may be twice as large as in the model's input.
        self.max_batch_bytes = 2 * caller.max_input_bytes

    def batches(self, index: int, size: int) -> Generator[Batch[Features], None, None]:
        dtypes = [port.dtype for port in self._ports]
        size = self._caller.allowed_size(size)
        for batch in self._columns.batches(index, size, self._groups, dtypes, self._kept):
            if batch.fault:
                yield batch
                continue
            data = dict(batch.data)
            for number, (port, group) in enumerate(zip(self._ports, self._groups, strict=True)):
                data[number] = port.fit(batch.data[number], _group_label(group))
            yield replace(batch, data=data)

    def compute(self, batch: Batch[Features], size: int) -> PendingOutputs:
        inputs = [batch.data[number] for number in range(len(self._ports))]
        return self._caller.launch(inputs, size, is_last=batch.progress >= 1)

    def finish(self, batch: Batch[Features], computed: PendingOutputs) -> TableResults:
        columns = []
        for name, array in computed().items():
            if not self._allow_nan:
                check_no_nan(array, batch)
            columns.append(result_tables.build_array_column(name, array))
        return to_results(batch, columns, has_header=self._columns.has_header)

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


def _group_label(group: Sequence[str]) -> str:
    return (
        group[0]
        if len(group) == 1
        else f"The group of {len(group)} columns that starts with {group[0]}"
    )
