"""Remarks on input files that a model passed over, or could use only in part.

Each shard keeps its own list. A run gathers the lists into one file, and counts them by reason.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpushard.base import console, storage
from gpushard.job.result_details import ArrowDetails, ResultKind
from gpushard.job.results import Listing, Receipt, ResultFolder


class InputWarning(NamedTuple):
    path: str
    reason: str


def save(results: ResultFolder, shard: int, remarks: Sequence[InputWarning]) -> dict[str, int]:
    """Call this before the shard is published. Returns the counts for its receipt."""
    if remarks:
        storage.replace_json(results.job.shard_remarks(results.number, shard), remarks)
    return dict(Counter(remark.reason for remark in remarks))


def notes(receipts: Iterable[Receipt]) -> list[str]:
    totals: Counter[str] = Counter()
    for receipt in receipts:
        totals.update(receipt.remarks)
    return [f"{console.count(number, 'read')} {reason}." for reason, number in totals.most_common()]


def warn_of_results(receipts: Iterable[Receipt]) -> None:
    """Give each warning that came with a Python worker's results, once."""
    found = (one.details for one in receipts if isinstance(one.details, ArrowDetails))
    for warning in dict.fromkeys(warning for details in found for warning in details.warnings):
        console.warn(warning)


def warn_if_empty(receipts: Sequence[Receipt]) -> None:
    """Say so if records went in and nothing came out, which --expect any lets pass."""
    records = sum(receipt.records_in - len(receipt.skipped) for receipt in receipts)
    if records and all(map(is_empty, receipts)):
        given = console.count(records, "record")
        console.warn(f"all results are empty: the worker gave nothing for {given}.")


def is_empty(receipt: Receipt) -> bool:
    is_counted = receipt.kind in (ResultKind.TEXT, ResultKind.ARROW)
    return not receipt.size or (is_counted and not receipt.records_out)


def report(results: ResultFolder) -> None:
    """Gather the finished shards' lists into one file, and say what they come to."""
    job, listing = results.job, results.list()
    noted = {span: n for span, n in listing.cover.items() if span.start in listing.remarked}
    receipts = results.receipts(Listing(noted))
    if not (found_notes := notes(receipts)):
        job.remarks.unlink(missing_ok=True)
        return
    draft = storage.temporary(job.root)
    with open(draft, "w", encoding="utf-8", errors="surrogateescape") as file:
        for receipt in receipts:
            with suppress(FileNotFoundError, ValueError):
                listed = storage.read_json(job.shard_remarks(results.number, receipt.shard))
                file.writelines(f"{path}\t{reason}\n" for path, reason in listed)
    draft.replace(job.remarks)
    console.info("\n".join([*found_notes, f"They are listed in {job.remarks}."]))
