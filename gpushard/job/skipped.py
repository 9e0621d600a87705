"""Files that a model passed over, or has something to say about: listed, and counted by reason."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpushard.base import console, storage
from gpushard.job.paths import Job
from gpushard.job.results import Record, Store


class Remark(NamedTuple):
    path: str
    reason: str


def save(store: Store, shard: int, remarks: Sequence[Remark]) -> dict[str, int]:
    """Before the shard's record, which holds the counts that this returns."""
    if remarks:
        storage.replace_json(store.job.shard_remarks(store.number, shard), remarks)
    return dict(Counter(remark.reason for remark in remarks))


def notes(records: Iterable[Record]) -> list[str]:
    totals: Counter[str] = Counter()
    for record in records:
        totals.update(record.remarks)
    return [f"{console.count(number, 'read')} {reason}." for reason, number in totals.most_common()]


def report(job: Job, store: Store) -> None:
    """Gather the finished shards' lists into one file, and say what they come to."""
    listing = store.list()
    noted = sorted(listing.remarked & listing.done.keys())
    records = [found for shard in noted if (found := store.read(shard, listing.done[shard]))]
    if not (found_notes := notes(records)):
        job.remarks.unlink(missing_ok=True)
        return
    draft = storage.temporary(job.root)
    with open(draft, "w", encoding="utf-8", errors="surrogateescape") as file:
        for record in records:
            with suppress(FileNotFoundError, ValueError):
                listed = storage.read_json(job.shard_remarks(store.number, record.shard))
                file.writelines(f"{path}\t{reason}\n" for path, reason in listed)
    draft.replace(job.remarks)
    console.say("\n".join([*found_notes, f"They are listed in {job.remarks}."]))
