"""Read a tabular result as Arrow tables.

The result may be a loaded worker's Arrow streams or text, a command's Parquet or array file, or a
result in one of the formats that earlier releases of gpushard wrote.
"""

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
    """The tables of one result, which can be read several times."""

    shard: int
    row_count: int
    read: Callable[[], Iterator[Table]]
    #: If the result is a Parquet file, its schema. The survey can then skip reading the rows.
    file_schema: Schema | None = None

    def mapped(self, convert: Callable[[Table], Table]) -> "StoredTables":
        """Return a view that applies `convert` to each table as it is read."""
        return replace(self, read=lambda: map(convert, self.read()))


def open_all(results: Sequence[Result], form: TableForm) -> list[StoredTables]:
    """Verify and open the results, whose common form is `form`.

    If an earlier release stored some results as cells, the newer results are converted to match.
    """
    parts = [open_result(result, form) for result in results]
    item_types = _legacy_item_types(results)
    if not item_types:
        return parts
    like_cells = partial(legacy_results.convert_like_cells, types=item_types)
    return [
        part.mapped(like_cells) if result.receipt.kind == ResultKind.ARROW else part
        for part, result in zip(parts, results, strict=True)
    ]


def open_result(result: Result, form: TableForm) -> StoredTables:
    """Verify and open one result. `form` is the form of all results together."""
    path = result.verified_path()
    file_schema = None
    if result.format and result.format.table:
        file_schema, _ = result.format.table().describe(path)
    read = partial(_read_in_form, result, form)
    return StoredTables(result.receipt.shard, result.row_count, read, file_schema)


def _legacy_item_types(results: Sequence[Result]) -> Sequence[str] | None:
    """Return the item types of the first result whose rows are stored as cells, or else None."""
    for result in results:
        details = result.receipt.details
        if isinstance(details, CellDetails) and not details.are_lines and details.items:
            return details.items
    return None


def _read_in_form(result: Result, form: TableForm) -> Iterator[Table]:
    """Yield a result's tables, adapting the tables whose own form differs from `form`."""
    for table in _read_as_stored(result, form):
        is_row_table = result_rows.is_row_table(table)
        if is_row_table and form is TableForm.COLUMNS:
            # The worker returned None for every record of this batch.
            yield arrow.build_table([], len(table))
        elif is_row_table or form in (TableForm.COLUMNS, TableForm.CALLS):
            yield table
        else:
            # This table has named columns, although the results are lines or rows. That can happen
            # only if the table is empty, because empty tables are ignored when the form is chosen.
            assert not len(table)


def _read_as_stored(result: Result, form: TableForm) -> Iterator[Table]:
    kind = result.receipt.kind
    details = result.receipt.details
    if kind in (ResultKind.ARROW, ResultKind.TABLE):
        return result_tables.read(result.path)
    if kind == ResultKind.ARRAYS:
        return legacy_results.read_run_tables(result.path)
    if isinstance(details, CellDetails):
        return legacy_results.read_cell_tables(
            result.chunks(), details.items, ragged=details.ragged
        )
    if kind == ResultKind.TEXT and form is TableForm.CALLS:
        return call_tables.from_legacy_text(result.chunks())
    if kind == ResultKind.TEXT:
        return map(result_rows.build_row_table, result_rows.split_lines(result.chunks()))
    assert result.format
    if result.format.table:
        return result.format.table().read(result.path, None, None)
    return _read_array_file(result)


def _read_array_file(result: Result) -> Iterator[Table]:
    """Yield a command's arrays as tables. A dataset without axes is a constant, and is left out."""
    assert result.format and result.format.arrays
    with result.format.arrays().opened(result.path) as datasets:
        arrays = {name: array for name, array in datasets.items() if array.shape}
        lengths = {array.shape[0] for array in arrays.values()}
        if len(lengths) > 1:
            raise UsageError(
                f"The datasets of shard {result.receipt.shard} differ in length, so they do not "
                "form a table. Merge them into a .h5 file instead."
            )
        row_count = max(lengths, default=0)
        bytes_per_row = sum(map(row_bytes, arrays.values())) or 1
        rows_per_table = max(1, SLAB_BYTES // bytes_per_row)
        # Even a file without rows gives one table, which carries the columns' types.
        for start in range(0, max(row_count, 1), rows_per_table):
            try:
                columns = [
                    result_tables.build_array_column(name, array[start : start + rows_per_table])
                    for name, array in arrays.items()
                ]
            except UnfitValueError as error:
                raise UsageError(
                    f"The results contain {error}, which a table cannot hold. Merge them into a "
                    ".h5 file instead."
                ) from None
            yield arrow.build_table(columns, 0)
