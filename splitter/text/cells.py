"""Parse the rows of a CSV or TSV shard into Arrow tables of cells.

The fast path lets pyarrow parse whole blocks. The slow path first cuts the text into rows with the
input's own framing. The slow path is used for a block that pyarrow could misread, and for every
block if bad records must be isolated from their neighbours.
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
from gpushard.formats.arrow import Array, DataType, Table
from gpushard.formats.text import BOM, MISSING_VALUES
from gpushard.formats.text_layout import Layout
from gpushard.interfaces.batch import Batch, RawBatch
from gpushard.splitter.text.reader import TextReader

#: The common spellings of a missing value. pyarrow's list of nulls is case-sensitive.
_NULL_SPELLINGS = sorted(
    {*MISSING_VALUES, *map(str.upper, MISSING_VALUES), *map(str.title, MISSING_VALUES), "NaN"}
)


class CellReader:
    """A parser for the shards of one text table."""

    def __init__(self, source: TextReader, names: Sequence[str]) -> None:
        """Make a parser for a table whose columns have the unique `names`, in this order."""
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
        """Yield a shard as tables whose cells are bytes.

        Args:
            index: The shard's number.
            names: The columns to read.
            size: The batch size. A table may hold a multiple of this many rows.
            floats: The columns to yield as float64, in each block where pyarrow can parse them.
            whole_groups: Whether to keep each --group-by group within one table.
        """
        layout = self._source.layout(index)
        has_groups = whole_groups and layout.group_column is not None
        is_delimited = layout.delimiter and len(self._names) > 1
        if is_delimited and size > 1 and not has_groups and not self._source.isolates_bad_records:
            return self._parse_blocks(index, names, size, floats)
        rows = self._source.table_rows(index, size, whole_groups=whole_groups)
        return self._source.parsed(rows, partial(self._parse_rows, layout=layout, names=names))

    def _parse_blocks(
        self, index: int, names: Sequence[str], size: int, floats: Collection[str]
    ) -> Iterator[Batch[Table]]:
        """Parse a shard block by block, on the fast path wherever that is safe."""
        layout = self._source.layout(index)
        shard = self._source.plan.shards[index]
        types = {name: pa.float64() if name in floats else pa.binary() for name in names}
        bytes_read = 0
        blank_lines = 0  # These are the blank lines that no batch has reported yet.

        def block_tables() -> Iterator[Table]:
            nonlocal bytes_read, blank_lines
            rows_parsed = 0
            for block in self._source.blocks(index):
                is_file_start = shard.start + bytes_read == 0
                # pyarrow strips a byte order mark from any block. Anywhere but at the start of the
                # file, those bytes are data.
                would_lose_bytes = block.startswith(BOM) and not is_file_start
                table = None if would_lose_bytes else self._parse_block(block, layout, types)
                if table is None:
                    lines = layout.framing.split(
                        block.removeprefix(BOM) if is_file_start else block
                    )
                    rows = [
                        layout.framing.strip_record(row)
                        for row in lines
                        if not layout.is_empty(row)
                    ]
                    locate = partial(self._locate, index, rows_parsed)
                    table = self._parse_rows(Batch(rows, len(rows), 0, locate), layout, names)
                    blank_lines += len(lines) - len(rows)
                bytes_read += len(block)
                rows_parsed += len(table)
                yield table

        rows_done = 0
        for table in arrow_batches.regroup(block_tables(), size, self._source.batch_bytes):
            if len(table):
                locate = partial(self._locate, index, rows_done)
                progress = bytes_read / shard.weight
                yield Batch(table, len(table), progress, locate, blank_lines=blank_lines)
                rows_done += len(table)
                blank_lines = 0

    def _parse_block(
        self, block: bytes, layout: Layout, types: dict[str, DataType]
    ) -> Table | None:
        """Parse a block with pyarrow. Return None if the block needs the slow path."""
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
                    column_types=types, include_columns=list(types), null_values=_NULL_SPELLINGS
                ),
            )
        except pa.ArrowInvalid:
            return None
        line_count = block.count(b"\n")
        if not block.endswith(b"\n"):
            line_count += 1
        if len(table) > line_count:  # pyarrow has treated a bare CR as a line end.
            return None
        return None if _may_have_empty_row(table.column(0)) else table

    def _parse_rows(self, batch: RawBatch, layout: Layout, names: Sequence[str]) -> Table:
        """Split rows into cells. Raise InputError for a row with the wrong number of cells."""
        column_count = len(self._names)
        if layout.delimiter is None or any(b'"' in row or not row.strip() for row in batch.data):
            rows = []
            for row in batch.data:
                if row.strip():
                    texts = layout.cells(row)
                    rows.append([text.encode(errors="surrogateescape") for text in texts])
                else:  # A blank row gets here only with --keep-blank-lines.
                    rows.append([b""] * column_count)
            cell_counts = np.array(list(map(len, rows)))
            cells = arrow.from_bytes([cell for row in rows for cell in row])
        else:
            lists = pc.split_pattern(arrow.from_bytes(batch.data), layout.delimiter)
            cell_counts = arrow.list_lengths(lists)
            cells = lists.flatten()
        is_malformed = cell_counts != column_count
        if is_malformed.any():
            bad_row = int(is_malformed.argmax())
            raise InputError(
                f"{batch.locate(bad_row)}: the row has {cell_counts[bad_row]} cells, but the table "
                f"has {column_count} columns. The row is cut off or malformed."
            )
        row_starts = np.arange(0, len(cells), column_count)
        columns = [arrow.take_values(cells, row_starts + self._positions[name]) for name in names]
        return pa.Table.from_arrays(columns, list(names))

    def _locate(self, index: int, rows_before: int, position: int) -> str:
        """Describe where a row is. This reads the shard again, which is fine for an error."""
        single_rows = self._source.table_rows(index, 1)
        return next(islice(single_rows, rows_before + position, None)).locate(0)


def _may_have_empty_row(first_column: Array) -> bool:
    """Return whether some row could be a blank line, or could have only empty cells."""
    if first_column.type != pa.binary():
        return bool(first_column.null_count)
    return bool(pc.any(pc.match_substring_regex(first_column, "^ *$")).as_py())
