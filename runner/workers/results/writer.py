"""Write a loaded worker's results to the shard's result file."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gpushard.base import AttemptError, storage, storage_errors
from gpushard.interfaces.engine import BatchResults, SeveralResults, TableResults, TextResults
from gpushard.job import ResultKind
from gpushard.job.result_details import ArrowDetails, ResultDetails, TableForm, TileResultDetails

if TYPE_CHECKING:
    from gpushard.formats.result_tables import TableWriter


class ResultWriter:
    """The result is a text while every batch gives plain lines, and otherwise it is Arrow.

    A shard that gives nothing, not even a schema, has an empty text.
    """

    def __init__(self, path: Path) -> None:
        self.count = 0
        self.kind = ResultKind.TEXT
        self.details = ResultDetails()
        self._path = path
        self._text: BinaryIO | None = None
        self._tables: TableWriter | None = None
        self._form = TableForm.NULLS
        self._several_lines = ""
        self._warnings: dict[str, None] = {}

    def write(self, results: BatchResults) -> None:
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
                from gpushard.formats import npy

                npy.save(self._path, results.array)
                self.kind = ResultKind.TILE
                self.details = TileResultDetails(tuple(results.scale), results.has_exact_core)
        self.count += results.rows

    def close(self) -> None:
        with storage_errors(self._path.parent):
            if self._tables:
                self._tables.close()
                self.kind = ResultKind.ARROW
                self.details = ArrowDetails(self._form, self._several_lines, tuple(self._warnings))
            elif self._text:
                self._text.close()
            else:
                self._path.touch()

    def _write_text(self, results: TextResults) -> None:
        if not results.rows:
            return
        self._join_form(TableForm.LINES)
        if self._tables:
            self._write_lines_as_tables(iter([results.data]))
        else:
            self._text = self._text or open(self._path, "xb")  # noqa: SIM115
            self._text.write(results.data)

    def _write_table(self, results: TableResults) -> None:
        if results.rows or not self.count:
            self._join_form(results.form)
            self._opened_tables().write(results.table)
        self._several_lines = self._several_lines or results.several_lines
        self._warnings |= dict.fromkeys(results.warnings)

    def _join_form(self, form: TableForm) -> None:
        """The form of results that have no rows stands only until some have."""
        joined = self._form.joined(form) if self.count else form
        if joined is None:
            raise AttemptError(
                "the worker gave arrays or dicts for one batch, and lines, values or tuples for "
                "another; it must return the same form for each"
            )
        self._form = joined

    def _opened_tables(self) -> "TableWriter":
        """Begin the Arrow file, with any lines that have been written so far."""
        from gpushard.formats.result_tables import TableWriter

        if self._tables:
            return self._tables
        with storage.drafting(self._path.parent) as earlier:
            if self._text:
                self._text.close()
                self._path.rename(earlier)
            self._tables = TableWriter(self._path)
            if self._text:
                self._write_lines_as_tables(storage.chunks(earlier))
        return self._tables

    def _write_lines_as_tables(self, chunks: Iterator[bytes]) -> None:
        from gpushard.formats import result_rows

        assert self._tables
        for lines in result_rows.split_lines(chunks):
            self._tables.write(result_rows.table_of(lines))
