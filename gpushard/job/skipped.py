"""Enforce the limit of --skip-bad, and report the records that were left out."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpushard.base import AttemptError, UsageError, console, storage
from gpushard.job.datasets import Dataset, Results
from gpushard.job.paths import Job
from gpushard.job.results import Receipt, ResultFolder

#: How many skipped records the warning shows.
_RECORDS_SHOWN = 10


class Skip(NamedTuple):
    """A record that was left out because the worker failed on it."""

    position: int  # The index of the record within its shard.
    place: str  # Where the record is in the input, for messages.
    cause: str


class SkipQuota:
    """The limit of --skip-bad, enforced across all workers and hosts.

    Each skipped record needs an entry of the quota. An entry is a numbered file, which only one
    worker can create. The file identifies the record, so a repeated attempt reuses the entry.

    All samples share one quota. When a sample is planned again, its old entries no longer count.
    """

    def __init__(self, limit: int, datasets: Iterable[Dataset]) -> None:
        self._limit = limit
        self._dataset_keys = {_dataset_key(dataset.job) for dataset in datasets}
        # The entries read so far that count towards the limit: (shard, position, *dataset key).
        self._entries: set[tuple[object, ...]] = set()
        self._next_number = 0

    def take(self, results: ResultFolder, shard: int, skips: Sequence[Skip]) -> None:
        """Take an entry for each skipped record. Raise AttemptError if the quota is used up."""
        for skip in skips:
            entry = (shard, skip.position, *_dataset_key(results.job))
            while entry not in self._entries:
                if len(self._entries) >= self._limit:
                    raise AttemptError(
                        f"{skip.cause}. That was for {skip.place}, and --skip-bad {self._limit} "
                        "is used up"
                    )
                self._try_next_number(results, entry)

    def _try_next_number(self, results: ResultFolder, entry: tuple[object, ...]) -> None:
        """Try to save `entry` under the next number, then read whichever entry has that number."""
        path = results.job.skip_quota_entry(results.number, self._next_number)
        if not storage.exists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            storage.create_json(path, entry)
        saved_entry = tuple(storage.read_json(path))
        dataset_key = saved_entry[2:]
        if dataset_key in self._dataset_keys:
            self._entries.add(saved_entry)
        self._next_number += 1


def _dataset_key(job: Job) -> tuple[object, ...]:
    """Return the part of a quota entry that identifies the dataset.

    A plain job needs no key, because its entries are stored in its result folder.
    """
    return (job.sample, job.plan_version) if job.sample else ()


def check_limit(results: Results, limit: int) -> None:
    """Raise UsageError if the finished shards have already skipped more than `limit` records."""
    if not storage.exists(results.first_quota_entry):
        return
    skips = list_skips(results.receipts())
    if len(skips) > limit:
        raise UsageError(
            f"The finished shards lack {console.count(len(skips), 'record')} that an earlier "
            f"--skip-bad left out, which is more than --skip-bad {limit} allows. Raise the limit, "
            "or compute the shards again with --restart."
        )


def list_skips(receipts: Iterable[Receipt]) -> list[Skip]:
    """Return the skipped records that the receipts list."""
    return [Skip(*skip) for receipt in receipts for skip in receipt.skipped]


def note(skips: Sequence[object]) -> str:
    """Return a clause that says how many records were skipped."""
    return f"--skip-bad left out {console.count(len(skips), 'record')}"


def report_all(results: Results) -> None:
    """Report the skipped records of all of the job's datasets."""
    receipts = results.receipts() if storage.exists(results.first_quota_entry) else []
    report(results.job, receipts)


def report(job: Job, receipts: Iterable[Receipt]) -> None:
    """Rewrite the job's list of skipped records, and show the first few in a warning."""
    lines = [f"{_escape(skip.place)}\t{_escape(skip.cause)}\n" for skip in list_skips(receipts)]
    # Errors are ignored, so that a read-only job can still be merged.
    with suppress(OSError), storage.drafting(job.root) as temporary:
        if lines:
            temporary.write_text("".join(["record\tcause\n", *lines]), "utf-8", "surrogateescape")
            temporary.replace(job.skipped)
        else:
            job.skipped.unlink(missing_ok=True)
    if lines:
        shown = "".join("  " + line.replace("\t", ": ") for line in lines[:_RECORDS_SHOWN])
        console.warn(f"{note(lines)}:\n{shown}They are all listed in {job.skipped}.")


def _escape(text: str) -> str:
    """Escape tabs and line breaks, so that the text fits in one cell of a TSV file."""
    return text.replace("\t", "\\t").replace("\r", "\\r").replace("\n", "\\n")
