"""Plan only the first records of a dataset, for --limit."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import InputError, UsageError, console, storage
from gpushard.job import Job, Plan
from gpushard.job.plan_details import FolderDetails, PackedDetails, TextDetails
from gpushard.splitter import dispatch
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, check_shard_limit

#: At first, only this much of a compressed text is copied.
_FIRST_HEAD_BYTES = 1 << 24
_HEAD_GROWTH = 16
# By default a shard has this many records, unless that would make too many shards.
_RECORDS_PER_SHARD = 1000
_MAX_DEFAULT_SHARDS = 16


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan a dataset's first `options.limit` records. A group of records is never cut."""
    if options.is_tiled:
        raise UsageError(
            "--limit would leave holes in a volume. To try the worker on one tile, use --debug."
        )
    # A pipe cannot be read twice, and the files of a pair must be seen to end together.
    must_read_all = options.paired or any(named.kind == "pipe" for named in names)
    head_bytes = None if must_read_all else _FIRST_HEAD_BYTES
    while True:
        whole_options = replace(
            options,
            limit=None,
            shards=1,
            shard_size=None,
            shard_records=None,
            head_bytes=head_bytes,
        )
        try:
            with console.captured() as messages:
                whole = dispatch.make_plan(job, names, whole_options, folder)
            plan = _first_records(job, whole, options)
        except InputError:
            if head_bytes is None or not folder.exists():
                raise
            head_bytes = None  # The cause may be that a copy ends within a record.
        else:
            if head_bytes is None or not _nears_end_of_head(plan, head_bytes):
                break
            head_bytes *= _HEAD_GROWTH
        storage.remove(folder)
    for message in messages:
        console.show(message)
    return replace(plan, options=options.to_json())


def _nears_end_of_head(plan: Plan, head_bytes: int) -> bool:
    """Return whether a shard lies in the second half of a copy that may have been cut short."""
    if not isinstance(plan.details, TextDetails):
        return False
    copies = plan.details.packs
    return any(str(shard.input) in copies and shard.stop > head_bytes / 2 for shard in plan.shards)


def _first_records(job: Job, whole: Plan, options: SplitOptions) -> Plan:
    """Take records from one input after another, until there are enough."""
    assert options.limit
    if whole.shards[0].is_empty:
        return whole
    source = dispatch.open_source(job, whole)
    shard_records = _records_per_shard(options)
    remaining = options.limit
    parts = []
    stop_by_input = {shard.input: shard.stop for shard in whole.shards}
    for input_number, stop in stop_by_input.items():
        ends = [*range(shard_records, remaining, shard_records), remaining]
        part = source.plan_subset(ends, input_number)
        # `plan_subset` may count blank lines as records, so go on until none is missing.
        while (count := _count_records(job, part)) < remaining and part.shards[-1].stop < stop:
            ends[-1] += remaining - count
            part = source.plan_subset(ends, input_number)
        parts.append(part)
        remaining -= count
        if remaining <= 0:
            break
    return _concatenate(parts)


def _records_per_shard(options: SplitOptions) -> int:
    assert options.limit
    limit = options.limit
    if options.shard_size:
        raise UsageError("--limit counts records, so use --shard-records in place of --shard-size.")
    shard_count = options.shards or min(_MAX_DEFAULT_SHARDS, -(-limit // _RECORDS_PER_SHARD))
    shard_records = options.shard_records or -(-limit // shard_count)
    check_shard_limit(limit // shard_records)
    return shard_records


def _count_records(job: Job, plan: Plan) -> int:
    source = dispatch.open_source(job, plan)
    return sum(map(source.count_records, range(len(plan.shards))))


def _concatenate(parts: Sequence[Plan]) -> Plan:
    """Join plans that differ only in their shards, and in what their details say of each shard."""
    details = parts[0].details
    if isinstance(details, FolderDetails):
        spans = [span for part in parts for span in part.details_as(FolderDetails).spans]
        details = replace(details, spans=spans)
    if isinstance(details, PackedDetails):
        places = [place for part in parts for place in part.details_as(PackedDetails).places]
        details = replace(details, places=places)
    shards = tuple(shard for part in parts for shard in part.shards)
    return replace(parts[0], shards=shards, details=details)
