"""Read records in the form that a user's Python code gets: lines, paths, arrays or columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpushard.base import UsageError
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns
from gpushard.interfaces.record_kinds import Rows
from gpushard.interfaces.source import Source
from gpushard.models.options import ColumnOptions

#: The kinds of NumPy dtype whose values Python's own types hold exactly.
_PLAIN_KINDS = "biufU"


@dataclass(frozen=True)
class RecordReader:
    """A reader of one dataset's records."""

    #: Takes the number of a shard and the size of a batch.
    batches: Callable[[int, int], Iterator[Batch[Any]]]
    #: The input as columns, or None if neither the flags nor the format need columns.
    columns: Columns | None

    @property
    def has_header(self) -> bool:
        """Whether the input's columns have names that a text output should repeat."""
        return self.columns is not None and self.columns.has_header


def open_reader(options: ColumnOptions, source: Source) -> RecordReader:
    """Return a reader of the columns that the options select."""
    columns = _open_columns(options, source)
    if columns is None:
        return RecordReader(source.batches, None)
    kept = columns.select(options.keep_columns, "--keep-columns")
    given = columns.select(options.columns, "--columns") or list(columns.descriptions)
    return RecordReader(partial(columns.array_batches, given=given, kept=kept), columns)


def records_of(batch: Batch[Any]) -> list[object]:
    """Return each record of a batch by itself. A row of columns becomes a dict."""
    if not isinstance(batch.data, dict):
        return _values_of(batch.data)
    rows = zip(*map(_values_of, batch.data.values()), strict=True)
    return [dict(zip(batch.data, row, strict=True)) for row in rows]


def _values_of(column: Any) -> list[object]:
    """Return the values of a list or an array. A single number or text gets Python's own type."""
    if not isinstance(column, Sequence) and column.ndim == 1 and column.dtype.kind in _PLAIN_KINDS:
        return list(column.tolist())
    return list(column)


def _open_columns(options: ColumnOptions, source: Source) -> Columns | None:
    """Return the input as columns, or None if neither the flags nor the format need columns."""
    if not (options.columns or options.keep_columns or source.is_columnar):
        return None
    columns = source.as_columns(allow_nan=True)
    if not columns:
        raise UsageError(
            "--columns and --keep-columns need an input that is a table, arrays or a folder. They "
            "cannot be used with --paired."
        )
    if options.columns and columns.are_only_kept:
        raise UsageError(
            "A worker gets this input as paths or as whole files, so --columns does not apply. To "
            f"put their names in the output, use --keep-columns {next(iter(columns.descriptions))}."
        )
    if not options.columns and isinstance(source, Rows):
        raise UsageError(
            "With this input, --keep-columns needs --columns too, because the worker then gets "
            "columns instead of lines. To give the worker every column, use --columns 1-."
        )
    return columns
