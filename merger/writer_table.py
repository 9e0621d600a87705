"""Choose the writer of an output, by the kind of the results and by the output's name.

An output's name is a promise: it is written in that format, or refused.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from gpushard.base import Error, UsageError
from gpushard.formats import format_table, streams
from gpushard.formats.format_table import Format
from gpushard.job import ResultKind
from gpushard.job.result_details import TableForm
from gpushard.merger import parts, row_numbers, table_forms, text
from gpushard.merger.results import Merge, Result

#: An output's bytes, which are made as they are read; or a function that writes the draft.
Writer = Iterator[bytes] | Callable[[], None]

_PARTS = "-o FOLDER/ keeps each shard's result as a numbered part"


def check_name(name: str, *, shards: int) -> None:
    """Refuse, before any computing, an output that no results could be merged into."""
    format, compression = formats_of(name)
    (compression or format).require()
    if compression and not format.is_text:
        raise UsageError(
            f"{name}: {format.name.upper()} cannot be compressed. Leave out the last suffix."
        )
    if format.is_opaque and not format.concatenates and shards > 1:
        tiles = " It can be made of tiles, with --tile." if format.volume else ""
        raise UsageError(
            f"{name}: gpushard cannot join results into {format.name.upper()}.{tiles} Name a "
            f"format that it writes, such as .tsv, .parquet or .bam, and convert that. Or {_PARTS}."
        )


def prepare(merge: Merge) -> Writer:
    """Make every check that can be made before writing, and return what will write."""
    if merge.plan.grid:
        from gpushard.merger.volumes import assembly

        return assembly.prepare(merge)
    if row_numbers.are_needed(merge):
        row_numbers.check_name(merge.name + "/" * merge.in_parts)
    format, compression = formats_of(merge.name)
    form = table_forms.of_results(merge)
    if form and not table_forms.are_final_text(merge, form, format):
        return _of_tables(merge, form)
    if merge.in_parts:
        return parts.prepare(merge.results, merge.draft)
    kind, filled = _agreed(merge.results)
    if kind == ResultKind.BYTES or (filled and filled[0].format and filled[0].format.is_opaque):
        return _binary(merge, filled, compression or format)
    writer = _of_files(merge, kind, filled, format)
    return _finished(merge, writer, lacks_header=kind in (ResultKind.TEXT, ResultKind.TABLE))


def _finished(merge: Merge, writer: Writer, *, lacks_header: bool) -> Writer:
    """Give a text the header that its format needs, and compress it."""
    format, compression = formats_of(merge.name)
    if callable(writer):
        return writer
    if format.headed and lacks_header:
        from gpushard.merger import headed

        writer = headed.under_input_header(merge, writer, format)
    if compression and compression.compression:
        return compression.compression().compressed(writer)
    return writer


def _of_tables(merge: Merge, form: TableForm) -> Writer:
    """Return the writer for a loaded worker's results."""
    from gpushard.merger.tables import writers

    format, _ = formats_of(merge.name)
    are_lines = form in (TableForm.NULLS, TableForm.LINES)
    if (merge.in_parts or format.headed) and (are_lines or form is TableForm.CALLS):
        return _through_text(merge, TableForm.LINES if are_lines else form, format)
    if merge.in_parts:
        raise UsageError(
            "These results are columns, not files, so -o must name a file, such as out.parquet."
        )
    if not (format.is_text or format.arrays or format.table):
        raise _mismatch(merge, ResultKind.TABLE, format)
    filled = [result for result in merge.results if result.receipt.size]
    return _finished(merge, writers.prepare(merge, filled, form, format), lacks_header=True)


def _through_text(merge: Merge, form: TableForm, format: Format) -> Writer:
    from gpushard.merger.tables import as_text_results

    def write() -> None:
        with as_text_results.rewritten(merge, form, format) as of_text:
            writer = prepare(of_text)
            if merge.is_trial:
                return
            if callable(writer):
                writer()
            else:
                text.write_chunks(writer, merge.draft)

    if merge.is_trial:
        write()
    return write


def _of_files(merge: Merge, kind: str | None, filled: list[Result], format: Format) -> Writer:
    """Return the writer for a command's results, and for lines that are stored as they are."""
    if kind == ResultKind.TABLE or (kind is None and (format.arrays or format.table)):
        if format.is_text or format.arrays or format.table:
            return _of_table_files(merge, filled, format)
    elif kind not in (ResultKind.TEXT, None) or (format.packed and kind is None):
        from gpushard.merger import headed

        if headed.can_write(filled, format):
            return headed.prepare(merge, filled, format)
    elif format.is_text:
        return text.joined(merge, format)
    raise _mismatch(merge, kind, format)


def _of_table_files(merge: Merge, filled: list[Result], format: Format) -> Writer:
    """Arrays that go into a file of arrays are joined as they are. All else goes through Arrow."""
    filled = [result for result in filled if result.has_values] or filled
    if all(result.format and result.format.arrays for result in filled):
        from gpushard.merger import arrays

        columns = arrays.survey(filled)
        if format.arrays:
            return arrays.prepare(merge, filled, columns, format)
    from gpushard.merger.tables import writers

    return writers.prepare(merge, filled, TableForm.COLUMNS, format)


def _binary(merge: Merge, filled: list[Result], format: Format) -> Writer:
    """Raw bytes are joined as they are. A container is not, as that would make a broken file."""
    own = format_table.of_file(filled[0].path)
    unnamed = format is format_table.LINES and not merge.name.endswith(format.suffixes)
    raw = (chunk for result in filled for chunk in result.chunks())
    if own and not own.concatenates:
        are_several = len(merge.plan.shards) > 1 or len(merge.results) > 1
        if are_several or not (unnamed or format.magic == own.magic):
            raise UsageError(
                f"The results are {own.name.upper()} files, which cannot be joined into one. They "
                f"are kept: {_PARTS}."
            )
        return raw
    if format is own or unnamed:
        return raw
    if own and own.compression and own is not format_table.GZIP:
        raw = (block for result in filled for block in streams.blocks(result.verified()))
    if format.compression:
        return format.compression().compressed(raw)
    if format.framing and not format.json_rows:
        return raw
    raise _mismatch(merge, "binary", format)


def formats_of(name: str) -> tuple[Format, Format | None]:
    """The format that an output's name asks for, and the compression around it."""
    format, path = format_table.for_name(name), PurePath(name)
    if format.compression:
        return formats_of(path.stem)[0], format
    return format_table.LINES if path.suffix.lower() in format.loose_suffixes else format, None


def _mismatch(merge: Merge, kind: str | None, format: Format) -> UsageError:
    needs = (
        "arrays"
        if format.arrays
        else "columns"
        if format.table
        else f"{format.name.upper()} results"
    )
    found = "columns" if kind == ResultKind.TABLE else kind or "empty"
    return UsageError(
        f"The results are {found}, and a {PurePath(merge.name).suffix} file needs {needs}. They "
        "are kept: merge them into another kind of file, such as .tsv."
    )


def _agreed(results: Sequence[Result]) -> tuple[str | None, list[Result]]:
    """The kind of the results, and those that are not empty files."""
    filled = [one for one in results if one.receipt.size]
    # A result without records agrees with any kind.
    telling = [one for one in filled if one.has_values] or filled
    kinds = [one.family for one in telling]
    for result, kind in zip(telling, kinds, strict=True):
        if kind != kinds[0]:
            raise Error(
                f"The results disagree: that of shard {result.receipt.shard} is {kind}, but "
                f"that of shard {telling[0].receipt.shard} is {kinds[0]}. They are kept: {_PARTS}."
            )
    matching = [one for one in filled if one.family == kinds[0] or one.receipt.records_out]
    return next(iter(kinds), None), matching
