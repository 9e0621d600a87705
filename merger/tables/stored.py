"""Read any result that is a table, whichever release or command stored it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpushard.base import UsageError
from gpushard.formats import arrow, call_tables, legacy_results, result_rows, result_tables
from gpushard.formats.arrays import SLAB_BYTES, row_bytes
from gpushard.formats.arrow import Schema, Table
from gpushard.formats.python_values import UnfitValueError
from gpushard.job import ResultKind
from gpushard.job.result_details import CellDetails, TableForm
from gpushard.merger.results import Result


@dataclass(frozen=True)
class StoredTables:
    """One result's tables, which can be read several times."""

    shard: int
    rows: int
    read: Callable[[], Iterator[Table]]
    described: Schema | None = None  # a file's own schema, which spares the survey a reading

    def mapped(self, convert: Callable[[Table], Table]) -> "StoredTables":
        return replace(self, read=lambda: map(convert, self.read()))


def all_opened(results: Sequence[Result], form: TableForm) -> list[StoredTables]:
    """Verify the results. If an earlier release began the job, give them all its form."""
    parts = [opened(result, form) for result in results]
    details = (result.receipt.details for result in results)
    cells = [one for one in details if isinstance(one, CellDetails) and not one.are_lines]
    if not (types := next((one.items for one in cells if one.items), None)):
        return parts
    like_cells = partial(legacy_results.like_cells, types=types)
    return [
        part.mapped(like_cells) if result.receipt.kind == ResultKind.ARROW else part
        for part, result in zip(parts, results, strict=True)
    ]


def opened(result: Result, form: TableForm) -> StoredTables:
    """Verify a result. `form` is that of all results together."""
    path, receipt = result.verified(), result.receipt
    read = partial(_tables, result, form)
    if result.format and result.format.table:
        schema = result.format.table().describe(path)[0]
        return StoredTables(receipt.shard, receipt.records_out, read, schema)
    return StoredTables(receipt.shard, receipt.records_out, read)


def _tables(result: Result, form: TableForm) -> Iterator[Table]:
    for table in _as_stored(result, form):
        holds_rows = result_rows.holds_rows(table)
        if holds_rows and form is TableForm.COLUMNS:  # every result in it is None
            yield arrow.table_of([], len(table))
        elif holds_rows or form in (TableForm.COLUMNS, TableForm.CALLS):
            yield table
        else:  # a batch without results has no say in the form
            assert not len(table)


def _as_stored(result: Result, form: TableForm) -> Iterator[Table]:
    kind, details = result.receipt.kind, result.receipt.details
    if kind in (ResultKind.ARROW, ResultKind.TABLE):
        return result_tables.read(result.path)
    if kind == ResultKind.ARRAYS:
        return legacy_results.run_tables(result.path)
    if isinstance(details, CellDetails):
        return legacy_results.cell_tables(result.chunks(), details.items, ragged=details.ragged)
    if kind == ResultKind.TEXT and form is TableForm.CALLS:
        return call_tables.of_text(result.chunks())
    if kind == ResultKind.TEXT:
        return map(result_rows.table_of, result_rows.split_lines(result.chunks()))
    assert result.format
    if result.format.table:
        return result.format.table().read(result.path, None, None)
    return _of_arrays(result)


def _of_arrays(result: Result) -> Iterator[Table]:
    """A dataset without axes is a constant, and no column."""
    assert result.format and result.format.arrays
    with result.format.arrays().opened(result.path) as found:
        arrays = {name: array for name, array in found.items() if array.shape}
        lengths = {array.shape[0] for array in arrays.values()}
        if len(lengths) > 1:
            raise UsageError(
                f"The datasets of shard {result.receipt.shard} differ in length, so they do not "
                "form a table. Merge them into a .h5 file instead."
            )
        step = max(1, SLAB_BYTES // (sum(map(row_bytes, arrays.values())) or 1))
        for start in range(0, max(lengths, default=0) or 1, step):
            try:
                columns = [
                    result_tables.array_column(name, array[start : start + step])
                    for name, array in arrays.items()
                ]
            except UnfitValueError as error:
                raise UsageError(
                    f"The results hold {error}, which a table cannot. Merge them into .h5."
                ) from None
            yield arrow.table_of(columns, 0)
