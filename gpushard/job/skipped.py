"""The records that --skip-bad has left out: their limit, and the list of them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpushard.base import AttemptError, UsageError, console, storage
from gpushard.job.datasets import Dataset, Results
from gpushard.job.paths import Job
from gpushard.job.results import Receipt, ResultFolder

_SHOWN = 10


class Skip(NamedTuple):
    position: int  # among the records of its shard
    place: str
    cause: str


class SkipQuota:
    """Holds the limit across workers and hosts. Each record needs one of `most` numbered files.

    Only one worker can create each, and it names the record, so a repeated attempt uses it again.
    All samples share the tickets. Those of a sample that was planned afresh no longer count.
    """

    def __init__(self, most: int, datasets: Iterable[Dataset]) -> None:
        self._most = most
        self._owners = {_owner(dataset.job) for dataset in datasets}
        self._known: set[tuple[object, ...]] = set()  # the records of the tickets that count
        self._next = 0

    def take(self, results: ResultFolder, shard: int, skips: Sequence[Skip]) -> None:
        job = results.job
        for skip in skips:
            record = (shard, skip.position, *_owner(job))
            while record not in self._known:
                if len(self._known) >= self._most:
                    raise AttemptError(
                        f"{skip.cause}. That was for {skip.place}, and --skip-bad {self._most} "
                        "is used up"
                    )
                path = job.skip_ticket(results.number, self._next)
                if not storage.exists(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    storage.create_json(path, record)
                ticket = tuple(storage.read_json(path))
                if ticket[2:] in self._owners:
                    self._known.add(ticket)
                self._next += 1


def _owner(job: Job) -> tuple[object, ...]:
    """What a ticket says of its dataset. A plain job's tickets lie with its results."""
    return (job.sample, job.plan_version) if job.sample else ()


def check_limit(results: Results, most: int) -> None:
    """Refuse a --skip-bad that the finished shards have already exceeded."""
    if not storage.exists(results.first_ticket):
        return
    skips = among(results.receipts())
    if len(skips) > most:
        raise UsageError(
            f"The finished shards lack {console.count(len(skips), 'record')} that an earlier "
            f"--skip-bad left out, which is more than --skip-bad {most} allows. Raise the limit, "
            "or compute them again with --restart."
        )


def among(receipts: Iterable[Receipt]) -> list[Skip]:
    return [Skip(*skip) for receipt in receipts for skip in receipt.skipped]


def note(skips: Sequence[object]) -> str:
    return f"--skip-bad left out {console.count(len(skips), 'record')}"


def report_all(results: Results) -> None:
    """Report the skipped records of all of the job's datasets."""
    report(results.job, results.receipts() if storage.exists(results.first_ticket) else ())


def report(job: Job, receipts: Iterable[Receipt]) -> None:
    """Write the job's list anew, and say what is on it."""
    lines = [f"{_cell(skip.place)}\t{_cell(skip.cause)}\n" for skip in among(receipts)]
    with suppress(OSError), storage.drafting(job.root) as draft:  # a read-only job merges too
        if lines:
            draft.write_text("".join(["record\tcause\n", *lines]), "utf-8", "surrogateescape")
            draft.replace(job.skipped)
        else:
            job.skipped.unlink(missing_ok=True)
    if lines:
        shown = "".join("  " + line.replace("\t", ": ") for line in lines[:_SHOWN])
        console.warn(f"{note(lines)}:\n{shown}They are all listed in {job.skipped}.")


def _cell(text: str) -> str:
    return text.replace("\t", "\\t").replace("\r", "\\r").replace("\n", "\\n")
