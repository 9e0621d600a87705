"""Join results that are SAM, BAM or VCF, under one header that unites the results' headers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path

from gpushard.base import UsageError, console
from gpushard.base.json_types import JsonObject
from gpushard.formats import format_table, sam, streams
from gpushard.formats.format_table import Format
from gpushard.formats.headers import Header, Part
from gpushard.formats.protocols import HeadedFormat
from gpushard.formats.text import BOM
from gpushard.job import ResultKind, inputs
from gpushard.job.result_details import OrderDetails
from gpushard.merger import text
from gpushard.merger.results import MergeRequest, Result


def can_write(results: Sequence[Result], format: Format) -> bool:
    """Return whether the results can be written in `format`.

    For example, SAM and BAM results can be written as SAM, as BAM or as plain text, but not as VCF.
    """
    if format.headed:
        family = (format.text_form or format).name
        return all(result.family == family for result in results)
    return format.is_text and not format.json_rows and not format.text_test


def prepare(request: MergeRequest, results: Sequence[Result], format: Format) -> Iterator[bytes]:
    """Unite the headers now, and return an iterator that produces the output lazily."""
    result_format = results[0].format if results else format
    assert result_format and result_format.headed
    # An output whose name has no known suffix is given the default format, which is LINES.
    has_unknown_suffix = format is format_table.LINES and not request.name.endswith(format.suffixes)
    if result_format.packed and has_unknown_suffix:
        format = result_format
    format.require()
    result_headers = _read_headers(results)
    module = result_format.headed()
    headers_to_unite = result_headers
    if format.headed and not any(header.lines for header in result_headers):
        headers_to_unite = list(_input_headers(request, module))
    united = module.unite(headers_to_unite, first_wins=request.options.first_header)
    return _output_chunks(request, results, result_headers, module, united, format)


def with_input_header(
    request: MergeRequest, chunks: Iterator[bytes], format: Format
) -> Iterator[bytes]:
    """Put the input's header before plain lines, unless the lines begin with a header.

    Raise UsageError if the first line is not a record of `format`, or if the input has no header.
    """
    assert format.headed
    module = format.headed()
    head = b""
    for chunk in chunks:
        head += chunk
        if b"\n" in head.lstrip():
            break
    first_line, _, _ = head.removeprefix(BOM).lstrip().partition(b"\n")
    if module.HEADER_LINE.match(first_line):
        return chain([head], chunks)
    input_headers = list(_input_headers(request, module))
    header_lines = module.unite(input_headers, first_wins=request.options.first_header)
    format_name = format.name.upper()
    if first_line and not module.is_record(first_line):
        raise UsageError(
            f"{request.name} must be {format_name}, but results such as "
            f"{console.excerpt(first_line)} are not {format_name} records. The results are kept: "
            "merge them into .tsv."
        )
    if not header_lines:
        example = f", such as {console.excerpt(first_line)}," if first_line else ""
        raise UsageError(
            f"{request.name} must be {format_name}, which needs a header. The results{example} "
            "have no header, and neither does the input. The results are kept: merge them into "
            ".tsv."
        )
    # Nothing is known about the order of the lines, so the header must not claim an order.
    header_lines = module.with_true_order(header_lines, [(Header("", header_lines), _unsorted)])
    return chain([_join_lines(header_lines), head], chunks)


def _unsorted() -> JsonObject:
    """Return the `Survey.order` of records that are not known to be sorted in any way."""
    return {}


def _output_chunks(
    request: MergeRequest,
    results: Sequence[Result],
    headers: Sequence[Header],
    module: HeadedFormat,
    united_lines: list[bytes],
    format: Format,
) -> Iterator[bytes]:
    """Yield the united header with a corrected sort order, and then the records of all results."""
    results_and_headers = list(zip(results, headers, strict=True))
    united_header = Header("", united_lines)
    orders: list[tuple[Header, Callable[[], JsonObject]]] = []
    for result, header in results_and_headers:
        if not result.has_values:
            continue
        if header.lines:
            orders.append((header, partial(_record_order, result, None)))
        else:
            orders.append((united_header, partial(_record_order, result, united_header)))
    header_lines = module.with_true_order(united_lines, orders)
    if format.packed:
        parts = [_as_part(result, header) for result, header in results_and_headers]
        scratch = request.temp_path.parent if request.name else Path.cwd()
        yield from format.packed().joined(header_lines, parts, scratch)
    else:
        bodies = (_records_as_text(result, header) for result, header in results_and_headers)
        yield from text.concatenate(_join_lines(header_lines), bodies)


def _as_part(result: Result, header: Header) -> Part:
    is_packed = bool(result.format and result.format.packed)
    return Part(header.origin, result.path, is_packed, result.chunks)


def _join_lines(lines: Sequence[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)


def _format_module(result: Result) -> HeadedFormat:
    assert result.format and result.format.headed
    return result.format.headed()


def _read_headers(results: Sequence[Result]) -> list[Header]:
    """Return each result's header. Equal lines share one object, to save memory."""
    interned: dict[bytes, bytes] = {}
    headers = []
    for result in results:
        header = _format_module(result).header(result.path)
        lines = []
        for line in header.lines:
            lines.append(interned.setdefault(line, line))
        headers.append(replace(header, origin=f"shard {result.receipt.shard}", lines=lines))
    return headers


def _record_order(result: Result, substitute_header: Header | None) -> JsonObject:
    """Return how a result's records are sorted.

    The order is normally saved in the receipt. The whole result must be read to find the order if
    the worker did not recognise the result's format, or if the result has no header of its own.
    In the second case, `substitute_header` is the header to use.
    """
    if not substitute_header and result.receipt.kind not in (ResultKind.TEXT, ResultKind.BYTES):
        details = result.receipt.details
        return dict(details.order) if isinstance(details, OrderDetails) else {}
    try:
        return _format_module(result).survey(result.verified_path(), substitute_header).order
    except ValueError:  # Some line is not a record, so the result is not sorted in any way.
        return {}


def _records_as_text(result: Result, header: Header) -> Iterator[bytes]:
    if result.format and result.format.packed:
        result.format.require()
        return result.format.packed().text(result.verified_path())
    return result.chunks_from(header.size)


def _input_headers(request: MergeRequest, module: HeadedFormat) -> Iterator[Header]:
    """Yield each input file's header. The headers are used if the results have no header."""
    for entry in request.plan.inputs:
        if entry.kind != "file":
            continue
        format = format_table.detect_file(entry.file)
        if format and format.packed and module is sam:
            inputs.check_untouched(request.job, entry)
            yield format.packed().header(Path(entry.path))
        elif not format or format.is_text or format.compression:
            inputs.check_untouched(request.job, entry)
            lines = takewhile(module.HEADER_LINE.match, streams.open_decompressed(entry.file))
            yield Header(entry.name, [line.rstrip(b"\r\n") for line in lines])
