"""Read a table of methylation frequencies: deepsignal's table of sites, or bedMethyl."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError
from gpushard.base.console import excerpt
from gpushard.formats import text_files

#: `frequency` is a fraction. `code` is the kind of modification, or "" if none is named.
SCHEMA = pa.schema(
    {
        "chrom": pa.string(),
        "pos": pa.int64(),
        "strand": pa.string(),
        "code": pa.string(),
        "coverage": pa.int64(),
        "frequency": pa.float64(),
    }
)
#: bedMethyl's column of names is free text, but some tools name another modification there.
_OTHER_MODIFICATIONS = pa.array(["5hmC", "5fC", "5caC", "4mC", "6mA", "5hmU", "h", "a"])
_STRANDS = ("+", "-", ".")
#: Blank lines, comments, the lines for a genome browser, and the header of `modkit --header`.
_NOT_A_SITE = re.compile(rb"[\s,]*$|#|(?:track|browser|chrom)\s")
#: modkit once separated its last columns by spaces.
_SEPARATOR = re.compile(rb"[\t ]+")
_TYPES = {
    "chrom": pa.string(),
    "pos": pa.int64(),
    "end": pa.int64(),
    "strand": pa.string(),
    "code": pa.string(),
    "name": pa.string(),
    "coverage": pa.int64(),
    "modified": pa.int64(),
    "percent": pa.float64(),
}


@dataclass(frozen=True)
class _Layout:
    """The columns of one kind of table."""

    width: int
    #: The index of each column that is read. The names are keys of `_TYPES`.
    indices: dict[str, int]


_BED_COLUMNS = {"chrom": 0, "pos": 1, "end": 2, "strand": 5, "coverage": 9}
_LAYOUTS = (
    _Layout(11, {"chrom": 0, "pos": 1, "strand": 2, "modified": 6, "coverage": 8}),  # deepsignal
    _Layout(11, _BED_COLUMNS | {"name": 3, "percent": 10}),  # bedMethyl
    _Layout(14, _BED_COLUMNS | {"percent": 10}),  # ENCODE's bedMethyl, with genotypes
    _Layout(18, _BED_COLUMNS | {"code": 3, "modified": 11}),  # modkit
)


def read(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield the sites in a plain or compressed table, as batches with the columns of `SCHEMA`."""
    blocks = _blocks_of_sites(path)
    first_block = next(blocks, None)
    if first_block is None:
        raise InputError(f"{path} is empty: it holds no sites.")
    layout = _detect_layout(path, first_block.lstrip().partition(b"\n")[0])
    reads_last_column = layout.width - 1 in layout.indices.values()
    rows_read = 0
    for block in chain([first_block], blocks):
        if reads_last_column and not block.endswith(b"\n"):
            raise InputError(
                f"{path} may be cut off within its last number, because its last row has no line "
                "end. If the file is complete, add the line end."
            )
        table = _parse(path, block, layout)
        yield from _to_sites(path, table, rows_read).to_batches()
        rows_read += len(table)


def _blocks_of_sites(path: Path) -> Iterator[bytes]:
    """Yield the text in blocks of whole lines, from the first line that describes a site."""
    has_begun = False
    for block in text_files.read_blocks(path):
        if not has_begun:
            lines = block.splitlines(keepends=True)
            block = b"".join(line for line in lines if not _NOT_A_SITE.match(line))
        if block.strip():
            has_begun = True
            yield _with_tabs(block)


def _with_tabs(block: bytes) -> bytes:
    """Separate all cells by single tabs, and remove any blanks at the ends of lines."""
    if b" " not in block and b"\t\n" not in block and b"\t\r" not in block:
        return block
    return b"\n".join(_SEPARATOR.sub(b"\t", line.strip()) for line in block.split(b"\n"))


def _detect_layout(path: Path, first_line: bytes) -> _Layout:
    cells = first_line.decode(errors="replace").rstrip().split("\t")
    for layout in _LAYOUTS:
        if len(cells) == layout.width and cells[layout.indices["strand"]].strip('"') in _STRANDS:
            return layout
    raise InputError(
        f"{path} is neither deepsignal's table of sites nor bedMethyl with 11, 14 or 18 "
        f"tab-separated columns. Its first row is {excerpt(first_line)}."
    )


def _parse(path: Path, block: bytes, layout: _Layout) -> pa.Table:
    name_by_index = {index: name for name, index in layout.indices.items()}
    names = [name_by_index.get(index, str(index)) for index in range(layout.width)]
    try:
        return pyarrow.csv.read_csv(
            io.BytesIO(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter="\t"),
            pyarrow.csv.ConvertOptions(column_types=_TYPES, include_columns=list(layout.indices)),
        )
    except pa.ArrowInvalid as error:
        cause = re.sub(r"Row #\d+: ", "", str(error))  # That number counts within the block.
        raise InputError(f"{path} is cut off, or has a malformed row: {cause[:200]}") from None


def _to_sites(path: Path, table: pa.Table, rows_before: int) -> pa.Table:
    """Check some rows, and convert them to `SCHEMA`. Leave out the sites without coverage."""
    # A missing number becomes NaN here, which fails every comparison.
    coverage = table["coverage"].to_numpy()
    positions = table["pos"].to_numpy()
    if "percent" in table.column_names:
        frequency = table["percent"].to_numpy() / 100
    else:
        frequency = table["modified"].to_numpy() / np.maximum(coverage, 1)
    is_valid = (coverage == 0) | ((coverage > 0) & (frequency >= 0) & (frequency <= 1))
    is_valid &= (positions >= 0) & pc.is_in(table["strand"], pa.array(_STRANDS)).to_numpy()
    if "end" in table.column_names:
        is_valid &= np.isin(table["end"].to_numpy() - positions, (1, 2))
    if not is_valid.all():
        raise InputError(
            f"{path}, row {rows_before + is_valid.argmin() + 1:,}: a row must be of one base or "
            "one CpG, with a strand of +, - or ., a coverage, and a frequency from 0 to 100%."
        )
    codes = table["code"] if "code" in table.column_names else pa.repeat("", len(table))
    if "name" in table.column_names:
        codes = pc.if_else(pc.is_in(table["name"], _OTHER_MODIFICATIONS), table["name"], "")
    columns = [table["chrom"], table["pos"], table["strand"], codes, table["coverage"], frequency]
    return pa.table(columns, schema=SCHEMA).filter(pa.array(coverage > 0))
