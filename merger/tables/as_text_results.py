"""Convert stored lines and calls to text files, for the writers that work on files.

Two kinds of output need text files: a folder of parts, and a format such as BAM whose headers must
be united.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gpushard.base import storage
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.job import ResultKind
from gpushard.job.result_details import ResultDetails, TableForm
from gpushard.merger import text
from gpushard.merger.results import MergeRequest, Result
from gpushard.merger.tables import writers


@contextmanager
def converted(request: MergeRequest, form: TableForm, format: Format) -> Iterator[MergeRequest]:
    """Provide a copy of the request in which every result is a text file, temporary if need be."""
    scratch = request.results[0].folder if request.is_early_check else request.temp_path.parent
    text_format = format_table.LINES if request.in_parts else (format.text_form or format)
    # Row numbers must not be added to each result separately. Marking the request as an early check
    # turns them off.
    unnumbered = replace(request, is_early_check=True)
    with storage.drafting(scratch) as folder:
        folder.mkdir()
        results = [
            _write_as_text(unnumbered, result, form, text_format, folder)
            for result in request.results
        ]
        yield replace(request, results=results)


def _write_as_text(
    request: MergeRequest, result: Result, form: TableForm, format: Format, folder: Path
) -> Result:
    """Write a result into `folder` as text, unless it is text already. Return the text result."""
    if result.receipt.kind == ResultKind.TEXT:
        return result
    chunks = writers.prepare(request, [result], form, format)
    assert not callable(chunks)
    size, checksum = text.write_chunks(chunks, folder / result.label)
    receipt = replace(
        result.receipt,
        kind=ResultKind.TEXT,
        details=ResultDetails(),
        file=result.label,
        size=size,
        checksum=checksum,
    )
    return Result(receipt, folder)
