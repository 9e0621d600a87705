"""The cells of a CSV or TSV table as typed columns, for a model or a Python worker."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import arrow, result_tables
from gpushard.formats.arrow import Array, DataType, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.text import MISSING
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.columns import Columns, Features, Groups, NamedArrays
from gpushard.interfaces.record_kinds import first_rows
from gpushard.splitter.text import cell_types
from gpushard.splitter.text.cells import CellReader
from gpushard.splitter.text.reader import TextReader

#: What the `surrogateescape` error handler makes of a byte that is not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")


class TableColumns(Columns):
    stackable = True

    def __init__(self, source: TextReader, allow_nan: bool) -> None:
        self._source = source
        self._allow_nan = allow_nan
        self.first_shard, first = first_rows(source, 200)
        layout = source.layout(self.first_shard)
        if layout.framing.marker:
            raise UsageError(f"{source.plan.paths[0]} holds sequences, which have no columns.")
        titles = list(layout.names) or [""] * max(len(layout.cells(first.data[0])), 1)
        if any(_UNDECODED.search(title) for title in titles):
            raise InputError(
                f"{source.plan.paths[0]}: the header is not UTF-8. Convert the file, for example "
                "with `iconv -f WINDOWS-1252 -t UTF-8`."
            )
        self.shown = {name: name for name in _unique_names(titles)}
        self.has_header = layout.has_header
        self._cells = CellReader(source, list(self.shown))
        self._has_semicolons = layout.delimiter == ";"
        self._decimal_comma = self._has_semicolons and any(
            re.fullmatch(r" *-?\d+,\d+ *", cell) for row in first.data for cell in layout.cells(row)
        )
        self._types: dict[str, DataType] = {}

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch[NamedArrays]]:
        def arrays(batch: Batch[Table]) -> Batch[NamedArrays]:
            data = {name: self._given(batch, name, index) for name in given}
            columns = [self._kept(batch, name, index) for name in kept]
            return batch.with_data(data, kept=_table(kept, columns) if kept else None)

        floats = {name for name in given if self._type(name) == pa.float64()} - set(kept)
        names = [*dict.fromkeys([*given, *kept])]
        tables = self._cells.tables(
            index, names, size, floats=() if self._decimal_comma else floats, whole_groups=True
        )
        return self._source.converted(tables, arrays)

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch[Features]]:
        """A model's kept columns stay text, just as they were written."""

        def arrays(batch: Batch[Table]) -> Batch[Features]:
            data = {
                at: self._features(batch, group, dtype, index)
                for at, (group, dtype) in enumerate(zip(groups, dtypes, strict=True))
            }
            columns = [arrow.text_if_valid(arrow.combined(batch.data[name])) for name in kept]
            return batch.with_data(data, kept=_table(kept, columns) if kept else None)

        names = [*dict.fromkeys([*(name for group in groups for name in group), *kept])]
        tables = self._cells.tables(index, names, size, whole_groups=False)
        for whole in self._source.converted(tables, arrays):
            yield from whole.parts(size)

    def _given(self, batch: Batch[Table], name: str, index: int) -> NumpyArray:
        column, kind = arrow.combined(batch.data[name]), self._type(name)
        if column.type != pa.float64():
            column = cell_types.parse(name, self._words(batch, name, index), kind, batch.locate)
        if arrow.is_text(column.type) and not arrow.is_text(kind):
            raise cell_types.not_numbers(name, column, batch.locate)
        array = arrow.to_numpy(column)
        if array.dtype.kind == "f" and (abs(array) >= cell_types.EXACT_INTEGERS).any():
            cell_types.check_not_rounded(name, self._words(batch, name, index), batch.locate)
        return array

    def _kept(self, batch: Batch[Table], name: str, index: int) -> Array:
        return cell_types.as_written(
            self._words(batch, name, index), self._type(name), batch.locate
        )

    def _words(self, batch: Batch[Table], name: str, index: int) -> Array:
        words = arrow.combined(batch.data[name])
        return (
            words if arrow.is_text(self._type(name)) else self._with_points(words, 1, batch, index)
        )

    def _features(
        self, batch: Batch[Table], group: Sequence[str], dtype: Any, index: int
    ) -> NumpyArray:
        chunks = [chunk for name in group for chunk in batch.data[name].chunks]
        places = np.arange(batch.count * len(group)).reshape(len(group), batch.count)
        words = arrow.taken(pa.concat_arrays(chunks), places.T.ravel())  # row after row
        if dtype.kind == "O":
            return arrow.to_numpy(words).reshape(batch.count, -1)
        values = self._numbers(words, group, batch, index)
        if dtype.kind in "iu" and np.abs(values).max() >= 2**53:
            values = _integers(words, dtype, batch)
        return values.reshape(batch.count, -1)

    @cached_property
    def _sample(self) -> dict[str, Sequence[str]]:
        """Some cells of each column."""
        layout = self._source.layout(self.first_shard)
        rows = (layout.cells(row) for batch in self._source.samples() for row in batch.data)
        whole = [row for row in rows if len(row) == len(self.shown)]
        return dict(zip(self.shown, zip(*whole, strict=True), strict=False))

    def _type(self, name: str) -> DataType:
        if name not in self._types:
            words = self._sample.get(name, ())
            self._types[name] = cell_types.judge(words, decimal_comma=self._has_semicolons)
        return pa.string() if name in self.as_text else self._types[name]

    def _with_points(self, words: Array, width: int, batch: Batch[Table], index: int) -> Array:
        """Where semicolons separate the cells, a comma marks the decimals."""
        if self._source.layout(index).delimiter != ";":
            return words
        points = pc.match_substring_regex(words, r"\d\.\d")
        if self._decimal_comma and (at := pc.index(points, True).as_py()) >= 0:
            raise InputError(
                f"{batch.locate(at // width)}: {excerpt(words[at].as_py())} is ambiguous, "
                "as this table has decimal commas. Save it without thousands separators."
            )
        return pc.replace_substring_regex(words, r"^([-+ \d]*),([-+ \deE]*)$", r"\1.\2")

    def _numbers(
        self, words: Array, names: Sequence[str], batch: Batch[Table], index: int
    ) -> NumpyArray:
        words = self._with_points(words, len(names), batch, index)
        try:
            values = arrow.to_numpy(pc.cast(words, pa.float64()))
        except pa.ArrowInvalid:
            values = np.array([_number(word) for word in words.to_pylist()])
        bad = np.isinf(values) if self._allow_nan else ~np.isfinite(values)
        if bad.any():
            at = int(bad.argmax())
            advice = (
                self.nan_advice
                if np.isnan(values[at])
                else ("choose the features with --columns, or say --header if this row is one")
            )
            raise InputError(
                f"{batch.locate(at // len(names))}: {names[at % len(names)]} is "
                f"{excerpt(words[at].as_py())}, which is not a finite number. "
                f"Correct it, or {advice}."
            )
        return values


def _unique_names(titles: Sequence[str]) -> list[str]:
    """A column whose title is empty or repeated goes by its number."""
    counts, names = Counter(titles), []
    for number, title in enumerate(titles, 1):
        name = title
        if not title or counts[title] > 1:
            name = f"column_{number}"
            while name in counts:
                name += "_"
        names.append(name)
    return names


def _table(names: Sequence[str], arrays: Sequence[Array]) -> Table:
    pairs = zip(names, arrays, strict=True)
    columns = [result_tables.column(name, array, ValueSource.CELLS) for name, array in pairs]
    return arrow.table_of(columns, 0)


def _integers(words: Array, dtype: Any, batch: Batch[Table]) -> NumpyArray:
    """Parse again, and exactly, the integers that are too large for a float."""
    exact = [Decimal(word.decode().strip()) for word in words.to_pylist()]
    limits = np.iinfo(dtype)
    for at, value in enumerate(exact):
        if not value.is_finite() or not limits.min <= value <= limits.max or value != int(value):
            place = batch.locate(at * batch.count // len(exact))
            raise InputError(f"{place}: the model's input is {dtype}, which cannot hold {value}.")
    return np.array(list(map(int, exact)), dtype)


def _number(word: bytes) -> float:
    """NaN for a missing value, and infinity for what is no number at all."""
    text = word.decode(errors="replace").strip()
    try:
        return math.nan if text.lower() in MISSING else float(text.replace("_", "?"))
    except ValueError:
        return math.inf
