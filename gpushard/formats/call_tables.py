"""Build typed tables of deepsignal's methylation calls.

When such a table is written as TSV without a header, the result is deepsignal's own output format.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpushard.formats import arrow, number_text, result_tables
from gpushard.formats.arrow import Array, DataType, NumpyArray, Table
from gpushard.formats.result_tables import ValueSource
from gpushard.formats.text import Lines, record_blocks

#: The columns of a call, in order, and their types.
COLUMN_TYPES = {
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
#: The name of an optional further column, which holds the label that the site is known to have.
TRUE_LABEL = "true_label"
#: The number of leading columns that identify the site.
_SITE_COLUMNS = 6


def from_probabilities(
    sites: NumpyArray,
    kmers: NumpyArray,
    probabilities: NumpyArray,
    true_labels: NumpyArray | None = None,
) -> Table:
    """Build a table of calls from a model's output.

    Args:
        sites: For each call, the first six cells of its feature row, as tab-separated bytes.
        kmers: For each call, the bases around the site, as bytes.
        probabilities: For each call, the probabilities of label 0 and label 1.
        true_labels: For each call, the value of the column `TRUE_LABEL`, if that is wanted.
    """
    prob_0 = probabilities[:, 0].copy()
    prob_1 = probabilities[:, 1].copy()
    labels = (prob_1 > prob_0).astype(np.int8)
    site_columns = _split_columns(sites.tolist(), _SITE_COLUMNS)
    computed_columns = [arrow.from_numpy(array) for array in (prob_0, prob_1, labels)]
    arrays = [*site_columns, *computed_columns, arrow.from_bytes(kmers.tolist())]
    if true_labels is None:
        return _build_table(COLUMN_TYPES, arrays)
    column_types = COLUMN_TYPES | {TRUE_LABEL: pa.int8()}
    return _build_table(column_types, [*arrays, arrow.from_numpy(true_labels)])


def from_legacy_text(chunks: Iterator[bytes]) -> Iterator[Table]:
    """Read calls that are stored as lines, as in job folders before version 5 of their format."""
    for block in record_blocks(lambda _: next(chunks, b""), Lines()):
        lines = block.split(b"\n")[:-1]
        *site_columns, prob_0, prob_1, label, kmer = _split_columns(lines, len(COLUMN_TYPES))
        computed_columns = [
            prob_0.cast(pa.float32()),
            prob_1.cast(pa.float32()),
            label.cast(pa.int8()),
        ]
        yield _build_table(COLUMN_TYPES, [*site_columns, *computed_columns, kmer])


def _split_columns(rows: Sequence[bytes], width: int) -> list[Array]:
    """Split rows of `width` tab-separated cells into binary columns."""
    cells = pc.split_pattern(arrow.from_bytes(rows), "\t").flatten()
    return [
        arrow.take_values(cells, np.arange(column, len(cells), width)) for column in range(width)
    ]


def _build_table(column_types: Mapping[str, DataType], arrays: Sequence[Array]) -> Table:
    columns = []
    for (name, data_type), array in zip(column_types.items(), arrays, strict=True):
        parsed = _parse_column(array, data_type)
        columns.append(
            result_tables.build_column(name, parsed, ValueSource.CELLS, is_verbatim=True)
        )
    return arrow.build_table(columns, len(arrays[0]))


def _parse_column(array: Array, data_type: DataType) -> Array:
    """Parse a binary column as `data_type`. Any other column is returned unchanged.

    A column of positions stays text if any position is not a plain integer, such as ".".
    """
    if not arrow.is_bytes(array.type):
        return array
    text = arrow.text_if_valid(array)
    if arrow.is_text(data_type):
        return text
    numbers = number_text.parse_exactly(text, data_type)
    return text if numbers is None else numbers
