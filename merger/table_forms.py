"""Tell from the receipts what form a loaded worker's results have together."""

from gpushard.base import Error
from gpushard.formats.format_table import Format
from gpushard.job import Receipt, ResultKind
from gpushard.job.result_details import ArrowDetails, CellDetails, TableForm
from gpushard.merger.results import Merge

_WORDS = {
    TableForm.LINES: "lines",
    TableForm.ROWS: "values or tuples",
    TableForm.COLUMNS: "columns",
    TableForm.CALLS: "calls",
}


def of_results(merge: Merge) -> TableForm | None:
    """Return None for a command's results, and for results that are all empty files."""
    receipts = [result.receipt for result in merge.results if result.receipt.size]
    if merge.text_form is None or not receipts:
        return None
    telling = [receipt for receipt in receipts if receipt.records_out]
    if not telling:
        return max((_form_of(receipt, merge.text_form) for receipt in receipts), key=_is_named)
    form, first = TableForm.NULLS, telling[0]
    for receipt in telling:
        own = _form_of(receipt, merge.text_form)
        if (joined := form.joined(own)) is None:
            raise Error(
                f"The results disagree: that of shard {receipt.shard} is {_WORDS[own]}, but that "
                f"of shard {first.shard} is {_WORDS[form]}. Make the worker return one form, and "
                "run it with --restart."
            )
        if form is TableForm.NULLS:
            first = receipt
        form = joined
    return form


def are_final_text(merge: Merge, form: TableForm, format: Format) -> bool:
    """Whether the results are stored as the very text that the output is to hold."""
    if any(one.receipt.size and one.receipt.kind != ResultKind.TEXT for one in merge.results):
        return False
    if merge.in_parts:
        return True
    if format.arrays or format.table or format.json_rows:
        return False
    return form is TableForm.LINES or format.delimiter == "\t"


def _is_named(form: TableForm) -> bool:
    return form is TableForm.COLUMNS


def _form_of(receipt: Receipt, text_form: TableForm) -> TableForm:
    details = receipt.details
    if isinstance(details, ArrowDetails):
        return TableForm(details.form)
    if isinstance(details, CellDetails):
        if details.items is None:
            return TableForm.NULLS
        return TableForm.LINES if details.are_lines else TableForm.ROWS
    return text_form if receipt.kind == ResultKind.TEXT else TableForm.COLUMNS
