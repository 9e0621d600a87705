"""Write a resident worker's results to the shard's result file, in the form that they have."""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gpushard.base import AttemptError, storage_errors
from gpushard.formats import cells
from gpushard.formats.cells import Types
from gpushard.interfaces.engine import ArrayResults, BatchResults, NoResults, TextResults
from gpushard.job import ResultKind
from gpushard.job.result_details import CellDetails, ResultDetails, TileResultDetails

if TYPE_CHECKING:
    from gpushard.runner.workers.array_writer import ArrayWriter


class ResultWriter:
    """The first result decides between lines and columns. A shard with none has an empty file."""

    def __init__(self, path: Path) -> None:
        self.count = 0
        self.kind = ResultKind.TEXT
        self._path = path
        self._text: BinaryIO | None = None
        self._columns: ArrayWriter | None = None
        self._types = Types()
        self._has_lines = False
        self._of_tile = ResultDetails()
        self._nones = 0  # that wait to be written in the form of the results that follow them

    @property
    def details(self) -> ResultDetails:
        """What the receipt must say of the result."""
        if self.kind != ResultKind.CELLS:
            return self._of_tile
        types = self._types.joined(cells.LINES) if self._has_lines else self._types
        return CellDetails(types.items, types.ragged)

    def write(self, results: BatchResults) -> None:
        if not results.count:
            return
        with storage_errors(self._path.parent):
            if isinstance(results, NoResults):
                self._nones += results.count
            elif isinstance(results, TextResults) and not self._columns:
                self._write_text(results)
            elif isinstance(results, ArrayResults) and not self._text:
                self._write_columns(results)
            elif isinstance(results, TextResults | ArrayResults):
                raise AttemptError("the worker gave arrays for one batch and lines for another")
            else:
                from gpushard.formats import npy

                npy.save(self._path, results.array)
                self.kind = ResultKind.TILE
                self._of_tile = TileResultDetails(tuple(results.scale), results.has_exact_core)
        self.count += results.count

    def close(self) -> None:
        with storage_errors(self._path.parent):
            if self._nones and self._columns:
                self._write_columns(None)
            elif self._nones:
                self._write_text(None)
            if writer := self._text or self._columns:
                writer.close()
            else:
                self._path.touch()

    def _write_text(self, results: TextResults | None) -> None:
        self._text = self._text or open(self._path, "xb")  # noqa: SIM115
        if self._nones or (results and results.types):
            self.kind = ResultKind.CELLS
        self._text.write(f"{cells.NO_ROW}\n".encode() * self._nones)
        self._nones = 0
        if results:
            self._text.write(results.data)
            self._types = self._types.joined(results.types or Types())
            self._has_lines = self._has_lines or not results.types

    def _write_columns(self, results: ArrayResults | None) -> None:
        from gpushard.runner.workers.array_writer import ArrayWriter

        self._columns = self._columns or ArrayWriter(self._path)
        nones, self._nones = self._nones, 0
        if nones:
            self._columns.write(ArrayResults({}, nones, as_table=True))
        if results:
            self._columns.write(results)
        self.kind = self._columns.kind
