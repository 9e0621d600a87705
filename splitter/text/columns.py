"""The cells of a CSV or TSV table as typed columns, for a model or a Python worker."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import Array, DataType, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.text import MISSING_VALUES
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups, NamedArrays
from gpushard.interfaces.record_kinds import first_rows
from gpushard.splitter.text import cell_types
from gpushard.splitter.text.cells import CellReader
from gpushard.splitter.text.reader import PROBED_ROWS, TextReader

#: The characters into which the `surrogateescape` error handler turns bytes that are not UTF-8.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
#: A plain number with a decimal comma, such as -3,14.
_DECIMAL_COMMA = re.compile(r" *-?\d+,\d+ *")
#: Any number with a decimal comma, such as ,5 or 1,5e-3. The groups are the parts around the comma.
_AROUND_DECIMAL_COMMA = r"^([-+ \d]*),([-+ \deE]*)$"


class TableColumns(Columns):
    """The columns of a CSV or TSV table. Their types are inferred from the first rows of shards."""

    stackable = True

    def __init__(self, source: TextReader, *, allow_nan: bool) -> None:
        self._source = source
        self._allow_nan = allow_nan
        self.first_shard, first_batch = first_rows(source, PROBED_ROWS)
        layout = source.layout(self.first_shard)
        if layout.framing.marker:
            raise UsageError(f"{source.plan.paths[0]} holds sequences, which have no columns.")
        titles = list(layout.names)
        if not titles:
            column_count = max(1, len(layout.cells(first_batch.data[0])))
            titles = [""] * column_count
        if any(_UNDECODED_BYTE.search(title) for title in titles):
            raise InputError(
                f"{source.plan.paths[0]}: the header is not UTF-8. Convert the file, for example "
                "with `iconv -f WINDOWS-1252 -t UTF-8`."
            )
        self.descriptions = {name: name for name in _unique_names(titles)}
        self.has_header = layout.has_header
        self._cell_reader = CellReader(source, list(self.descriptions))
        self._has_semicolons = layout.delimiter == ";"
        first_cells = (cell for row in first_batch.data for cell in layout.cells(row))
        self._has_decimal_commas = self._has_semicolons and any(
            map(_DECIMAL_COMMA.fullmatch, first_cells)
        )
        self._type_cache: dict[str, DataType] = {}

    def array_batches(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        def to_arrays(batch: Batch[Table]) -> Batch[NamedArrays]:
            data = {name: self._worker_array(batch, name, index) for name in given}
            kept_columns = [self._kept_column(batch, name, index) for name in kept]
            return batch.with_data(data, kept=_kept_table(kept, kept_columns))

        # pyarrow can parse floats directly, unless their text must be kept or has decimal commas.
        floats = {name for name in given if self._type(name) == pa.float64()} - set(kept)
        if self._has_decimal_commas:
            floats = set()
        names = list(dict.fromkeys([*given, *kept]))
        tables = self._cell_reader.tables(index, names, size, floats=floats, whole_groups=True)
        return self._source.converted(tables, to_arrays)

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[np.dtype], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        """Yield batches for a model. The kept columns stay text, exactly as they were written."""

        def to_features(batch: Batch[Table]) -> Batch[Features]:
            data = {
                position: self._feature_array(batch, group, dtype, index)
                for position, (group, dtype) in enumerate(zip(groups, dtypes, strict=True))
            }
            kept_columns = [
                arrow.text_if_valid(arrow.combine_chunks(batch.data[name])) for name in kept
            ]
            return batch.with_data(data, kept=_kept_table(kept, kept_columns))

        feature_names = [name for group in groups for name in group]
        names = list(dict.fromkeys([*feature_names, *kept]))
        tables = self._cell_reader.tables(index, names, size, whole_groups=False)
        for batch in self._source.converted(tables, to_features):
            yield from batch.parts(size)

    def _worker_array(self, batch: Batch[Table], name: str, index: int) -> NumpyArray:
        """Return a column as the array that a Python worker gets."""
        column = arrow.combine_chunks(batch.data[name])
        data_type = self._type(name)
        if column.type != pa.float64():  # Otherwise, pyarrow has already parsed the column.
            cells = self._cells(batch, name, index)
            column = cell_types.parse(name, cells, data_type, batch.locate)
        if arrow.is_text(column.type) and not arrow.is_text(data_type):
            raise cell_types.not_a_number_error(name, column, batch.locate)
        array = arrow.to_numpy(column)
        if array.dtype.kind == "f" and (abs(array) >= cell_types.MAX_EXACT_INTEGER).any():
            cell_types.check_not_rounded(name, self._cells(batch, name, index), batch.locate)
        return array

    def _kept_column(self, batch: Batch[Table], name: str, index: int) -> Array:
        cells = self._cells(batch, name, index)
        return cell_types.parse_losslessly(cells, self._type(name), batch.locate)

    def _cells(self, batch: Batch[Table], name: str, index: int) -> Array:
        """Return a column's cells. In a numeric column, decimal commas become points."""
        cells = arrow.combine_chunks(batch.data[name])
        if arrow.is_text(self._type(name)):
            return cells
        return self._with_decimal_points(cells, 1, batch, index)

    def _feature_array(
        self, batch: Batch[Table], group: Sequence[str], dtype: np.dtype, index: int
    ) -> NumpyArray:
        """Return a group of columns as one array with a row for each record, for a model."""
        chunks = [chunk for name in group for chunk in batch.data[name].chunks]
        # The chunks hold the cells column by column. Reorder the cells to go row by row.
        positions = np.arange(batch.count * len(group)).reshape(len(group), batch.count)
        cells = arrow.take_values(pa.concat_arrays(chunks), positions.T.ravel())
        if dtype.kind == "O":
            return arrow.to_numpy(cells).reshape(batch.count, -1)
        values = self._parse_floats(cells, group, batch, index)
        if dtype.kind in "iu" and np.abs(values).max() >= cell_types.MAX_EXACT_INTEGER:
            values = _parse_large_integers(cells, dtype, batch)
        return values.reshape(batch.count, -1)

    @cached_property
    def _probed_cells(self) -> dict[str, Sequence[str]]:
        """Some cells of each column, from the rows that have the right number of cells."""
        layout = self._source.layout(self.first_shard)
        rows = (layout.cells(row) for batch in self._source.probe_rows() for row in batch.data)
        complete_rows = [row for row in rows if len(row) == len(self.descriptions)]
        columns = zip(*complete_rows, strict=True)
        return dict(zip(self.descriptions, columns, strict=False))

    def _type(self, name: str) -> DataType:
        """Return a column's inferred type, or string if the column was selected as NAME:text."""
        if name not in self._type_cache:
            cells = self._probed_cells.get(name, ())
            inferred = cell_types.infer_type(cells, decimal_comma=self._has_semicolons)
            self._type_cache[name] = inferred
        return pa.string() if name in self.as_text else self._type_cache[name]

    def _with_decimal_points(
        self, cells: Array, cells_per_row: int, batch: Batch[Table], index: int
    ) -> Array:
        """Replace decimal commas with points, if the table's delimiter is a semicolon."""
        if self._source.layout(index).delimiter != ";":
            return cells
        if self._has_decimal_commas:
            has_point = pc.match_substring_regex(cells, r"\d\.\d")
            position = pc.index(has_point, value=True).as_py()
            if position >= 0:
                raise InputError(
                    f"{batch.locate(position // cells_per_row)}: "
                    f"{excerpt(cells[position].as_py())} is ambiguous, "
                    "as this table has decimal commas. Save it without thousands separators."
                )
        return pc.replace_substring_regex(cells, _AROUND_DECIMAL_COMMA, r"\1.\2")

    def _parse_floats(
        self, cells: Array, names: Sequence[str], batch: Batch[Table], index: int
    ) -> NumpyArray:
        """Parse the cells of the named columns, which come row by row, as finite floats.

        With --allow-nan, a missing value becomes NaN and is not an error.
        """
        cells = self._with_decimal_points(cells, len(names), batch, index)
        try:
            values = arrow.to_numpy(pc.cast(cells, pa.float64()))
        except pa.ArrowInvalid:
            values = np.array([_parse_float(cell) for cell in cells.to_pylist()])
        is_bad = np.isinf(values) if self._allow_nan else ~np.isfinite(values)
        if is_bad.any():
            position = int(is_bad.argmax())
            row, column = divmod(position, len(names))
            if np.isnan(values[position]):
                advice = self.nan_advice
            else:
                advice = (
                    "choose the features with --columns, or use --header if this row is a header"
                )
            raise InputError(
                f"{batch.locate(row)}: {names[column]} is "
                f"{excerpt(cells[position].as_py())}, which is not a finite number. "
                f"Correct it, or {advice}."
            )
        return values


def _unique_names(titles: Sequence[str]) -> list[str]:
    """Return a unique name for each column. An empty or repeated title becomes `column_N`."""
    title_counts = Counter(titles)
    names = []
    for number, title in enumerate(titles, 1):
        name = title
        if not title or title_counts[title] > 1:
            name = f"column_{number}"
            while name in title_counts:
                name += "_"
        names.append(name)
    return names


def _kept_table(names: Sequence[str], arrays: Sequence[Array]) -> Table | None:
    """Return the columns of --keep-columns as a table, or None if there are no such columns."""
    if not names:
        return None
    columns = [
        result_tables.build_column(name, array, ValueSource.CELLS)
        for name, array in zip(names, arrays, strict=True)
    ]
    return arrow.build_table(columns, 0)


def _parse_large_integers(cells: Array, dtype: np.dtype, batch: Batch[Table]) -> NumpyArray:
    """Parse cells exactly, for integers that a float would round."""
    values = [Decimal(cell.decode().strip()) for cell in cells.to_pylist()]
    limits = np.iinfo(dtype)
    for position, value in enumerate(values):
        if not value.is_finite() or not limits.min <= value <= limits.max or value != int(value):
            place = batch.locate(position * batch.count // len(values))
            raise InputError(f"{place}: the model's input is {dtype}, which cannot hold {value}.")
    return np.array(list(map(int, values)), dtype)


def _parse_float(cell: bytes) -> float:
    """Parse one cell. Return NaN for a missing value, and infinity if the cell is not a number."""
    text = cell.decode(errors="replace").strip()
    if text.lower() in MISSING_VALUES:
        return math.nan
    if "_" in text:  # Python's `float` would accept 1_000.
        return math.inf
    try:
        return float(text)
    except ValueError:
        return math.inf
