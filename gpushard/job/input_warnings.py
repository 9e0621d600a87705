"""Warnings about input files that a model skipped, or could use only in part.

Each shard saves its own list of warnings. A run gathers the lists into one file, and counts the
warnings by reason. This module also gives the warnings that concern the results themselves.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpushard.base import console, storage
from gpushard.job.result_details import ArrowDetails, ResultKind
from gpushard.job.results import Listing, Receipt, ResultFolder


class InputWarning(NamedTuple):
    """An input file that could not be used in full, and the reason."""

    path: str
    reason: str


def save(results: ResultFolder, shard: int, warnings: Sequence[InputWarning]) -> dict[str, int]:
    """Save a shard's warnings, and return their counts by reason for the shard's receipt.

    Call this function before the shard is published.
    """
    if warnings:
        storage.replace_json(results.job.shard_warnings(results.number, shard), warnings)
    return dict(Counter(warning.reason for warning in warnings))


def notes(receipts: Iterable[Receipt]) -> list[str]:
    """Return a sentence for each reason that says how many reads were affected.

    The most common reason comes first.
    """
    totals: Counter[str] = Counter()
    for receipt in receipts:
        totals.update(receipt.remarks)
    return [f"{console.count(number, 'read')} {reason}." for reason, number in totals.most_common()]


def warn_about_results(receipts: Iterable[Receipt]) -> None:
    """Print each distinct warning that came with a Python worker's results."""
    warnings: list[str] = []
    for receipt in receipts:
        if isinstance(receipt.details, ArrowDetails):
            warnings.extend(receipt.details.warnings)
    for warning in dict.fromkeys(warnings):
        console.warn(warning)


def warn_if_empty(receipts: Sequence[Receipt], advice: str) -> None:
    """Warn if every result is empty, which `--expect any` allows.

    There is no warning if the input had no records, unless there is `advice` on the cause.
    """
    if not all(map(is_empty, receipts)):
        return
    records = sum(receipt.records_in - len(receipt.skipped) for receipt in receipts)
    if advice:
        console.warn(f"all results are empty. {advice}")
    elif records:
        record_count = console.count(records, "record")
        console.warn(f"all results are empty: the worker returned nothing for {record_count}.")


def is_empty(receipt: Receipt) -> bool:
    """Return whether a result has no bytes. A text or Arrow result with no records counts too."""
    is_counted = receipt.kind in (ResultKind.TEXT, ResultKind.ARROW)
    return not receipt.size or (is_counted and not receipt.records_out)


def report(results: ResultFolder) -> None:
    """Gather the finished shards' warnings into one file, and print their totals."""
    job = results.job
    listing = results.list()
    spans_with_warnings = {
        span: number for span, number in listing.selected.items() if span.start in listing.warned
    }
    receipts = results.receipts(Listing(spans_with_warnings))
    totals = notes(receipts)
    if not totals:
        job.input_warnings.unlink(missing_ok=True)
        return
    temporary = storage.temporary(job.root)
    with open(temporary, "w", encoding="utf-8", errors="surrogateescape") as file:
        for receipt in receipts:
            with suppress(FileNotFoundError, ValueError):
                warnings = storage.read_json(job.shard_warnings(results.number, receipt.shard))
                file.writelines(f"{path}\t{reason}\n" for path, reason in warnings)
    temporary.replace(job.input_warnings)
    console.notice("\n".join([*totals, f"They are listed in {job.input_warnings}."]))
