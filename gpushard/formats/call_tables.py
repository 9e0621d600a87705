"""deepsignal's calls as typed columns. As TSV without a header, they are deepsignal's own file."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow, number_text, result_tables
from gpushard.formats.arrow import Array, DataType, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.text import Lines, blocks

TYPES = {
    "chrom": pa.string(),
    "pos": pa.int64(),
    "strand": pa.string(),
    "pos_in_strand": pa.int64(),
    "read": pa.string(),
    "read_strand": pa.string(),
    "prob_0": pa.float32(),
    "prob_1": pa.float32(),
    "label": pa.int8(),
    "kmer": pa.string(),
}
_SITE_COLUMNS = 6


def of_sites(sites: NumpyArray, kmers: NumpyArray, probabilities: NumpyArray) -> Table:
    """Make calls. Each site is the first six cells of a feature row, with tabs between them."""
    labels = (probabilities[:, 1] > probabilities[:, 0]).astype(np.int8)
    computed = [probabilities[:, 0].copy(), probabilities[:, 1].copy(), labels]
    cells = _cells(sites.tolist(), _SITE_COLUMNS)
    return _table([*cells, *map(arrow.from_numpy, computed), arrow.of_bytes(kmers.tolist())])


def of_text(chunks: Iterator[bytes]) -> Iterator[Table]:
    """Read the calls that releases before format 5 stored as lines."""
    for block in blocks(lambda _: next(chunks, b""), Lines()):
        *site, prob_0, prob_1, label, kmer = _cells(block.split(b"\n")[:-1], len(TYPES))
        computed = [prob_0.cast(pa.float32()), prob_1.cast(pa.float32()), label.cast(pa.int8())]
        yield _table([*site, *computed, kmer])


def _cells(rows: Sequence[bytes], width: int) -> list[Array]:
    cells = pc.split_pattern(arrow.of_bytes(rows), "\t").flatten()
    return [arrow.taken(cells, np.arange(first, len(cells), width)) for first in range(width)]


def _table(arrays: Sequence[Array]) -> Table:
    columns = [
        result_tables.column(name, _typed(array, kind), ValueSource.CELLS, is_verbatim=True)
        for (name, kind), array in zip(TYPES.items(), arrays, strict=True)
    ]
    return arrow.table_of(columns, len(arrays[0]))


def _typed(array: Array, kind: DataType) -> Array:
    """A position that is not spelled as a plain integer, such as a dot, stays text."""
    if not arrow.is_bytes(array.type):
        return array
    text = arrow.text_if_valid(array)
    if arrow.is_text(kind):
        return text
    numbers = number_text.exact_numbers(text, kind)
    return text if numbers is None else numbers
