"""Regroup sites, which are read file by file or piece by piece, into batches of one size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpushard.interfaces.batch import Batch
from gpushard.models.deepsignal.rows import SiteArrays

#: The greatest progress of a batch that is not the last of its shard.
_ALMOST_ALL = 0.999


def regroup(parts: Iterable[Batch[SiteArrays]], size: int) -> Iterator[Batch[SiteArrays]]:
    """Yield the sites in batches of `size`. A batch is short only at the end or before a fault."""
    pending: list[Batch[SiteArrays]] = []
    pending_count = 0
    for part in parts:
        if part.fault:
            if pending:
                yield _join(pending)
            pending = []
            pending_count = 0
            yield part
            continue
        start = 0
        while start < part.count:
            # A full batch is yielded only now that it is known not to be the last.
            if pending_count == size:
                batch = _join(pending)
                yield replace(batch, progress=min(batch.progress, _ALMOST_ALL))
                pending = []
                pending_count = 0
            pending.append(part.part(start, size - pending_count))
            pending_count += pending[-1].count
            start += pending[-1].count
    if pending:
        yield replace(_join(pending), progress=1.0)


def concatenate(parts: Sequence[SiteArrays]) -> SiteArrays:
    """Join the arrays of several parts."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _join(parts: Sequence[Batch[SiteArrays]]) -> Batch[SiteArrays]:
    locators = [(part.count, part.locate) for part in parts]

    def locate(position: int) -> str:
        for count, locate_in_part in locators:
            if position < count:
                return locate_in_part(position)
            position -= count
        raise IndexError(position)

    return Batch(
        concatenate([part.data for part in parts]),
        sum(part.count for part in parts),
        parts[-1].progress,
        locate,
        blank_lines=sum(part.blank_lines for part in parts),
    )
