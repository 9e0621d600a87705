"""The records that --skip-bad has left out: their limit, and the list of them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpushard.base import AttemptError, console, storage
from gpushard.job.results import Receipt, ResultFolder
from gpushard.job.samples import Results

_SHOWN = 10


class Skip(NamedTuple):
    position: int  # among the records of its shard
    place: str
    cause: str


class Tickets:
    """Holds the limit across workers and hosts. Each record needs one of `most` numbered files.

    Only one worker can create each, and it names the record, so a repeated attempt uses it again.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: set[tuple[object, ...]] = set()
        self._next = 0

    def take(self, results: ResultFolder, shard: int, skips: Sequence[Skip]) -> None:
        job = results.job
        for skip in skips:
            record = (shard, skip.position, *((job.sample, job.edition) if job.sample else ()))
            while record not in self._known:
                if self._next >= self._most:
                    raise AttemptError(
                        f"{skip.cause}. That was for {skip.place}, and --skip-bad {self._most} "
                        "is used up"
                    )
                path = job.skip_ticket(results.number, self._next)
                if not storage.exists(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    storage.create_json(path, record)
                self._known.add(tuple(storage.read_json(path)))
                self._next += 1


def among(receipts: Iterable[Receipt]) -> list[Skip]:
    return [Skip(*skip) for receipt in receipts for skip in receipt.skipped]


def note(skips: Sequence[object]) -> str:
    return f"--skip-bad left out {console.count(len(skips), 'record')}"


def report(results: Results, receipts: Iterable[Receipt] | None = None) -> None:
    """Write the job's list anew, and say what is on it."""
    job = results.job
    if receipts is None:
        receipts = results.receipts() if storage.exists(results.first_ticket) else ()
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
