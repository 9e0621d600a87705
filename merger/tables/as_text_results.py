"""Turn stored lines and calls into text files, for the outputs that are made of files.

Those are a folder of parts, and the formats whose headers must be united, such as BAM.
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
from gpushard.merger.results import Merge, Result
from gpushard.merger.tables import writers


@contextmanager
def rewritten(merge: Merge, form: TableForm, format: Format) -> Iterator[Merge]:
    """Give the same merge, with results that are all text."""
    scratch = merge.results[0].folder if merge.is_trial else merge.draft.parent
    text_format = format_table.LINES if merge.in_parts else format.text_form or format
    alone = replace(merge, is_trial=True)  # so that no single result gets row numbers
    with storage.drafting(scratch) as folder:
        folder.mkdir()
        results = [_as_text(alone, one, form, text_format, folder) for one in merge.results]
        yield replace(merge, results=results)


def _as_text(merge: Merge, result: Result, form: TableForm, format: Format, folder: Path) -> Result:
    if result.receipt.kind == ResultKind.TEXT:
        return result
    chunks = writers.prepare(merge, [result], form, format)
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
