"""Choose the writer of an output, from the kind of the results and the output's name.

An output is either written in the format that its name implies, or rejected.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from gpushard.base import Error, UsageError
from gpushard.formats import format_table, streams
from gpushard.formats.format_table import Format
from gpushard.job import ResultKind
from gpushard.job.result_details import TableForm
from gpushard.merger import parts, row_numbers, table_forms, text
from gpushard.merger.results import MergeRequest, Result

#: Either an iterator that produces the output's bytes lazily, or a function that writes the output
#: to the request's `temp_path`.
Writer = Iterator[bytes] | Callable[[], None]

#: The forms that make a Parquet dataset of -o FOLDER/. Lines stay one text file for each shard.
_TABLE_FORMS = (TableForm.COLUMNS, TableForm.ROWS)
_PARTS_ADVICE = "use -o FOLDER/ to save each shard's result as a numbered part"


def format_and_compression(name: str) -> tuple[Format, Format | None]:
    """Return the format that an output's name implies, and its compression or None."""
    format = format_table.for_file_name(name)
    path = PurePath(name)
    if format.compression:
        inner_format, _ = format_and_compression(path.stem)
        return inner_format, format
    if path.suffix.lower() in format.loose_suffixes:  # Text files use this suffix too.
        return format_table.LINES, None
    return format, None


def check_name(name: str, *, shard_count: int) -> None:
    """Reject, before any computing, an output name that no results could be merged into."""
    format, compression = format_and_compression(name)
    (compression or format).require()
    if compression and not format.is_text:
        raise UsageError(
            f"{name}: {format.name.upper()} cannot be compressed. Leave out the last suffix."
        )
    if format.is_opaque and not format.concatenates and shard_count > 1:
        tile_advice = ""
        if format.volume:
            tile_advice = " That format can be written only from tiles, with --tile."
        raise UsageError(
            f"{name}: gpushard cannot join results into {format.name.upper()}.{tile_advice} Choose "
            "a format that gpushard can write, such as .tsv, .parquet or .bam, and convert the "
            f"output afterwards. Alternatively, {_PARTS_ADVICE}."
        )


def prepare(request: MergeRequest) -> Writer:
    """Run every check that is possible before writing, and return the writer."""
    if request.plan.grid:
        from gpushard.merger.volumes import assembly

        return assembly.prepare(request)
    format, compression = format_and_compression(request.name)
    form = table_forms.common_form(request)
    if request.in_parts and (
        form in _TABLE_FORMS or request.options.part_size or format.part_format
    ):
        return _dataset_writer(request, form, format)
    if row_numbers.are_needed(request):
        row_numbers.check_name(f"{request.name}/" if request.in_parts else request.name)
    if form and not table_forms.are_final_text(request, form, format):
        return _loaded_worker_writer(request, form)
    if request.in_parts:
        return parts.prepare(request.results, request.temp_path)
    if _are_streams_to_concatenate(request, format):
        return _binary_writer(request, list(request.results), format)
    family, results = _common_family(request.results)
    first_format = results[0].format if results else None
    if family == ResultKind.BYTES or (first_format and first_format.is_opaque):
        return _binary_writer(request, results, compression or format)
    writer = _file_writer(request, family, results, format)
    may_lack_header = family in (ResultKind.TEXT, ResultKind.TABLE)
    return _with_header_and_compression(request, writer, may_lack_header=may_lack_header)


def _dataset_writer(request: MergeRequest, form: TableForm | None, named_format: Format) -> Writer:
    """Return the writer of a folder of tables. Its name may choose a format other than Parquet."""
    from gpushard.merger.tables import writers

    format = named_format if named_format.table else format_table.PARQUET
    if form:
        non_empty = [result for result in request.results if result.receipt.size]
        return writers.prepare(request, non_empty, form, format)
    family, results = _common_family(request.results)
    if family not in (None, ResultKind.TABLE):
        raise UsageError(
            f"The results are {family}, but a folder of tables needs columns. They are kept: merge "
            "them into a file, or into -o FOLDER/ without --part-size."
        )
    return _table_file_writer(request, results, format)


def _are_streams_to_concatenate(request: MergeRequest, format: Format) -> bool:
    """Return whether a command's Arrow streams go, unchanged, to an output of no known format."""
    formats = [result.format for result in request.results]
    are_streams = any(each and each.table and each.concatenates for each in formats)
    return are_streams and bool(request.name) and _has_unknown_suffix(request, format)


def _has_unknown_suffix(request: MergeRequest, format: Format) -> bool:
    # An output whose name has no known suffix is given the default format, which is LINES.
    return format is format_table.LINES and not request.name.endswith(format.suffixes)


def _with_header_and_compression(
    request: MergeRequest, writer: Writer, *, may_lack_header: bool
) -> Writer:
    """Add a header if the output is SAM or VCF. Compress the output if its name says so."""
    if callable(writer):
        return writer
    format, compression = format_and_compression(request.name)
    if format.headed and may_lack_header:
        from gpushard.merger import headed

        writer = headed.with_input_header(request, writer, format)
    if compression and compression.compression:
        return compression.compression().compressed(writer)
    return writer


def _loaded_worker_writer(request: MergeRequest, form: TableForm) -> Writer:
    """Return the writer for a loaded worker's results that have to be converted."""
    from gpushard.merger.tables import writers

    format, _ = format_and_compression(request.name)
    if request.in_parts or format.headed:
        if form in (TableForm.NULLS, TableForm.LINES):
            return _writer_via_text_files(request, TableForm.LINES, format)
        if form is TableForm.CALLS:
            return _writer_via_text_files(request, form, format)
    if not (format.is_text or format.arrays or format.table):
        raise _wrong_format_error(request, ResultKind.TABLE, format)
    non_empty = [result for result in request.results if result.receipt.size]
    writer = writers.prepare(request, non_empty, form, format)
    return _with_header_and_compression(request, writer, may_lack_header=True)


def _writer_via_text_files(request: MergeRequest, form: TableForm, format: Format) -> Writer:
    """Return a writer that converts each result to a text file, and then merges those files."""
    from gpushard.merger.tables import as_text_results

    def write() -> None:
        with as_text_results.converted(request, form, format) as text_request:
            writer = prepare(text_request)
            if request.is_early_check:
                return
            if callable(writer):
                writer()
            else:
                text.write_chunks(writer, request.temp_path)

    if request.is_early_check:  # The checks need the text files, so they run inside `write`.
        write()
    return write


def _file_writer(
    request: MergeRequest, family: str | None, results: list[Result], format: Format
) -> Writer:
    """Return the writer for a command's results, or for lines that need no conversion.

    `family` is None if all results are empty. The output's format then chooses the writer.
    """
    if family is None:
        are_tables = bool(format.arrays or format.table)
        are_headed = bool(format.packed)
    else:
        are_tables = family == ResultKind.TABLE
        are_headed = family not in (ResultKind.TABLE, ResultKind.TEXT)
    if are_tables:
        if format.is_text or format.arrays or format.table:
            return _table_file_writer(request, results, format)
    elif are_headed:
        from gpushard.merger import headed

        if headed.can_write(results, format):
            return headed.prepare(request, results, format)
    elif format.is_text:
        return text.prepare(request, format)
    raise _wrong_format_error(request, family, format)


def _table_file_writer(request: MergeRequest, results: list[Result], format: Format) -> Writer:
    """Return the writer for a command's array or Parquet files.

    Arrays are joined directly if the output holds arrays too. Everything else goes through Arrow.
    """
    results = [result for result in results if result.has_values] or results
    if all(result.format and result.format.arrays for result in results):
        from gpushard.merger import arrays

        columns = arrays.survey(results)
        if format.arrays:
            return arrays.prepare(request, results, columns, format)
    from gpushard.merger.tables import writers

    return writers.prepare(request, results, TableForm.COLUMNS, format)


def _binary_writer(request: MergeRequest, results: list[Result], format: Format) -> Writer:
    """Return the writer that concatenates binary results.

    Files of a container format are rejected, because concatenating them would give a broken file.
    """
    result_format = format_table.detect_file(results[0].path)
    has_unknown_suffix = _has_unknown_suffix(request, format)
    chunks = (chunk for result in results for chunk in result.chunks())
    if result_format and not result_format.concatenates:
        is_single_file = len(request.plan.shards) <= 1 and len(request.results) <= 1
        suits_name = has_unknown_suffix or format.magic == result_format.magic
        if is_single_file and suits_name:
            return chunks
        raise UsageError(
            f"The results are {result_format.name.upper()} files, which cannot be joined into one. "
            f"They are kept: {_PARTS_ADVICE}."
        )
    if format is result_format or has_unknown_suffix:
        return chunks
    if result_format and result_format.compression and result_format is not format_table.GZIP:
        # The output's name asks for another compression or for none, so decompress the results.
        chunks = (
            block for result in results for block in streams.read_blocks(result.verified_path())
        )
    if format.compression:
        return format.compression().compressed(chunks)
    if format.framing and not format.json_rows:
        return chunks
    raise _wrong_format_error(request, "binary", format)


def _wrong_format_error(request: MergeRequest, family: str | None, format: Format) -> UsageError:
    if format.arrays:
        needed = "arrays"
    elif format.table:
        needed = "columns"
    else:
        needed = f"{format.name.upper()} results"
    actual = "columns" if family == ResultKind.TABLE else (family or "empty")
    return UsageError(
        f"The results are {actual}, but a {PurePath(request.name).suffix} file needs {needed}. "
        "They are kept: merge them into another kind of file, such as .tsv."
    )


def _common_family(results: Sequence[Result]) -> tuple[str | None, list[Result]]:
    """Return the family that the results share, and the results to merge. Reject a mixture.

    Empty files are left out, and so are results of another family that have no records. The family
    is None if all results are empty files.
    """
    non_empty = [result for result in results if result.receipt.size]
    if not non_empty:
        return None, []
    deciding = [result for result in non_empty if result.has_values] or non_empty
    family = deciding[0].family
    for result in deciding:
        if result.family != family:
            raise Error(
                f"The results disagree: the result of shard {result.receipt.shard} is "
                f"{result.family}, but the result of shard {deciding[0].receipt.shard} is "
                f"{family}. They are kept: {_PARTS_ADVICE}."
            )
    to_merge = [
        result for result in non_empty if result.family == family or result.receipt.records_out
    ]
    return family, to_merge
