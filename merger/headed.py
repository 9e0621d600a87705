"""Join results that are SAM, BAM or VCF, under one header that unites their own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from gpushard.base import UsageError, console
from gpushard.formats import format_table, sam, streams
from gpushard.formats.format_table import Format
from gpushard.formats.headers import Header, Part
from gpushard.formats.protocols import HeadedFormat
from gpushard.formats.text import BOM
from gpushard.job import ResultKind, inputs
from gpushard.job.result_details import OrderDetails
from gpushard.merger import text
from gpushard.merger.results import Merge, Result


def can_write(results: Sequence[Result], format: Format) -> bool:
    if format.headed:
        return all(result.family == (format.text_form or format).name for result in results)
    return format.is_text and not format.json_rows and not format.text_test


def prepare(merge: Merge, results: Sequence[Result], format: Format) -> Iterator[bytes]:
    """The headers are united at once, and the bytes are made as they are read."""
    own = results[0].format if results else format
    assert own and own.headed
    if own.packed and format is format_table.LINES and not merge.name.endswith(format.suffixes):
        format = own  # a name that says nothing keeps the results' own form
    format.require()
    found = _headers(results)
    above = found
    if format.headed and not any(header.lines for header in found):
        above = list(_input_headers(merge, own.headed()))
    united = own.headed().unite(above, first_wins=merge.options.first_header)
    return _joined(merge, results, found, own.headed(), united, format)


def under_input_header(merge: Merge, chunks: Iterator[bytes], format: Format) -> Iterator[bytes]:
    """Results that are plain lines must be records of this format, and get the input's header."""
    assert format.headed
    module, head = format.headed(), b""
    while b"\n" not in head.lstrip() and (chunk := next(chunks, None)) is not None:
        head += chunk
    line = head.removeprefix(BOM).lstrip().partition(b"\n")[0]
    if module.HEADER_LINE.match(line):
        return chain([head], chunks)
    top = module.unite(list(_input_headers(merge, module)), first_wins=merge.options.first_header)
    if (line and not module.is_record(line)) or not top:
        problem = (
            "have no header, nor has the input one" if module.is_record(line) else "are not that"
        )
        raise UsageError(
            f"{merge.name} must be {format.name.upper()}, and results such as "
            f"{console.excerpt(line)} {problem}. They are kept: merge them into .tsv."
        )
    top = module.with_true_order(top, [(Header("", top), dict)])
    return chain([b"".join(line + b"\n" for line in top), head], chunks)


def _joined(
    merge: Merge,
    results: Sequence[Result],
    found: Sequence[Header],
    module: HeadedFormat,
    united: list[bytes],
    format: Format,
) -> Iterator[bytes]:
    shared = Header("", united)
    orders = [
        (
            header if header.lines else shared,
            partial(_order, result, None if header.lines else shared),
        )
        for result, header in zip(results, found, strict=True)
        if result.has_values
    ]
    top = module.with_true_order(united, orders)
    if format.packed:
        parts = [
            Part(
                header.origin,
                result.path,
                bool(result.format and result.format.packed),
                result.chunks,
            )
            for result, header in zip(results, found, strict=True)
        ]
        yield from format.packed().joined(
            top, parts, merge.draft.parent if merge.name else Path.cwd()
        )
    else:
        bodies = (_text(result, header) for result, header in zip(results, found, strict=True))
        yield from text.lines(b"".join(line + b"\n" for line in top), bodies)


def _module(result: Result) -> HeadedFormat:
    assert result.format and result.format.headed
    return result.format.headed()


def _headers(results: Sequence[Result]) -> list[Header]:
    """Each result's header. Lines that repeat are held in memory once."""
    seen: dict[bytes, bytes] = {}
    found = []
    for result in results:
        header = _module(result).header(result.path)
        lines = [seen.setdefault(line, line) for line in header.lines]
        found.append(replace(header, origin=f"shard {result.receipt.shard}", lines=lines))
    return found


def _order(result: Result, above: Header | None) -> dict[str, Any]:
    """The worker has noted it, unless it did not know the result's format or header."""
    if not above and result.receipt.kind not in (ResultKind.TEXT, ResultKind.BYTES):
        details = result.receipt.details
        return dict(details.order) if isinstance(details, OrderDetails) else {}
    try:
        return _module(result).survey(result.verified(), above).order
    except ValueError:  # a line that is no record has no place in any order
        return {}


def _text(result: Result, header: Header) -> Iterator[bytes]:
    if result.format and result.format.packed:
        result.format.require()
        return result.format.packed().text(result.verified())
    return result.after(header.size)


def _input_headers(merge: Merge, module: HeadedFormat) -> Iterator[Header]:
    """For records without a header, as a Python worker gives them."""
    for entry in (entry for entry in merge.plan.inputs if entry.kind == "file"):
        format, path = format_table.of_file(Path(entry.path)), Path(entry.path)
        if format and format.packed and module is sam:
            inputs.check_untouched(merge.job, entry)
            yield format.packed().header(path)
        elif not format or format.is_text or format.compression:
            inputs.check_untouched(merge.job, entry)
            lines = takewhile(module.HEADER_LINE.match, streams.opened(path))
            yield Header(entry.path, [line.rstrip(b"\r\n") for line in lines])
