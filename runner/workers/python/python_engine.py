"""The engine for a Python worker: call the worker with each batch, and convert what it returns."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpushard.base import AttemptError, Error, UsageError
from gpushard.base.console import count
from gpushard.interfaces import engine
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import (
    BatchResults,
    Engine,
    SeveralResults,
    TableResults,
    TextResults,
)
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec, sheet_rows
from gpushard.job.result_details import TableForm
from gpushard.models import records
from gpushard.models.options import ColumnOptions, FeedingOptions
from gpushard.runner.workers.guest import loading, values
from gpushard.runner.workers.guest.values import UnsupportedError
from gpushard.runner.workers.python import params
from gpushard.runner.workers.python.interpreter import OtherInterpreter
from gpushard.runner.workers.python.options import CodeOptions, PythonOptions
from gpushard.runner.workers.python.record_names import NameDetector
from gpushard.runner.workers.results import explode, forms, lines, row_order
from gpushard.runner.workers.results.forms import BatchData, ByColumn, ByRecord, Form

if TYPE_CHECKING:
    from gpushard.runner.workers.results.unchanged import Originals

#: The default batch size for columns. It is large, because a row is small and each call has a cost.
_COLUMN_BATCH_SIZE = 4096
_SINGLE_RECORDS_NOTE = (
    "The worker gets one record at a time, because --keep-columns must match each result to its "
    "record, and this --expect lets a record give any number of results. To process whole batches, "
    "use --expect rows. Alternatively, return a list for each record and use --explode."
)
_RECOMPUTED_WARNING = (
    "the rows of some batches seemed to be in a different order from the records. --keep-columns "
    "and --batch-budget need the same order, so those batches were computed again, one record at a "
    "time. To avoid this, return the rows in order and without a custom index."
)
_IMMUTABLE_TYPES = values.SCALARS | {type(Path())}


class PythonEngine(Engine):
    """The engine that calls a user's function, in this process or in another interpreter.

    Several methods take `worker_copy`. That is the copy of the batch's data that the function
    received. It is None if the function got prepared records, or runs in another interpreter.

    The text of an UnsupportedError completes the sentence "The worker returned ...".
    """

    def __init__(
        self,
        worker: WorkerSpec,
        function: Callable[[BatchData], object] | OtherInterpreter,
        source: Source,
    ) -> None:
        python_options = worker.options(PythonOptions)
        column_options = worker.options(ColumnOptions)
        self._function = (
            function if isinstance(function, OtherInterpreter) else loading.passing_header(function)
        )
        self._source = source
        self._name = python_options.python
        self._explodes = python_options.explode
        self._returns_files = python_options.files
        #: Whether a record's result may become any number of rows.
        self._expands = self._explodes or self._returns_files
        row = sheet_rows.row_of(source.plan)
        self._params = params.sample_keywords(worker.options(CodeOptions).params, row)
        #: Whether the worker must return exactly one result for each record.
        self._is_counted = self._expands or worker.common.expect in (None, "rows")
        self._allow_nan = worker.common.allow_nan
        if self._expands and isinstance(source, Tiles):
            flag = "--explode makes rows" if self._explodes else "--files makes separate files"
            raise UsageError(f"{flag}, so it cannot be used with a job that is cut into tiles.")
        self._name_detector = NameDetector()
        # Whether the last call reordered its batch in place. Set only if there is no `worker_copy`.
        self._reordered_its_argument = False
        self._reader = records.open_reader(column_options, source)
        # --keep-columns must know which record each result came from. If a record may have any
        # number of results, the only way to know is to give the worker one record at a time.
        self._uses_single_records = bool(column_options.keep_columns) and not self._is_counted
        if self._uses_single_records:
            self.note = _SINGLE_RECORDS_NOTE
        is_prepared = bool(worker.options(FeedingOptions).prepare)
        columns = self._reader.columns
        if columns and not columns.are_only_kept and not is_prepared:
            self.default_batch_size = _COLUMN_BATCH_SIZE

    def batches(self, index: int, size: int) -> Iterator[Batch[BatchData]]:
        batches = self._reader.batches(index, size)
        if self._uses_single_records:
            return (part for batch in batches for part in batch.parts(1))
        if isinstance(self._function, OtherInterpreter):
            # Only a batch that is computed in one call can be sent ahead.
            return (part for batch in batches for part in batch.parts(size))
        return batches

    def stage(self, batch: Batch[BatchData]) -> list[object] | None:
        """Unpickle any prepared records, unless another interpreter will do so."""
        if isinstance(self._function, OtherInterpreter):
            self._function.expect(batch)
            return None
        if batch.prepared is None:
            return None
        try:
            return loading.unpickle_prepared(record.content for record in batch.prepared)
        except loading.MisnamedError as error:
            raise UsageError(str(error)) from None

    def compute(self, batch: Batch[BatchData], size: int) -> BatchResults:
        """Call the function, and convert its results.

        The conversion cannot wait until `finish`, because the function's next call may overwrite
        the returned arrays.
        """
        try:
            returned, worker_copy = self._call(batch)
            if batch.fit:
                return self._convert_tile(returned, batch)
            return self._convert_results(returned, batch, worker_copy)
        except UnsupportedError as error:
            # An AttemptError would be wrong here, because --skip-bad would blame a record for it.
            raise Error(f"{self._name} returned {error}") from None
        except loading.MisnamedError as error:
            raise UsageError(str(error)) from None

    def names_records(self, batch: Batch[BatchData], results: BatchResults) -> bool:
        """Return whether every result so far contains the name of its record.

        If so, the results can still be matched to the records after --skip-bad has skipped some.
        With --explode or --files, always return True: a record then has any number of rows, so
        nothing relies on the rows' positions.
        """
        return self._expands or self._name_detector.update(batch, results)

    def _call(self, batch: Batch[BatchData]) -> tuple[object, BatchData | None]:
        """Call the function, and return the pair (return value, `worker_copy`)."""
        if isinstance(self._function, OtherInterpreter):
            returned = self._function.call(batch, self._params)
            self._reordered_its_argument = self._function.reordered_its_batch
            return returned, None
        if batch.prepared is not None:
            prepared = batch.staged or self.stage(batch) or []
            argument_list = prepared.copy()
            returned = self._function(argument_list, batch.bam_header, self._params)
            self._reordered_its_argument = values.is_reordered(prepared, argument_list)
            return returned, None
        worker_copy = _deep_copy(batch.data)
        # The function gets its own dict of the same arrays. `worker_copy` then shows any change
        # within an array, but no key that the function adds or replaces.
        argument = dict(worker_copy) if isinstance(worker_copy, dict) else worker_copy
        return self._function(argument, batch.bam_header, self._params), worker_copy

    def _convert_tile(self, returned: object, batch: Batch[BatchData]) -> BatchResults:
        """Check that the function returned an array of numbers, and crop it to the tile."""
        import numpy as np

        returned = values.normalise_batch(returned)
        array = np.asarray(returned)
        is_masked = np.ma.is_masked(returned)
        if array.dtype.kind not in "biufc" or is_masked:
            description = "masked values" if is_masked else type(returned).__name__
            raise UnsupportedError(
                f"{description} for a tile. The worker must return an array of numbers"
            )
        return engine.make_tile_result(array, batch, allow_nan=self._allow_nan)

    def _convert_results(
        self, returned: object, batch: Batch[BatchData], worker_copy: BatchData | None
    ) -> BatchResults:
        """Check the number and order of a batch's results, and convert them to text or a table."""
        form = forms.form_of(
            returned, batch.count, is_counted=self._is_counted, explodes=self._explodes
        )
        has_kept = batch.kept is not None
        # --keep-columns, --batch-budget and --files pair each result with the record at the same
        # place in the batch.
        pairs_by_place = has_kept or batch.lengths is not None or self._returns_files
        self._check_count(form, batch)
        warnings = []
        if isinstance(form, ByColumn):
            warnings = row_order.check(
                form, batch.data, is_counted=self._is_counted, needs_order=pairs_by_place
            )
        order_matters = pairs_by_place and self._is_counted and batch.count > 1
        if order_matters and self._may_be_reordered(form, batch, worker_copy):
            return self._recompute_one_by_one(batch)
        if self._returns_files:
            from gpushard.runner.workers.results import returned_files

            return returned_files.to_table(form, batch, self._source)
        record_of_row: Sequence[int] = range(batch.count)
        row_counts = None
        if self._explodes:
            warnings += explode.warnings(form)
            form, row_counts = explode.exploded(form)
            record_of_row = [record for record, rows in enumerate(row_counts) for _ in range(rows)]
        elif self._uses_single_records:
            record_of_row = [0] * form.count
        if isinstance(form, ByRecord) and not has_kept:
            text = lines.plain_text(form.results)
            if text is not None:
                return TextResults(text, form.count, row_counts)
            # The results are not plain lines. They may be tuples that repeat their input lines.
            if isinstance(batch.data, list) and batch.count:
                inputs = [batch.data[record] for record in record_of_row]
                form = ByRecord(lines.split_echoed_records(form.results, inputs))
        results = self._convert_to_table(form, batch, record_of_row, worker_copy)
        return replace(results, warnings=warnings, row_counts=row_counts)

    def _may_be_reordered(
        self, form: Form, batch: Batch[BatchData], worker_copy: BatchData | None
    ) -> bool:
        """Return whether the rows look reordered, or the function reordered its batch in place."""
        if row_order.is_in_doubt(form, batch.data):
            return True
        if worker_copy is None:
            return self._reordered_its_argument
        return values.is_reordered(batch.data, worker_copy)

    def _recompute_one_by_one(self, batch: Batch[BatchData]) -> SeveralResults:
        """Compute a batch again with one record per call, so that the rows' order is certain."""
        parts = list(batch.parts(1))
        if len(parts) < batch.count:  # A group of --group-by cannot be cut.
            raise UnsupportedError(
                "rows that seem to be in a different order from the group's records, so "
                "--keep-columns cannot match them to the records. Put the rows in order, and call "
                "reset_index(drop=True)"
            )
        first, *others = (self.compute(part, 1) for part in parts)
        if isinstance(first, TextResults):  # Only a table can carry the warning.
            first = first.as_table()
        assert isinstance(first, TableResults)
        first = replace(first, warnings=[*first.warnings, _RECOMPUTED_WARNING])
        return SeveralResults([first, *others])

    def _check_count(self, form: Form, batch: Batch[BatchData]) -> None:
        """Raise if the results cannot be matched to the batch's records as the flags require."""
        if self._uses_single_records and batch.count > 1:
            raise UsageError(
                "With this --expect, a group may give any number of results, so --keep-columns "
                "could match them to the wrong records. Use --expect rows. Alternatively, return a "
                "list for each record and use --explode."
            )
        if not self._is_counted or form.count == batch.count:
            return
        if self._explodes:
            advice = "With --explode, the worker must return one list for each record"
        elif self._returns_files:
            advice = "With --files, return {} for a record that has no file"
        else:
            advice = (
                "If a record can have several results or none, return a list of results for each "
                "record and use --explode"
            )
            if batch.kept is None:
                advice += ". To turn off this check, use --expect nonempty or --expect any"
        raise AttemptError(
            f"the worker gave {count(form.count, 'result')} for a batch of "
            f"{count(batch.count, 'record')}, from {batch.locate(0)}. {advice}"
        )

    def _convert_to_table(
        self,
        form: Form,
        batch: Batch[BatchData],
        record_of_row: Sequence[int],
        worker_copy: BatchData | None,
    ) -> TableResults:
        """Convert results to an Arrow table, and put any kept columns in front.

        `record_of_row` has the index of the record that each row of the results belongs to.
        """
        from gpushard.formats import arrow, result_rows, result_tables
        from gpushard.interfaces import kept_columns
        from gpushard.runner.workers.results.to_arrow import to_arrow

        converted = to_arrow(form, _originals(batch, worker_copy))
        if converted.first_nan is not None and not self._allow_nan:
            raise engine.nan_error(batch, _record_for(converted.first_nan, record_of_row))
        table = converted.table
        kept = batch.kept
        if result_rows.is_row_table(table):
            assert isinstance(form, ByRecord)
            if kept is None:
                multiline_location = self._locate_multiline_result(form, batch, record_of_row)
                return TableResults(table, _classify_rows(form.results), multiline_location)
            table = result_rows.as_columns(table)
        if kept is not None and (self._explodes or self._uses_single_records):
            kept = arrow.take_rows(kept, record_of_row)
        table = kept_columns.prepend(kept, table)
        metadata: dict[bytes, bytes] = {}
        has_row_for_each_record = self._is_counted and not self._explodes
        if batch.originals is not None and has_row_for_each_record:
            metadata = batch.originals.schema.metadata or {}
        if self._reader.has_header or (converted.header and kept is None):
            metadata |= result_tables.HEADER_MARK
        return TableResults(table.replace_schema_metadata(metadata), TableForm.COLUMNS)

    def _locate_multiline_result(
        self, form: ByRecord, batch: Batch[BatchData], record_of_row: Sequence[int]
    ) -> str:
        """Return the location of the first record whose result has several lines.

        In a text output, that result would look like several results. Return "" if there is no such
        record, or if results are not counted.
        """
        if not self._is_counted:
            return ""
        row = lines.find_multiline_result(form.results, self._source)
        if row is None:
            return ""
        return batch.locate(_record_for(row, record_of_row))


def _originals(batch: Batch[Any], worker_copy: Any) -> Originals | None:
    """Return the batch's input columns, or None if the batch does not consist of columns."""
    from gpushard.runner.workers.results.unchanged import Originals

    if isinstance(batch.data, dict):
        return Originals(batch.data, batch.originals, worker_copy or {})
    if batch.originals is None:
        return None
    # The input is one unnamed array. Give it the name that an unnamed returned array gets, so that
    # the two can be matched.
    name = forms.LONE_COLUMN
    worker_copies = {} if worker_copy is None else {name: worker_copy}
    return Originals({name: batch.data}, batch.originals.rename_columns([name]), worker_copies)


def _classify_rows(results: Sequence[object]) -> TableForm:
    """Classify unnamed results as NULLS (all None), LINES (all text or bytes) or ROWS."""
    types = {type(result) for result in results if result is not None}
    if not types:
        return TableForm.NULLS
    return TableForm.LINES if types <= {str, bytes} else TableForm.ROWS


def _record_for(row: int, record_of_row: Sequence[int]) -> int:
    """Return the index of the record that a row belongs to.

    If results are not counted, there may be more rows than records. The extra rows are assigned
    to the last record.
    """
    if not record_of_row:
        return 0
    return record_of_row[min(row, len(record_of_row) - 1)]


def _deep_copy(data: Any) -> Any:
    """Copy a batch's data at every depth.

    The user's function may modify its batch and then fail. The retry needs the unmodified records.
    """
    if isinstance(data, dict):
        return {name: _deep_copy(column) for name, column in data.items()}
    if isinstance(data, list):
        is_flat = set(map(type, data)) <= _IMMUTABLE_TYPES
    elif data.dtype.kind == "O":
        is_flat = set(map(type, data.flat)) <= _IMMUTABLE_TYPES
    else:
        is_flat = not data.dtype.hasobject
    if is_flat:
        return data.copy()
    return pickle.loads(pickle.dumps(data))  # This is many times faster than copy.deepcopy.
