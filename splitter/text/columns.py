"""Parse the rows of a numeric text table in bulk."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.interfaces.columns import Columns, Groups
from gpushard.interfaces.source import Batch
from gpushard.splitter.text.dialect import MISSING, Layout
from gpushard.splitter.text.source import TextSource


class TableColumns(Columns):
    stackable = True

    def __init__(self, source: TextSource, allow_nan: bool) -> None:
        self._source = source
        self._allow_nan = allow_nan
        layout = source.layout(0)
        first = next(source.table_rows(0, 200))
        titles = list(layout.names) or [""] * len(layout.cells(first.data[0]))
        names = [
            title if title and titles.count(title) == 1 else f"column_{number}"
            for number, title in enumerate(titles, 1)
        ]
        self.shown = {name: name for name in names}
        self._positions = {name: at for at, name in enumerate(names)}
        self._decimal_comma = any(
            re.fullmatch(r" *-?\d+,\d+ *", cell) for row in first.data for cell in layout.cells(row)
        )
        self.has_header = layout.has_header

    def batches(
        self, index: int, size: int, groups: Groups, numeric: Sequence[bool], kept: Sequence[str]
    ) -> Iterator[Batch]:
        layout = self._source.layout(index)
        for batch in self._source.table_rows(index, size):
            cells = self._split(batch, layout)
            data: dict[Any, Any] = {name: _strings(self._take(cells, [name])) for name in kept}
            for at, (group, is_numeric) in enumerate(zip(groups, numeric, strict=True)):
                words = self._take(cells, group)
                values = (
                    self._numbers(words, group, batch, layout) if is_numeric else _strings(words)
                )
                data[at] = values.reshape(batch.count, -1)
            yield replace(batch, data=data)

    def _split(self, batch: Batch, layout: Layout) -> Any:
        """Every cell of the batch, row after row."""
        if layout.delimiter is None or any(b'"' in row for row in batch.data):
            cells = [
                [cell.encode(errors="surrogateescape") for cell in layout.cells(row)]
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

    def _numbers(self, words: Any, names: Sequence[str], batch: Batch, layout: Layout) -> Any:
        if layout.delimiter == ";":  # where that separates cells, a comma marks the decimals
            if (
                self._decimal_comma
                and (at := pc.index(pc.match_substring(words, "."), True).as_py()) >= 0
            ):
                raise InputError(
                    f"{batch.locate(at // len(names))}: {excerpt(words[at].as_py())} is ambiguous, "
                    "as this table has decimal commas. Save it without thousands separators."
                )
            words = pc.replace_substring(words, ",", ".")
        try:
            values = pc.cast(words, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            values = np.array([_number(word) for word in words.to_pylist()])
        bad = np.isinf(values) if self._allow_nan else ~np.isfinite(values)
        if bad.any():
            at = int(bad.argmax())
            advice = (
                "say --allow-nan to give the model NaN"
                if np.isnan(values[at])
                else ("choose the features with --columns, or say --header if this row is one")
            )
            raise InputError(
                f"{batch.locate(at // len(names))}: {names[at % len(names)]} is "
                f"{excerpt(words[at].as_py())}, which is not a finite number. "
                f"Correct it, or {advice}."
            )
        return values


def _number(word: bytes) -> float:
    """NaN for a missing value, and infinity for what is no number at all."""
    text = word.decode(errors="replace").strip()
    try:
        return math.nan if text.lower() in MISSING else float(text.replace("_", "?"))
    except ValueError:
        return math.inf


def _strings(words: Any) -> Any:
    return words.to_numpy(zero_copy_only=False)
