"""Read the calls that deepsignal and its successors write, as TSV, CSV or Parquet."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError
from gpushard.formats import arrow, call_tables, format_table, streams
from gpushard.formats.arrow import Array, DataType
from gpushard.formats.format_table import Format
from gpushard.formats.text import check_text

USED = {
    name: pa.float64() if pa.types.is_floating(kind) else kind
    for name, kind in call_tables.TYPES.items()
    if name not in ("read", "read_strand")
}
_NO_CONTIG = pa.array([".", "*"])
_UNKNOWN = "."


class _Ending(io.RawIOBase):
    """A stream that remembers its last byte."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self.last = b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self.last = data[-1:] or self.last
        return data


def read(path: Path, left_out: list[int]) -> Iterator[Any]:
    """Batches of the `USED` columns. Calls that are not placed are counted into `left_out[0]`."""
    format, done = format_table.of_file(path) if path.is_file() else None, 0
    for batch in _of_table(path, format) if format and format.table else _of_text(path):
        p0, p1, label = (
            batch[name].to_numpy(zero_copy_only=False) for name in ("prob_0", "prob_1", "label")
        )
        sound = (np.abs(p0 - 0.5) <= 0.5) & (np.abs(p1 - 0.5) <= 0.5) & (label * (label - 1) == 0)
        if not sound.all():
            raise InputError(
                f"{path}, row {done + sound.argmin() + 1:,}: the probabilities must be from "
                "0 to 1, and the label 0 or 1."
            )
        done += len(batch)
        placed = pc.and_not(
            pc.greater_equal(batch["pos"], 0).fill_null(False),
            pc.is_in(batch["chrom"], _NO_CONTIG),
        )
        left_out[0] += placed.false_count
        yield batch.filter(placed) if placed.false_count else batch


def _of_table(path: Path, format: Format) -> Iterator[Any]:
    assert format.table
    schema, groups = format.table().describe(path)
    if not any(rows for rows, _ in groups):
        raise InputError(f"{path} is empty: it holds no calls.")
    if absent := [name for name in USED if name not in schema.names]:
        raise InputError(f"{path} does not hold deepsignal's calls: it has no column {absent[0]}.")
    for table in format.table().read(path, None, list(USED)):
        try:
            columns = [_as_from_text(table[name], kind) for name, kind in USED.items()]
        except arrow.ERRORS as error:
            raise InputError(f"{path} does not hold deepsignal's calls: {error}") from None
        yield from pa.Table.from_arrays(columns, list(USED)).to_batches()


def _as_from_text(column: Array, kind: DataType) -> Array:
    """A probability counts with the digits that a TSV file has, so that the sums are the same."""
    if column.type == pa.float32():
        column = column.cast(pa.string())
    if arrow.is_text(column.type) and not arrow.is_text(kind):
        column = pc.if_else(pc.equal(column, _UNKNOWN), None, column)
    return column.cast(kind)


def _of_text(path: Path) -> Iterator[Any]:
    stream = streams.opened(path)
    head = stream.peek()
    check_text(head, str(path))
    if not head.strip():
        raise InputError(f"{path} is empty: it holds no calls.")
    done, kmers, ending = 0, list[str](), _Ending(stream)
    if plain := path.is_file() and not format_table.of_file(path):
        with open(path, "rb") as file:
            file.seek(-1, io.SEEK_END)
            ending.last = file.read()
    names, delimiter = list(call_tables.TYPES), "\t" if b"\t" in head else ","
    try:
        for batch in pyarrow.csv.open_csv(
            pa.OSFile(str(path)) if plain else ending,
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=USED, include_columns=list(USED), null_values=[_UNKNOWN]
            ),
        ):
            done += len(batch)
            kmers = (kmers + batch["kmer"][-2:].to_pylist())[-2:]
            yield batch
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{path} is cut off, or does not hold deepsignal's 10 tab-separated columns of calls "
            f"without a header: {str(error)[:200]}"
        ) from None
    # A last line without its line end is whole only if its k-mer is as long as the one before.
    if ending.last not in b"\r\n" and (len(kmers) < 2 or len(kmers[1]) < len(kmers[0])):
        raise InputError(f"{path} is cut off: its last row, {done:,}, has no line end.")
