"""The cells of a CSV or TSV table as columns, parsed in bulk."""

import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError, UsageError
from gpushard.base.console import excerpt
from gpushard.formats import arrow
from gpushard.formats.text import BOM, MISSING
from gpushard.formats.text_layout import Layout
from gpushard.interfaces.columns import Groups
from gpushard.interfaces.source import Batch, first_rows
from gpushard.splitter.text import cell_types
from gpushard.splitter.text.cell_types import Locate
from gpushard.splitter.text.source import TextSource
from gpushard.splitter.typed_columns import TypedColumns

_NULLS = sorted(
    {spelled for word in MISSING for spelled in (word, word.upper(), word.title())} | {"NaN"}
)


class TableColumns(TypedColumns):
    def __init__(self, source: TextSource, allow_nan: bool) -> None:
        super().__init__(source, allow_nan)
        self._source = source
        self.first_shard, first = first_rows(source, 200)
        layout = source.layout(self.first_shard)
        if layout.framing.marker:
            raise UsageError(f"{source.plan.paths[0]} holds sequences, which have no columns.")
        titles = list(layout.names) or [""] * max(len(layout.cells(first.data[0])), 1)
        names = [
            title if title and titles.count(title) == 1 else f"column_{number}"
            for number, title in enumerate(titles, 1)
        ]
        self.shown = {name: name for name in names}
        self._positions = {name: at for at, name in enumerate(names)}
        self._decimal_comma = layout.delimiter == ";" and any(
            re.fullmatch(r" *-?\d+,\d+ *", cell) for row in first.data for cell in layout.cells(row)
        )
        self.has_header = layout.has_header
        self._types: dict[str, Any] = {}
        self._kept: Sequence[str] = ()

    def typed(
        self, index: int, size: int, given: Sequence[str], kept: Sequence[str]
    ) -> Iterator[Batch]:
        self._kept = kept
        return super().typed(index, size, given, kept)

    def batches(
        self, index: int, size: int, groups: Groups, dtypes: Sequence[Any], kept: Sequence[str]
    ) -> Iterator[Batch]:
        layout = self._source.layout(index)

        def arrays(batch: Batch) -> dict[Any, Any]:
            cells = self._split(batch, layout)
            data: dict[Any, Any] = {name: _strings(self._take(cells, [name])) for name in kept}
            for at, (group, dtype) in enumerate(zip(groups, dtypes, strict=True)):
                words = self._take(cells, group)
                values = (
                    _strings(words)
                    if dtype.kind == "O"
                    else self._numbers(words, group, batch, layout)
                )
                if dtype.kind in "iu" and np.abs(values).max() >= 2**53:
                    values = _integers(words, dtype, batch)
                data[at] = values.reshape(batch.count, -1)
            return data

        return self._parsed(self._source.table_rows(index, size), arrays)

    def tables(self, index: int, names: Sequence[str], size: int) -> Iterator[Batch]:
        layout, shard = self._source.layout(index), self._source.plan.shards[index]
        is_plain = layout.delimiter and len(self.shown) > 1 and layout.group_column is None
        if not is_plain or self._source.isolates:
            rows = self._source.table_rows(index, size, whole_groups=True)
            yield from self._parsed(rows, lambda batch: self._parse_rows(batch, layout, names))
            return
        read = parsed = blank = done = 0

        def blocks() -> Iterator[Any]:
            nonlocal read, parsed, blank
            for block in self._source.blocks(index):
                locate = partial(self._locate, index, parsed)
                table = self._parse_block(block, layout, names, locate)
                if table is None:
                    pieces = layout.framing.split(
                        block if shard.start + read else block.removeprefix(BOM)
                    )
                    rows = [layout.framing.plain(row) for row in pieces if not layout.is_empty(row)]
                    table = self._parse_rows(Batch(rows, len(rows), 0, locate), layout, names)
                    blank += len(pieces) - len(rows)
                read, parsed = read + len(block), parsed + len(table)
                yield table

        for table in arrow.regrouped(blocks(), size):
            locate = partial(self._locate, index, done)
            yield Batch(table, len(table), read / shard.weight, locate, blank_lines=blank)
            done, blank = done + len(table), 0

    def _given(self, batch: Batch, name: str) -> Any:
        column = arrow.whole(batch.data[name])
        if arrow.is_text(column.type):  # it is kept as written, or stood beside a bad row
            column = cell_types.parse(name, column, self._type(name), batch.locate)
        if arrow.is_text(column.type) and not arrow.is_text(self._type(name)):
            raise cell_types.not_numbers(name, column, batch.locate)
        return arrow.to_numpy(column)

    @cached_property
    def _sample(self) -> list[list[str]]:
        layout = self._source.layout(self.first_shard)
        rows = (layout.cells(row) for batch in self._source.samples() for row in batch.data)
        return [row for row in rows if len(row) == len(self.shown)]

    def _type(self, name: str) -> Any:
        if name not in self._types:
            words = [row[self._positions[name]] for row in self._sample]
            semicolons = self._source.layout(self.first_shard).delimiter == ";"
            self._types[name] = cell_types.judge(words, decimal_comma=semicolons)
        return pa.string() if name in self.as_text else self._types[name]

    def _parse_block(
        self, block: bytes, layout: Layout, names: Sequence[str], locate: Locate
    ) -> Any:
        """Parse with pyarrow's own reader. None for a block that needs a closer look."""
        if self._decimal_comma or (b'"' in block and not layout.framing.quoted):
            return None
        types = {name: self._type(name) for name in names}
        # Integers are read as words, since pyarrow would take 007 and 0x7 for 7.
        read_as = {
            name: kind if kind == pa.float64() and name not in self._kept else pa.binary()
            for name, kind in types.items()
        }
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(
                    column_names=list(self.shown), use_threads=False, block_size=len(block) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    newlines_in_values=b'"' in block,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=read_as, include_columns=names, null_values=_NULLS
                ),
            )
        except pa.ArrowInvalid:
            return None
        first = table.column(0)
        if first.null_count or (
            first.type == pa.binary() and pc.min(pc.binary_length(first)).as_py() == 0
        ):
            return None  # it may be a blank line, or a row with no cell filled
        if len(table) > block.count(b"\n") + (not block.endswith(b"\n")):
            return None  # pyarrow has taken a bare CR for a line end
        for at, name in enumerate(names):
            if read_as[name] == pa.binary():
                table = table.set_column(
                    at, name, self._parse(name, arrow.whole(table[at]), locate)
                )
        return table

    def _parse_rows(self, batch: Batch, layout: Layout, names: Sequence[str]) -> Any:
        cells, columns = self._split(batch, layout), {}
        for name in names:
            words, kind = self._take(cells, [name]), self._type(name)
            if not arrow.is_text(kind):
                words = self._with_points(words, 1, batch, layout)
            columns[name] = self._parse(name, words, batch.locate)
        return pa.table(columns)

    def _parse(self, name: str, words: Any, locate: Locate) -> Any:
        if name in self._kept:
            return cell_types.as_written(words, self._type(name), locate)
        return cell_types.parse(name, words, self._type(name), locate)

    def _locate(self, index: int, done: int, position: int) -> str:
        """The place of a row. The shard is read again to find it, as this is only for errors."""
        return next(islice(self._source.table_rows(index, 1), done + position, None)).locate(0)

    def _split(self, batch: Batch, layout: Layout) -> Any:
        """Every cell of the batch, row after row."""
        if layout.delimiter is None or any(b'"' in row or not row.strip() for row in batch.data):
            cells = [
                [cell.encode(errors="surrogateescape") for cell in layout.cells(row)]
                if row.strip()
                else [b""] * len(self.shown)  # with --keep-blank-lines
                for row in batch.data
            ]
            rows = pa.array(cells, pa.list_(pa.binary()))
        else:
            rows = pc.split_pattern(pa.array(batch.data, pa.binary()), layout.delimiter)
        widths = pc.list_value_length(rows).to_numpy()
        if (wrong := widths != len(self.shown)).any():
            at = int(wrong.argmax())
            raise InputError(
                f"{batch.locate(at)}: the row has {widths[at]} cells, and the table has "
                f"{len(self.shown)} columns. It is cut off or malformed."
            )
        return rows.flatten()

    def _take(self, cells: Any, names: Sequence[str]) -> Any:
        starts = np.arange(0, len(cells), len(self.shown))
        return cells.take((starts[:, None] + [self._positions[name] for name in names]).ravel())

    def _with_points(self, words: Any, width: int, batch: Batch, layout: Layout) -> Any:
        """Where semicolons separate the cells, a comma marks the decimals."""
        if layout.delimiter != ";":
            return words
        points = pc.match_substring_regex(words, r"\d\.\d")
        if self._decimal_comma and (at := pc.index(points, True).as_py()) >= 0:
            raise InputError(
                f"{batch.locate(at // width)}: {excerpt(words[at].as_py())} is ambiguous, "
                "as this table has decimal commas. Save it without thousands separators."
            )
        return pc.replace_substring_regex(words, r"^([-+ \d]*),([-+ \deE]*)$", r"\1.\2")

    def _numbers(self, words: Any, names: Sequence[str], batch: Batch, layout: Layout) -> Any:
        words = self._with_points(words, len(names), batch, layout)
        try:
            values = pc.cast(words, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            values = np.array([_number(word) for word in words.to_pylist()])
        bad = np.isinf(values) if self._allow_nan else ~np.isfinite(values)
        if bad.any():
            at = int(bad.argmax())
            advice = (
                self.way_round_nan
                if np.isnan(values[at])
                else ("choose the features with --columns, or say --header if this row is one")
            )
            raise InputError(
                f"{batch.locate(at // len(names))}: {names[at % len(names)]} is "
                f"{excerpt(words[at].as_py())}, which is not a finite number. "
                f"Correct it, or {advice}."
            )
        return values


def _integers(words: Any, dtype: Any, batch: Batch) -> Any:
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


def _strings(words: Any) -> Any:
    return words.to_numpy(zero_copy_only=False)
