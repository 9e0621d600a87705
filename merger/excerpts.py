"""Show the start of one result, as text for a person."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from gpushard.base import Error, storage
from gpushard.job import Receipt, ResultKind
from gpushard.job.result_details import TableForm
from gpushard.merger import merging
from gpushard.merger.results import Result

_MAX_BYTES = 1 << 20
_MAX_LINE_LENGTH = 300


def first_lines(origin: merging.ResultOrigin, receipt: Receipt, count: int) -> list[str]:
    """Return a result's first lines as a TSV output would have them, or the names of its files.

    Return an empty list if the result has no such form, or cannot be read.
    """
    result = Result(receipt, origin.generation.results(origin.job).path)
    with suppress(Error, OSError):
        if receipt.kind == ResultKind.FOLDER:
            files = storage.files_under(result.path)[:count]
            return [str(file.relative_to(result.path)) for file in files]
        if origin.text_form is TableForm.FILES:
            return _returned_names(result, count)
        if not origin.plan.grid and receipt.kind != ResultKind.BYTES:
            chunks = merging.as_text(replace(origin, is_for_comparing=True), result)
            return _lines_of(chunks, count)
    return []


def _returned_names(result: Result, count: int) -> list[str]:
    from gpushard.merger import returned_files

    return [name for name, _ in islice(returned_files.stored_files([result]), count)]


def _lines_of(chunks: Iterable[bytes], count: int) -> list[str]:
    start = b""
    for chunk in chunks:
        start += chunk
        if start.count(b"\n") >= count or len(start) >= _MAX_BYTES:
            break
    lines = [line.decode(errors="replace") for line in start.splitlines()[:count]]
    return [
        line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}..." for line in lines
    ]
