"""The engine that stacks single records for a model: with --prepare, --batch-budget or padding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpushard.base import AttemptError, InputError, UsageError
from gpushard.formats import result_tables
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import Engine, TableResults, check_no_nan, nan_error
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models import pad_values, padding_check, records, stacking
from gpushard.models.graph_calls import GraphCaller, Outputs, to_results
from gpushard.models.options import ColumnOptions, FeedingOptions, PaddingOptions
from gpushard.models.padding_check import PaddingCheck
from gpushard.models.ports import match_inputs
from gpushard.models.stacking import RecordArrays, Stacked

_FIXED_LENGTH_NOTE = (
    "A short record is padded to the fixed length of the model's input. gpushard cannot check that "
    "the model ignores this padding."
)


class RecordPredictor(Engine):
    """The engine for a model whose records are prepared one by one, or differ in length."""

    def __init__(self, caller: GraphCaller, worker: WorkerSpec, source: Source) -> None:
        self._caller = caller
        self._ports = caller.graph.ports
        self._allow_nan = worker.common.allow_nan
        numbers = pad_values.parse(worker.options(PaddingOptions).pad_value)
        self._pad_values = stacking.pad_values_for(self._ports, numbers)
        self._padding_check = PaddingCheck(caller, self._pad_values)
        self._is_checked = False
        if numbers and any(port.fixed_length for port in self._ports):
            self.note = _FIXED_LENGTH_NOTE
        self.default_batch_size = caller.default_batch_size
        self.max_prepared_bytes = caller.max_input_bytes
        column_options = worker.options(ColumnOptions)
        #: Without --prepare, the column for each of the model's inputs.
        self._input_columns: list[str] = []
        if worker.options(FeedingOptions).prepare:
            self._reader = records.open_reader(column_options, source)
        else:
            self._reader, self._input_columns = self._open_columns(column_options, source)

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        size = self._caller.allowed_size(size)
        return (part for batch in self._reader.batches(index, size) for part in batch.parts(size))

    def stage(self, batch: Batch[Any]) -> Stacked:
        stack = partial(stacking.stack, self._caller.graph)
        if batch.prepared is None:
            rows = [self._arrays_of_row(batch, row) for row in range(batch.count)]
            return stack(rows, self._pad_values, batch.locate)
        try:
            return stack(
                [record.content for record in batch.prepared], self._pad_values, batch.locate
            )
        except InputError as error:  # The preparer is more likely to be at fault than the input.
            raise AttemptError(f"{error} Check what the preparer returns") from None

    def compute(self, batch: Batch[Any], size: int) -> Callable[[], Outputs]:
        stacked: Stacked = batch.staged or self.stage(batch)
        if not self._is_checked:
            self._caller.check_independent(stacked.inputs)
            self._is_checked = True
        if batch.progress_before == 0:
            self._padding_check.begin_shard()
        followed = self._padding_check.check(stacked)
        pending = self._caller.launch(stacked.inputs, size, is_last=batch.progress >= 1)
        shapes = stacked.record_shapes  # The inputs need not be kept until the batch is finished.
        return lambda: padding_check.crop(pending(), followed, shapes)

    def finish(self, batch: Batch[Any], computed: Callable[[], Outputs]) -> TableResults:
        columns = []
        for name, array in computed().items():
            if not self._allow_nan:
                _check_no_nan(array, batch)
            columns.append(result_tables.build_array_column(name, array))
        return to_results(batch, columns, has_header=self._reader.has_header)

    def _open_columns(
        self, options: ColumnOptions, source: Source
    ) -> tuple[records.RecordReader, list[str]]:
        """Return a reader of the columns that feed the model, and the column for each input."""
        columns = source.as_columns(allow_nan=True)
        assert columns
        kept = columns.select(options.keep_columns, "--keep-columns")
        picked = columns.select(options.columns, "--columns")
        groups = match_inputs(self._ports, columns, picked, kept)
        if any(len(group) > 1 for group in groups):
            raise UsageError(
                "With --batch-budget or --pad-value, each of the model's inputs takes one column "
                "of lists or texts. Choose the columns with --columns, or use --prepare."
            )
        names = [name for (name,) in groups]
        batches = partial(columns.array_batches, given=names, kept=kept)
        return records.RecordReader(batches, columns), names

    def _arrays_of_row(self, batch: Batch[Any], row: int) -> RecordArrays:
        arrays: dict[str | int, np.ndarray] = {}
        for number, name in enumerate(self._input_columns):
            value = batch.data[name][row]
            is_text = isinstance(value, str | bytes)
            try:
                array = np.array(value, object) if is_text else np.asarray(value)
                takes_nan = self._allow_nan and self._ports[number].dtype.kind == "f"
                if takes_nan and array.dtype.hasobject and not is_text and _has_only_numbers(array):
                    array = array.astype(float)  # This turns each None into NaN.
            except ValueError:  # Its lists differ in length.
                array = np.array(None)
            is_missing = array.dtype.kind == "f" and not self._allow_nan and np.isnan(array).any()
            if is_missing or (array.dtype.hasobject and not is_text):
                raise InputError(
                    f"{batch.locate(row)}: {name} is not a text, a number or a regular array of "
                    "numbers. It may be null or NaN, or contain such a value. Fill it in, or "
                    "handle it with --prepare."
                )
            arrays[number] = array
        return arrays


def _has_only_numbers(array: np.ndarray) -> bool:
    """Return whether an array of objects is a list of numbers, some of which may be missing."""
    return array.ndim > 0 and all(isinstance(item, int | float | None) for item in array.flat)


def _check_no_nan(array: np.ndarray, batch: Batch[Any]) -> None:
    """Raise AttemptError for NaN in an output, which may hold an array for each record."""
    if not array.dtype.hasobject:
        check_no_nan(array, batch)
        return
    for position, row in enumerate(array):
        if isinstance(row, np.ndarray) and row.dtype.kind in "fc" and np.isnan(row).any():
            raise nan_error(batch, position)
