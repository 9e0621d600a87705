"""Read the calls that deepsignal and its successors write: ten columns, with tabs and no header."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError
from gpushard.formats import kinds as formats, streams
from gpushard.formats.text import check_text

_NAMES = [
    "chrom",
    "pos",
    "strand",
    "pos_in_strand",
    "read",
    "read_strand",
    "p0",
    "p1",
    "label",
    "kmer",
]
USED = {"chrom": pa.string(), "pos": pa.int64(), "strand": pa.string(), "pos_in_strand": pa.int64()}
USED |= {"p0": pa.float64(), "p1": pa.float64(), "label": pa.int8(), "kmer": pa.string()}
_NO_CONTIG = pa.array([".", "*"])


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
    stream = streams.opened(path)
    head = stream.peek()
    check_text(head, str(path))
    if not head.strip():
        raise InputError(f"{path} is empty: it holds no calls.")
    done, kmers, ending = 0, list[str](), _Ending(stream)
    if plain := path.is_file() and not formats.of_file(path):
        with open(path, "rb") as file:
            file.seek(-1, io.SEEK_END)
            ending.last = file.read()
    try:
        for batch in pyarrow.csv.open_csv(
            pa.OSFile(str(path)) if plain else ending,
            pyarrow.csv.ReadOptions(column_names=_NAMES, use_threads=False, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(
                column_types=USED, include_columns=list(USED), null_values=["."]
            ),
        ):
            p0, p1, label = (
                batch[name].to_numpy(zero_copy_only=False) for name in ("p0", "p1", "label")
            )
            sound = (
                (np.abs(p0 - 0.5) <= 0.5) & (np.abs(p1 - 0.5) <= 0.5) & (label * (label - 1) == 0)
            )
            if not sound.all():
                raise InputError(
                    f"{path}, row {done + sound.argmin() + 1:,}: the probabilities must be from "
                    "0 to 1, and the label 0 or 1."
                )
            done += len(batch)
            kmers = (kmers + batch["kmer"][-2:].to_pylist())[-2:]
            placed = pc.and_not(
                pc.greater_equal(batch["pos"], 0).fill_null(False),
                pc.is_in(batch["chrom"], _NO_CONTIG),
            )
            left_out[0] += placed.false_count
            yield batch.filter(placed) if placed.false_count else batch
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{path} is cut off, or does not hold deepsignal's 10 tab-separated columns of calls "
            f"without a header: {str(error)[:200]}"
        ) from None
    # A last line without its line end is whole only if its k-mer is as long as the one before.
    if ending.last not in b"\r\n" and (len(kmers) < 2 or len(kmers[1]) < len(kmers[0])):
        raise InputError(f"{path} is cut off: its last row, {done:,}, has no line end.")
