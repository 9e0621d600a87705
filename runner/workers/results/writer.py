"""Write a loaded worker's results to the shard's result file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gpushard.base import AttemptError, storage, storage_errors
from gpushard.interfaces.engine import (
    BatchResults,
    SeveralResults,
    TableResults,
    TextResults,
    TileResult,
)
from gpushard.job import ResultKind
from gpushard.job.result_details import ArrowDetails, ResultDetails, TableForm, TileResultDetails

if TYPE_CHECKING:
    from gpushard.formats.result_tables import TableWriter


class ResultWriter:
    """The writer of one shard's result.

    The result is a text file if every batch gives plain lines. The first batch that gives a
    table turns the result into an Arrow file. A tile is stored as .npy. If a shard gives nothing,
    not even a schema, its result is an empty text file.

    Attributes:
        count: The number of results written so far.
        kind: The kind of the result file. It is final only after `close`.
        details: The details for the receipt. They are final only after `close`.
    """

    def __init__(self, path: Path) -> None:
        self.count = 0
        self.kind = ResultKind.TEXT
        self.details = ResultDetails()
        self._path = path
        self._text_file: BinaryIO | None = None
        self._table_writer: TableWriter | None = None
        self._form = TableForm.NULLS
        self._multiline_location = ""  # Where the first result with several lines came from.
        self._warnings: dict[str, None] = {}  # An ordered set.

    def write(self, results: BatchResults) -> None:
        """Append the results of one batch."""
        if isinstance(results, SeveralResults):
            for part in results.parts:
                self.write(part)
            return
        with storage_errors(self._path.parent):
            if isinstance(results, TextResults):
                self._write_text(results)
            elif isinstance(results, TableResults):
                self._write_table(results)
            else:
                self._write_tile(results)
        self.count += results.rows

    def close(self) -> None:
        """Finish the file, or create an empty one if nothing was written."""
        with storage_errors(self._path.parent):
            if self._table_writer:
                self._table_writer.close()
                self.kind = ResultKind.ARROW
                self.details = ArrowDetails(
                    self._form, self._multiline_location, tuple(self._warnings)
                )
            elif self._text_file:
                self._text_file.close()
            else:
                self._path.touch()

    def _write_text(self, results: TextResults) -> None:
        if not results.rows:
            return
        self._update_form(TableForm.LINES)
        if self._table_writer:
            self._write_lines_as_tables(iter([results.data]))
            return
        if self._text_file is None:
            self._text_file = open(self._path, "xb")  # noqa: SIM115
        self._text_file.write(results.data)

    def _write_table(self, results: TableResults) -> None:
        # A table without rows is written only at the start, where it supplies the schema.
        if results.rows or not self.count:
            self._update_form(results.form)
            self._open_table_writer().write(results.table)
        self._multiline_location = self._multiline_location or results.several_lines
        self._warnings |= dict.fromkeys(results.warnings)

    def _write_tile(self, result: TileResult) -> None:
        from gpushard.formats import npy

        npy.save(self._path, result.array)
        self.kind = ResultKind.TILE
        self.details = TileResultDetails(tuple(result.scale), result.has_exact_core)

    def _update_form(self, form: TableForm) -> None:
        """Combine a batch's form with the form so far. Earlier batches without rows are ignored."""
        combined = self._form.joined(form) if self.count else form
        if combined is None:
            raise AttemptError(
                "the worker gave arrays or dicts for one batch, and lines, values or tuples for "
                "another. It must return the same form for every batch"
            )
        self._form = combined

    def _open_table_writer(self) -> TableWriter:
        """Return the Arrow writer. The first call converts any lines that were already written."""
        from gpushard.formats.result_tables import TableWriter

        if self._table_writer:
            return self._table_writer
        with storage.drafting(self._path.parent) as earlier_lines:
            if self._text_file:
                self._text_file.close()
                self._path.rename(earlier_lines)
            self._table_writer = TableWriter(self._path)
            if self._text_file:
                self._write_lines_as_tables(storage.chunks(earlier_lines))
        return self._table_writer

    def _write_lines_as_tables(self, chunks: Iterator[bytes]) -> None:
        from gpushard.formats import result_rows

        assert self._table_writer
        for lines in result_rows.split_lines(chunks):
            self._table_writer.write(result_rows.build_row_table(lines))
