"""Make batches of records that are dicts by extension, as from a WebDataset or --group-by stem."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from gpushard.formats.webdataset import KEY
from gpushard.interfaces.batch import Batch

#: A record as a worker gets it: the key, and the bytes of each file by its extension.
KeyedRecord = dict[str, str | bytes]


@dataclass(frozen=True)
class Keyed:
    """One record as it was read."""

    key: str
    contents: Mapping[str, bytes]
    #: The record's place in the input, for messages.
    location: str
    #: The fraction of the shard that has been read with this record.
    progress: float


def in_batches(
    records: Iterable[Keyed], size: int, max_bytes: int | None
) -> Iterator[Batch[list[KeyedRecord]]]:
    """Yield batches of `size` records. A batch ends early once it has more than `max_bytes`."""
    pending: list[Keyed] = []
    pending_bytes = 0
    for record in records:
        pending.append(record)
        pending_bytes += sum(map(len, record.contents.values()))
        if len(pending) == size or (max_bytes and pending_bytes > max_bytes):
            yield _batch_of(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield _batch_of(pending)


def key_of(record: KeyedRecord) -> str:
    """Return a record's key."""
    return str(record[KEY])


def _batch_of(records: list[Keyed]) -> Batch[list[KeyedRecord]]:
    data: list[KeyedRecord] = [{KEY: record.key, **record.contents} for record in records]
    locations = [record.location for record in records]
    return Batch(data, len(data), records[-1].progress, locations.__getitem__)
