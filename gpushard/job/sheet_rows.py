"""A sample's row of a sample sheet, and the placeholders such as {sheet.tissue} that it fills."""

import re
from collections.abc import Iterator, Mapping

from gpushard.base import UsageError
from gpushard.job import datasets, plan as plans
from gpushard.job.paths import Job
from gpushard.job.plan import Plan

#: The cells of one row, by the normalised names of their columns.
Row = Mapping[str, str]

PREFIX = "sheet."
#: Matches {sheet.COLUMN}, and also {sheet.COLUMN:text}, which only a parameter treats differently.
PLACEHOLDER = re.compile(r"\{sheet\.(?P<column>\w+)(?P<as_text>:text)?\}")


def column_name(title: str) -> str:
    """Normalise a column's title: "sample_id" for "Sample ID"."""
    return re.sub(r"\W+", "_", title.lower()).strip("_")


def row_of(plan: Plan) -> Row | None:
    """Return the row that a sample's plan was made from, or None if there is no sheet."""
    row: Row | None = plan.options.get("row")
    return row


def sample_plans(job: Job, plan: Plan) -> Iterator[Plan]:
    """Yield the plan of each sample of a job's sheet. Yield nothing if there is no sheet."""
    if plan.options.get("from_sheet"):
        for sample in datasets.list_datasets(job, plan):
            yield plans.load(sample.job)


def all_cells(job: Job, plan: Plan) -> Iterator[str]:
    """Yield COLUMN=CELL for every cell of a job's sheet. Yield nothing if there is no sheet."""
    for sample_plan in sample_plans(job, plan):
        row = row_of(sample_plan) or {}
        yield from (f"{column}={text}" for column, text in row.items())


def cell(row: Row | None, column: str) -> str:
    """Return the cell that {sheet.`column`} stands for. Raise UsageError if there is none."""
    if row is None:
        raise UsageError(f"{{{PREFIX}{column}}} is filled in only for a job with --sheet.")
    if column_name(column) not in row:
        raise UsageError(
            f"{{{PREFIX}{column}}} names no column of the sheet. Its columns are {', '.join(row)}."
        )
    return row[column_name(column)]


def fill_in(text: str, row: Row | None) -> str:
    """Replace each placeholder in a text with its cell."""
    return PLACEHOLDER.sub(lambda match: cell(row, match["column"]), text)
