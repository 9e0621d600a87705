"""The engine for a Python worker: give it a batch, and take what it returns as results."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpushard.base import AttemptError, Error, UsageError
from gpushard.base.console import count
from gpushard.interfaces import engine
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.engine import (
    BatchResults,
    Engine,
    SeveralResults,
    TableResults,
    TextResults,
)
from gpushard.interfaces.record_kinds import Files, Rows, Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.options import ColumnOptions
from gpushard.runner.workers.guest import values
from gpushard.runner.workers.guest.values import UnsupportedError
from gpushard.runner.workers.python.interpreter import Guest
from gpushard.runner.workers.python.naming import Naming
from gpushard.runner.workers.python.options import PythonOptions
from gpushard.runner.workers.results import explode, forms, lines, row_order
from gpushard.runner.workers.results.forms import ByColumn, ByRecord, Form

if TYPE_CHECKING:
    from gpushard.runner.workers.results.unchanged import Originals

_COLUMN_BATCH = 4096  # a row of numbers is small, and each call has its cost
_SINGLY = (
    "The results are not counted, so for --keep-columns the worker gets one record at a time. For "
    "whole batches, say --expect rows; or return a list for each record, and say --explode."
)
_DOUBT = (
    "some batches' rows seemed not to be in the order of their records, so for --keep-columns they "
    "were computed again, one record at a time. For whole batches, return the rows in order, and "
    "with no index of their own."
)
_IMMUTABLE = values.SCALARS | {type(Path())}


class PythonEngine(Engine):
    def __init__(
        self, worker: WorkerSpec, function: Callable[[Any], Any] | Guest, source: Source
    ) -> None:
        self._function = function
        self._source = source
        self._name = worker.options(PythonOptions).python
        self._explodes = worker.options(PythonOptions).explode
        self._is_counted = self._explodes or worker.common.expect in (None, "rows")
        self._allow_nan = worker.common.allow_nan
        if self._explodes and isinstance(source, Tiles):
            raise UsageError("--explode makes rows, so it is not for a job that is cut into tiles.")
        self._naming = Naming()
        self._read: Callable[[int, int], Iterator[Batch[Any]]] = source.batches
        self._columns = _columns(worker, source)
        # Only a batch of one record shows whose results they are, if they are not counted.
        is_kept = bool(worker.options(ColumnOptions).keep_columns)
        self._goes_singly = is_kept and not self._is_counted
        if self._goes_singly:
            self.note = _SINGLY
        if columns := self._columns:
            options = worker.options(ColumnOptions)
            kept = columns.select(options.keep_columns, "--keep-columns")
            given = columns.select(options.columns, "--columns") or list(columns.shown)
            self._read = partial(columns.typed, given=given, kept=kept)
            if not isinstance(source, Files):
                self.default_batch_size = _COLUMN_BATCH

    def batches(self, index: int, size: int) -> Iterator[Batch[Any]]:
        batches = self._read(index, size)
        if self._goes_singly:
            batches = (part for batch in batches for part in batch.parts(1))
        if isinstance(self._function, Guest):
            return self._function.expecting(batches, size)
        return batches

    def compute(self, batch: Batch[Any], size: int) -> BatchResults:
        """Results are taken at once, as the function may reuse their buffer in its next call."""
        try:
            handed = None
            if isinstance(self._function, Guest):
                returned = self._function.call(batch)
            else:
                handed = _copy(batch.data)
                returned = self._function(dict(handed) if isinstance(handed, dict) else handed)
            if batch.fit:
                return self._tile(returned, batch)
            return self._results(returned, batch, handed)
        except UnsupportedError as error:
            # This is not an AttemptError, which --skip-bad would take for the fault of a record.
            raise Error(f"{self._name} returned {error}") from None

    def names_records(self, batch: Batch[Any], results: BatchResults) -> bool:
        """Exploded rows never lined up with the records, so there is nothing to number."""
        return self._explodes or self._naming.seen(batch, results)

    def _tile(self, returned: Any, batch: Batch[Any]) -> BatchResults:
        import numpy as np

        returned = values.known_batch(returned)
        array = np.asarray(returned)
        if array.dtype.kind not in "biufc" or np.ma.is_masked(returned):
            what = "masked values" if np.ma.is_masked(returned) else type(returned).__name__
            raise UnsupportedError(f"{what} for a tile. It must return an array of numbers")
        return engine.take_tile(array, batch, self._allow_nan)

    def _results(self, returned: Any, batch: Batch[Any], handed: Any) -> BatchResults:
        """`handed` is the copy of the batch's data that the function got; None for a guest."""
        form = forms.form_of(
            returned, batch.count, is_counted=self._is_counted, explodes=self._explodes
        )
        has_kept = batch.kept is not None
        self._check_count(form, batch)
        warnings = []
        if isinstance(form, ByColumn):
            warnings = row_order.check(
                form, batch.data, is_counted=self._is_counted, has_kept=has_kept
            )
        is_matched = has_kept and self._is_counted and batch.count > 1
        if is_matched and (
            row_order.is_in_doubt(form, batch.data) or self._reordered_in_place(batch, handed)
        ):
            return self._singly(batch)
        owners: Sequence[int] = range(batch.count)  # the record that each row belongs to
        if self._explodes:
            warnings += explode.warnings(form)
            form, counts = explode.exploded(form)
            owners = [record for record, rows in enumerate(counts) for _ in range(rows)]
        elif self._goes_singly:
            owners = [0] * _count(form)
        if isinstance(form, ByRecord) and not has_kept:
            if (text := lines.plain_text(form.results)) is not None:
                return TextResults(text, len(form.results))
            if isinstance(batch.data, list) and batch.count:
                records = [batch.data[owner] for owner in owners]
                form = ByRecord(lines.with_own_cells(form.results, records))
        return replace(self._table(form, batch, owners, handed), warnings=warnings)

    def _reordered_in_place(self, batch: Batch[Any], handed: Any) -> bool:
        if isinstance(self._function, Guest):
            return self._function.reordered_its_batch
        return values.is_reordered(batch.data, handed)

    def _singly(self, batch: Batch[Any]) -> SeveralResults:
        """Compute a batch again, a record at a time, as its rows may not be in their order."""
        parts = list(batch.parts(1))
        if len(parts) < batch.count:
            raise UnsupportedError(
                "rows that seem not to be in the order of a group's records, so --keep-columns "
                "cannot stand beside them. Put them in order, and call reset_index(drop=True)"
            )
        first, *others = (self.compute(part, 1) for part in parts)
        assert isinstance(first, TableResults)
        return SeveralResults([replace(first, warnings=[*first.warnings, _DOUBT]), *others])

    def _check_count(self, form: Form, batch: Batch[Any]) -> None:
        found = _count(form)
        if self._goes_singly and batch.count > 1:
            raise UsageError(
                "A group's results are not counted, so --keep-columns could put them beside the "
                "wrong records. Say --expect rows; or return a list for each record, and say "
                "--explode."
            )
        if not self._is_counted or found == batch.count:
            return
        if self._explodes:
            advice = "With --explode it must give one list for each record"
        else:
            advice = "If a record has several results or none, return a list of them for each "
            advice += "record, and say --explode"
            if batch.kept is None:
                advice += ". To have the results not counted, say --expect nonempty or any"
        raise AttemptError(
            f"the worker gave {count(found, 'result')} for a batch of "
            f"{count(batch.count, 'record')}, from {batch.locate(0)}. {advice}"
        )

    def _table(
        self, form: Form, batch: Batch[Any], owners: Sequence[int], handed: Any
    ) -> TableResults:
        from gpushard.formats import arrow, result_rows, result_tables
        from gpushard.interfaces import kept_columns
        from gpushard.runner.workers.results.to_arrow import to_arrow

        converted = to_arrow(form, self._originals(batch, handed))
        if converted.first_nan is not None and not self._allow_nan:
            raise engine.nan_error(batch, _owner(owners, converted.first_nan))
        table, kept = converted.table, batch.kept
        if result_rows.holds_rows(table):
            assert isinstance(form, ByRecord)
            if kept is None:
                several_lines = self._several_lines(form, batch, owners)
                return TableResults(table, _row_form(form.results), several_lines)
            table = result_rows.as_columns(table)
        if kept is not None and (self._explodes or self._goes_singly):
            kept = arrow.taken_rows(kept, owners)
        table = kept_columns.joined(kept, table)
        metadata: dict[bytes, bytes] = {}
        if batch.originals is not None and not self._explodes and self._is_counted:
            metadata = batch.originals.schema.metadata or {}
        if (converted.header and kept is None) or (self._columns and self._columns.has_header):
            metadata |= result_tables.HEADER_MARK
        return TableResults(table.replace_schema_metadata(metadata), TableForm.COLUMNS)

    def _several_lines(self, form: ByRecord, batch: Batch[Any], owners: Sequence[int]) -> str:
        """Return the place of a result that a text output could not hold as one record."""
        if not self._is_counted:
            return ""
        row = lines.first_of_several_lines(form.results, self._source)
        return "" if row is None else batch.locate(_owner(owners, row))

    def _originals(self, batch: Batch[Any], handed: Any) -> "Originals | None":
        from gpushard.runner.workers.results.unchanged import Originals

        if isinstance(batch.data, dict):
            return Originals(batch.data, batch.originals, handed or {})
        if batch.originals is None:
            return None
        read = batch.originals.rename_columns([forms.LONE_COLUMN])
        handed = {} if handed is None else {forms.LONE_COLUMN: handed}
        return Originals({forms.LONE_COLUMN: batch.data}, read, handed)


def _columns(worker: WorkerSpec, source: Source) -> Columns | None:
    """Return None if the worker is to get the records as they are, and nothing is kept."""
    options = worker.options(ColumnOptions)
    if not (options.columns or options.keep_columns or source.is_columnar):
        return None
    if isinstance(source, Files) and options.columns:
        raise UsageError(
            "A worker gets a folder's files as paths, so --columns does not apply. For their names "
            "in the output, say --keep-columns path."
        )
    if not (columns := source.as_columns(allow_nan=True)):
        raise UsageError(
            "--columns and --keep-columns need an input that is a table, arrays or a folder, "
            "and are not for --paired."
        )
    if not options.columns and isinstance(source, Rows):
        raise UsageError(
            "--keep-columns needs --columns here, to say which the worker gets in place of the "
            "lines. For all of them, say --columns 1-."
        )
    return columns


def _count(form: Form) -> int:
    return form.count if isinstance(form, ByColumn) else len(form.results)


def _row_form(results: Sequence[Any]) -> TableForm:
    types = {type(result) for result in results if result is not None}
    if not types:
        return TableForm.NULLS
    return TableForm.LINES if types <= {str, bytes} else TableForm.ROWS


def _owner(owners: Sequence[int], row: int) -> int:
    """Results that are not counted may outnumber the records."""
    return owners[min(row, len(owners) - 1)] if owners else 0


def _copy(data: Any) -> Any:
    """The function may change its batch at any depth, then fail, and be called again."""
    if isinstance(data, dict):
        return {name: _copy(column) for name, column in data.items()}
    if isinstance(data, list):
        is_flat = set(map(type, data)) <= _IMMUTABLE
    elif data.dtype.kind == "O":
        is_flat = set(map(type, data.flat)) <= _IMMUTABLE
    else:
        is_flat = not data.dtype.hasobject
    # Pickling is many times faster than copy.deepcopy.
    return data.copy() if is_flat else pickle.loads(pickle.dumps(data))
