"""Read the methylation calls of deepsignal and its successors, from TSV, CSV or Parquet."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpushard.base import InputError
from gpushard.formats import arrow, call_tables, format_table, streams
from gpushard.formats.arrow import Array, DataType, NumpyArray
from gpushard.formats.call_tables import TRUE_LABEL
from gpushard.formats.format_table import Format
from gpushard.formats.text import check_text

#: The columns that `read` always returns, and their types.
SCHEMA = pa.schema(
    {
        name: pa.float64() if pa.types.is_floating(data_type) else data_type
        for name, data_type in call_tables.COLUMN_TYPES.items()
    }
)
_SCHEMA_WITH_TRUTH = SCHEMA.append(pa.field(TRUE_LABEL, pa.int8()))
#: The columns that a typed table may lack. They are then null.
_OPTIONAL_COLUMNS = ("read", "read_strand")
#: The contig names of a call that has no place in the genome.
_NO_CONTIG = pa.array([".", "*"])
#: The text of a missing number.
_MISSING = "."
_CSV_BLOCK_BYTES = 1 << 22


class _LastByteStream(io.RawIOBase):
    """A wrapper of a stream that remembers the last byte that was read."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self.last_byte = b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        if data:
            self.last_byte = data[-1:]
        return data


def read(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield the calls in a file or a pipe.

    The batches have the columns of `SCHEMA`, followed by `TRUE_LABEL` if the file has that column.
    """
    format = format_table.detect_file(path) if path.is_file() else None
    if format and format.packed:
        raise InputError(
            f"{path} is {format.name.upper()}, not a table of deepsignal's calls. To count the "
            "modifications in its MM and ML tags, use `modkit pileup`."
        )
    if format and not (format.table or format.compression or format.is_text):
        raise _wrong_format_error(path, format.name.upper())
    batches = _read_table(path, format) if format and format.table else _read_text(path)
    rows_read = 0
    for batch in batches:
        is_valid = _has_valid_values(batch)
        if not is_valid.all():
            raise InputError(
                f"{path}, row {rows_read + is_valid.argmin() + 1:,}: the probabilities must be "
                "from 0 to 1, and the label must be 0 or 1."
            )
        rows_read += len(batch)
        yield batch


def _wrong_format_error(path: Path, format_name: str) -> InputError:
    return InputError(
        f"{path} is {format_name}, but calls are read only from TSV, CSV and Parquet. Merge the "
        "job into one of those."
    )


def without_unplaced(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return only the calls that have a contig and a position."""
    has_position = pc.greater_equal(batch["pos"], 0).fill_null(fill_value=False)
    lacks_contig = pc.is_in(batch["chrom"], _NO_CONTIG)
    is_placed = pc.and_not(has_position, lacks_contig)
    return batch.filter(is_placed) if is_placed.false_count else batch


def _has_valid_values(batch: pa.RecordBatch) -> NumpyArray:
    """Return, for each row, whether both probabilities are from 0 to 1 and each label is 0 or 1."""
    # Nulls become NaN here, which fails every comparison.
    is_valid = np.ones(len(batch), bool)
    for name in {"label", TRUE_LABEL}.intersection(batch.schema.names):
        label = batch[name].to_numpy(zero_copy_only=False)
        is_valid &= (label == 0) | (label == 1)
    for name in ("prob_0", "prob_1"):
        probability = batch[name].to_numpy(zero_copy_only=False)
        is_valid &= np.abs(probability - 0.5) <= 0.5
    return is_valid


def _read_table(path: Path, format: Format) -> Iterator[pa.RecordBatch]:
    assert format.table
    file_schema, groups = format.table().describe(path)
    if not any(rows for rows, _ in groups):
        raise InputError(f"{path} is empty: it holds no calls.")
    schema = _SCHEMA_WITH_TRUTH if TRUE_LABEL in file_schema.names else SCHEMA
    present = [name for name in schema.names if name in file_schema.names]
    if missing := [name for name in schema.names if name not in (*present, *_OPTIONAL_COLUMNS)]:
        raise InputError(f"{path} does not hold deepsignal's calls: it has no column {missing[0]}.")
    for table in format.table().read(path, None, present):
        columns = []
        for field in schema:
            column = table[field.name] if field.name in present else pa.nulls(len(table))
            try:
                columns.append(_cast_like_text(column, field.type))
            except arrow.CONVERSION_ERRORS as error:
                raise InputError(f"{path} does not hold deepsignal's calls: {error}") from None
        yield from pa.Table.from_arrays(columns, schema=schema).to_batches()


def _cast_like_text(column: Array, data_type: DataType) -> Array:
    """Cast a column to the values that reading the same calls from a TSV file would give."""
    if column.type == pa.float32():
        # Use the digits that a TSV file has, so that both formats give the same sums.
        column = column.cast(pa.string())
    if arrow.is_text(column.type) and not arrow.is_text(data_type):
        column = pc.if_else(pc.equal(column, _MISSING), None, column)
    return column.cast(data_type)


def _read_text(path: Path) -> Iterator[pa.RecordBatch]:
    stream = streams.open_decompressed(path)
    head = stream.peek()
    check_text(head, str(path))
    if not head.strip():
        raise InputError(f"{path} is empty: it holds no calls.")
    if head.startswith(b'{"'):
        raise _wrong_format_error(path, "JSON")
    tracked_stream = _LastByteStream(stream)
    is_uncompressed_file = path.is_file() and not format_table.detect_file(path)
    if is_uncompressed_file:
        # pyarrow reads such a file directly, so the wrapper will not see the last byte.
        with open(path, "rb") as file:
            file.seek(-1, io.SEEK_END)
            tracked_stream.last_byte = file.read()
    delimiter = "\t" if b"\t" in head else ","
    first_line, _, _ = head.lstrip().partition(b"\n")
    has_truth = first_line.count(delimiter.encode()) + 1 == len(_SCHEMA_WITH_TRUTH)
    rows_read = 0
    last_two_kmers: list[str] = []
    try:
        source = pa.OSFile(str(path)) if is_uncompressed_file else tracked_stream
        for batch in _open_csv(source, delimiter, _SCHEMA_WITH_TRUTH if has_truth else SCHEMA):
            rows_read += len(batch)
            last_two_kmers = (last_two_kmers + batch["kmer"][-2:].to_pylist())[-2:]
            yield batch
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{path} is cut off, or does not hold deepsignal's 10 tab-separated columns of calls "
            f"without a header: {str(error)[:200]}"
        ) from None
    if has_truth or tracked_stream.last_byte in b"\r\n":
        return
    # A last row without a line end is complete only if its k-mer is as long as the previous k-mer.
    if len(last_two_kmers) < 2 or len(last_two_kmers[1]) < len(last_two_kmers[0]):
        raise InputError(f"{path} is cut off: its last row, {rows_read:,}, has no line end.")


def _open_csv(
    source: pa.OSFile | io.RawIOBase, delimiter: str, schema: pa.Schema
) -> pyarrow.csv.CSVStreamingReader:
    read_options = pyarrow.csv.ReadOptions(
        column_names=schema.names, use_threads=False, block_size=_CSV_BLOCK_BYTES
    )
    parse_options = pyarrow.csv.ParseOptions(delimiter=delimiter)
    convert_options = pyarrow.csv.ConvertOptions(column_types=schema, null_values=[_MISSING])
    return pyarrow.csv.open_csv(source, read_options, parse_options, convert_options)
