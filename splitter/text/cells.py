"""The one parser of CSV and TSV: a shard's rows as Arrow tables of cells.

pyarrow parses whole blocks. A block that it could misread is cut into rows by the input's own
framing instead, and so is every block when a bad row must be told from its neighbours.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError
from gpushard.formats import arrow, arrow_batches
from gpushard.formats.arrow import Array, Table
from gpushard.formats.text import BOM, MISSING
from gpushard.formats.text_layout import Layout
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.splitter.text.reader import TextReader

_NULLS = sorted(
    {spelled for word in MISSING for spelled in (word, word.upper(), word.title())} | {"NaN"}
)


class CellReader:
    def __init__(self, source: TextReader, names: Sequence[str]) -> None:
        """`names` has a different name for each of the table's columns."""
        self._source = source
        self._names = list(names)
        self._positions = {name: position for position, name in enumerate(names)}

    def tables(
        self,
        index: int,
        names: Sequence[str],
        size: int,
        *,
        floats: Collection[str] = (),
        whole_groups: bool,
    ) -> Iterator[Batch[Table]]:
        """Yield those columns as bytes, in multiples of `size` rows.

        Those among `floats` come as float64 wherever pyarrow could parse them.
        """
        layout = self._source.layout(index)
        has_groups = whole_groups and layout.group_column is not None
        is_table = layout.delimiter and len(self._names) > 1
        if is_table and size > 1 and not has_groups and not self._source.isolates_bad_records:
            return self._of_blocks(index, names, size, floats)
        rows = self._source.table_rows(index, size, whole_groups=whole_groups)
        return self._source.parsed(rows, partial(self._of_rows, layout=layout, names=names))

    def _of_blocks(
        self, index: int, names: Sequence[str], size: int, floats: Collection[str]
    ) -> Iterator[Batch[Table]]:
        layout, shard = self._source.layout(index), self._source.plan.shards[index]
        types = {name: pa.float64() if name in floats else pa.binary() for name in names}
        read = parsed = blank = done = 0

        def tables() -> Iterator[Table]:
            nonlocal read, parsed, blank
            for block in self._source.blocks(index):
                is_first = not shard.start + read
                # pyarrow takes a byte order mark off any block, and only the file's first has one.
                is_misread = block.startswith(BOM) and not is_first
                table = None if is_misread else self._of_block(block, layout, types)
                if table is None:
                    pieces = layout.framing.split(block.removeprefix(BOM) if is_first else block)
                    rows = [layout.framing.plain(row) for row in pieces if not layout.is_empty(row)]
                    locate = partial(self._locate, index, parsed)
                    table = self._of_rows(Batch(rows, len(rows), 0, locate), layout, names)
                    blank += len(pieces) - len(rows)
                read, parsed = read + len(block), parsed + len(table)
                yield table

        for table in arrow_batches.regrouped(tables(), size, self._source.batch_bytes):
            if len(table):
                locate = partial(self._locate, index, done)
                yield Batch(table, len(table), read / shard.weight, locate, blank_lines=blank)
                done, blank = done + len(table), 0

    def _of_block(
        self, block: bytes, layout: Layout, types: dict[str, arrow.DataType]
    ) -> Table | None:
        """Return None for a block that needs a closer look."""
        if b'"' in block and not layout.framing.quoted:
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(
                    column_names=self._names, use_threads=False, block_size=len(block) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    newlines_in_values=b'"' in block,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=_NULLS
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) > block.count(b"\n") + (not block.endswith(b"\n")):
            return None  # pyarrow has taken a bare CR for a line end
        return None if _may_have_empty_row(table.column(0)) else table

    def _of_rows(self, batch: RawBatch, layout: Layout, names: Sequence[str]) -> Table:
        width = len(self._names)
        if layout.delimiter is None or any(b'"' in row or not row.strip() for row in batch.data):
            split = [
                [cell.encode(errors="surrogateescape") for cell in layout.cells(row)]
                if row.strip()
                else [b""] * width  # with --keep-blank-lines
                for row in batch.data
            ]
            widths = np.array(list(map(len, split)))
            cells = arrow.of_bytes([cell for row in split for cell in row])
        else:
            lists = pc.split_pattern(arrow.of_bytes(batch.data), layout.delimiter)
            widths, cells = arrow.list_lengths(lists), lists.flatten()
        if (wrong := widths != width).any():
            at = int(wrong.argmax())
            raise InputError(
                f"{batch.locate(at)}: the row has {widths[at]} cells, and the table has "
                f"{width} columns. It is cut off or malformed."
            )
        starts = np.arange(0, len(cells), width)
        columns = [arrow.taken(cells, starts + self._positions[name]) for name in names]
        return pa.Table.from_arrays(columns, list(names))

    def _locate(self, index: int, done: int, position: int) -> str:
        """Return the place of a row. The shard is read again, as this is only for errors."""
        return next(islice(self._source.table_rows(index, 1), done + position, None)).locate(0)


def _may_have_empty_row(first: Array) -> bool:
    """Whether a row may be a blank line, or have no cell filled."""
    if first.type != pa.binary():
        return bool(first.null_count)
    return bool(pc.any(pc.match_substring_regex(first, "^ *$")).as_py())
