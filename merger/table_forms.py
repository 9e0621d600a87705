"""Work out from the receipts which `TableForm` a loaded worker's results have in common."""

from gpushard.base import Error
from gpushard.formats.format_table import Format
from gpushard.job import Receipt, ResultKind
from gpushard.job.result_details import ArrowDetails, CellDetails, TableForm
from gpushard.merger.results import MergeRequest

_DESCRIPTIONS = {
    TableForm.LINES: "lines",
    TableForm.ROWS: "values or tuples",
    TableForm.COLUMNS: "columns",
    TableForm.CALLS: "calls",
}


def common_form(request: MergeRequest) -> TableForm | None:
    """Return the form of all results together, and raise an error if their forms conflict.

    Return None if the results come from a command, or if all results are empty files.
    """
    receipts = [result.receipt for result in request.results if result.receipt.size]
    if request.text_form is None or not receipts:
        return None
    with_records = [receipt for receipt in receipts if receipt.records_out]
    if not with_records:
        # Prefer named columns, because they give even an empty output a header or a schema.
        forms = [_form_of(receipt, request.text_form) for receipt in receipts]
        return TableForm.COLUMNS if TableForm.COLUMNS in forms else forms[0]
    common = TableForm.NULLS
    deciding_receipt = with_records[0]
    for receipt in with_records:
        form = _form_of(receipt, request.text_form)
        joined = common.joined(form)
        if joined is None:
            raise Error(
                f"The results disagree: shard {receipt.shard} has {_DESCRIPTIONS[form]}, but shard "
                f"{deciding_receipt.shard} has {_DESCRIPTIONS[common]}. Make the worker return the "
                "same form for every shard, and run it again with --restart."
            )
        if common is TableForm.NULLS:
            deciding_receipt = receipt
        common = joined
    return common


def are_final_text(request: MergeRequest, form: TableForm, format: Format) -> bool:
    """Return whether the results are already stored as the text that the output must hold."""
    receipts = (result.receipt for result in request.results)
    if any(receipt.size and receipt.kind != ResultKind.TEXT for receipt in receipts):
        return False
    if request.in_parts:
        return True
    if format.arrays or format.table or format.json_rows:
        return False
    return form is TableForm.LINES or format.delimiter == "\t"


def _form_of(receipt: Receipt, text_form: TableForm) -> TableForm:
    """Return one result's form. A result that is stored as text has the form `text_form`."""
    details = receipt.details
    if isinstance(details, ArrowDetails):
        return TableForm(details.form)
    if isinstance(details, CellDetails):
        if details.items is None:
            return TableForm.NULLS
        return TableForm.LINES if details.are_lines else TableForm.ROWS
    return text_form if receipt.kind == ResultKind.TEXT else TableForm.COLUMNS
