"""Append batches of columns to a result file.

Plain arrays go into HDF5, as formats/result_arrays.py describes. Once a batch has something that
does not fit there, such as a null, the whole result becomes a table, as in formats/result_tables.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpushard.base import AttemptError, storage
from gpushard.formats.arrays import describe
from gpushard.interfaces.engine import ArrayResults
from gpushard.job import ResultKind

if TYPE_CHECKING:
    from gpushard.formats.result_arrays import RunsWriter
    from gpushard.formats.result_tables import TableWriter


class ArrayWriter:
    def __init__(self, path: Path) -> None:
        self.kind = ResultKind.ARRAYS
        self._path = path
        self._arrays: RunsWriter | None = None
        self._table: TableWriter | None = None
        self._layout: dict[str, str] = {}

    def write(self, results: ArrayResults) -> None:
        plain = not results.as_table and all(map(_is_plain, results.columns.values()))
        if plain and not self._table and self._fits(results):
            from gpushard.formats.result_arrays import RunsWriter

            self._arrays = self._arrays or RunsWriter(self._path, results.header, results.inferred)
            self._arrays.write(results.columns)
        else:
            self._write_table(results)

    def close(self) -> None:
        if writer := self._table or self._arrays:
            writer.close()

    def _fits(self, results: ArrayResults) -> bool:
        layout = {name: describe(array) for name, array in results.columns.items()}
        self._layout = self._layout or layout
        if layout != self._layout and not (
            results.inferred and layout.keys() == self._layout.keys()
        ):
            raise AttemptError(
                f"the worker gave {self._layout} for one batch and {layout} for another; "
                "names, types and shapes must stay the same"
            )
        return layout == self._layout

    def _write_table(self, results: ArrayResults) -> None:
        from gpushard.formats import arrow

        try:
            if not self._table:
                self.kind = ResultKind.TABLE
                self._convert()
            assert self._table
            table = arrow.table_of(results.columns, results.count)
        except arrow.ERRORS as error:
            raise AttemptError(f"the results cannot be kept as a table: {error}") from None
        self._table.write(table, header=results.header)

    def _convert(self) -> None:
        """Begin a table, with the rows that have been written so far."""
        from gpushard.formats import result_tables

        with storage.drafting(self._path.parent) as earlier:
            arrays, self._arrays = self._arrays, None
            if arrays:
                arrays.close()
                self._path.rename(earlier)
            self._table = result_tables.TableWriter(self._path)
            for table in result_tables.of_arrays(earlier, None) if arrays else ():
                self._table.write(table, header=result_tables.wants_header(table.schema))


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind not in "Mm"
