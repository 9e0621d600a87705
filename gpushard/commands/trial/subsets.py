"""Choose and compute the subsets of the input that a trial times and compares."""

import itertools
import math
from dataclasses import dataclass

from gpushard.base import Error, IncompleteError, UsageError, console
from gpushard.commands.trial import forecast
from gpushard.commands.trial.workspace import Computed, Workspace
from gpushard.interfaces.sampling import Sampler
from gpushard.job import Plan, WorkerSpec
from gpushard.runner.workers import worker_table

#: The number of parts in which the compared subset is computed.
_PARTS = 4
#: A subset's size is a multiple of this, so it does not end within a pair or triple of records.
_SIZE_MULTIPLE = 12
#: A timing is reliable once a shard computes for this long, not counting start-up.
_RELIABLE_SECONDS = 2.0
#: Limits on the factor by which each timed subset is larger than the one before.
_MIN_GROWTH = 1.5
_MAX_GROWTH = 64
#: Limits on the size of a timed subset.
_MAX_WEIGHT = 1 << 29
_MAX_RECORDS = 5_000_000
#: The limit on the size of the results that are compared.
_MAX_COMPARED_BYTES = 1 << 23


@dataclass(frozen=True)
class Subsets:
    """What a trial has computed."""

    timed: tuple[Computed, Computed]  # two subsets whose shards differ in size
    in_parts: Computed  # one subset, cut into several shards
    whole: Computed  # the same subset, as one shard


class FailsInPartsError(Exception):
    """The worker succeeded on a subset as one shard, but failed when the subset was cut."""

    def __init__(self, whole: Computed, cause: Error) -> None:
        super().__init__(cause)
        self.whole = whole
        self.cause = cause


def compute_records(workspace: Workspace, source: Sampler, worker: WorkerSpec) -> Subsets:
    """Time two subsets of the records. Then compute a subset twice: in parts, and whole."""
    min_records = max(_PARTS, 2 * workspace.workers)
    small = _compute_in_parts(workspace, source, min_records, workspace.workers)
    large, requested = _grow(workspace, source, worker, small, min_records)
    has_idle_workers = len(large.receipts) < workspace.workers
    if has_idle_workers and large.records > len(large.receipts) and _reaches_end(source, large):
        # The input ended before the last cuts, so spread its records over the workers again.
        large = _compute_in_parts(workspace, source, large.records, workspace.workers)
    if large.weight <= small.weight:  # the input is tiny, so time a smaller subset instead
        small = _compute_in_parts(workspace, source, records=1, parts=1)

    records = _records_to_compare(source, large, requested, min_records)
    in_parts = _compute_in_parts(workspace, source, records, _PARTS)
    if len(in_parts.receipts) < 2:
        raise UsageError("The input is a single record or group, so there is nothing to cut.")
    whole = compute(workspace, source.plan_subset([records]), is_reference=True)
    return Subsets((small, large), in_parts, whole)


def _grow(
    workspace: Workspace, source: Sampler, worker: WorkerSpec, first: Computed, requested: int
) -> tuple[Computed, int]:
    """Compute ever larger subsets, until one takes long enough to time or a limit is reached.

    `requested` is the number of records that was requested for the subset `first`. Return the last
    subset and its requested number of records. A subset can have more records than were requested,
    because a group is never cut.
    """
    start_up_seconds = forecast.typical_timing(first).seconds
    target_seconds = _RELIABLE_SECONDS
    if not worker_table.kind_of(worker).stays_loaded:
        # A command's start-up time varies, so the work must be long enough to stand out from that.
        target_seconds = max(target_seconds, start_up_seconds / 2)
    growth = max(4.0, min(_MAX_GROWTH, 4 * _RELIABLE_SECONDS / start_up_seconds))
    last = first
    while growth >= _MIN_GROWTH and not _reaches_end(source, last):
        multiples = math.ceil(max(requested, last.records) * growth / _SIZE_MULTIPLE)
        requested = multiples * _SIZE_MULTIPLE
        last = _compute_in_parts(workspace, source, requested, workspace.workers)
        work_seconds = forecast.typical_timing(last).seconds - start_up_seconds
        if work_seconds >= target_seconds:
            break
        growth = min(
            1.5 * target_seconds / max(work_seconds, start_up_seconds / 20),
            _MAX_GROWTH,
            _MAX_WEIGHT / max(last.weight, last.size),
            _MAX_RECORDS / requested,
        )
    return last, requested


def _records_to_compare(source: Sampler, timed: Computed, requested: int, min_records: int) -> int:
    """Return how many records to compare: as many as were timed, or fewer for large results."""
    records = timed.records
    if timed.size > _MAX_COMPARED_BYTES:
        records = records * _MAX_COMPARED_BYTES // timed.size
        records -= records % _SIZE_MULTIPLE
    if records == timed.records and not _reaches_end(source, timed):
        records = requested
    records = max(records, min(min_records, timed.records))
    # If one --group-by group fills the subset, enlarge the subset until it can be cut.
    while len(source.plan_subset(_shard_ends(records, _PARTS)).shards) < 2:
        if source.plan_subset([2 * records]).shards == source.plan_subset([_MAX_RECORDS]).shards:
            break
        records *= 2
    return max(records, 2)


def compute_tiles(workspace: Workspace, plan: Plan) -> Subsets:
    """Compute one box of a volume, both in tiles and as a single tile."""
    from gpushard.splitter.tiles import trial_plans

    tiled_plan, whole_plan = trial_plans.tiled_and_whole_plans(plan, small=False)
    if len(tiled_plan.shards) == 1:
        raise UsageError("The volume is a single tile, so there is nothing to cut.")
    try:
        whole = compute(workspace, whole_plan)
    except IncompleteError:  # the box may be too large for the GPU, or for the model
        tiled_plan, smaller_plan = trial_plans.tiled_and_whole_plans(plan, small=True)
        if smaller_plan == whole_plan:
            raise
        whole = compute(workspace, smaller_plan)
    try:
        in_parts = compute(workspace, tiled_plan)
    except IncompleteError as error:
        raise FailsInPartsError(whole, error) from None
    return Subsets((in_parts, whole), in_parts, whole)


def compute(workspace: Workspace, plan: Plan, *, is_reference: bool = False) -> Computed:
    """Announce a subset, and compute it."""
    size = console.size(sum(shard.weight for shard in plan.shards))
    if len(plan.shards) > 1:
        console.info(f"Computing {size} in {len(plan.shards)} parts.")
    else:
        console.info(f"Computing {size} whole.")
    return workspace.compute(plan, is_reference=is_reference)


def _compute_in_parts(workspace: Workspace, source: Sampler, records: int, parts: int) -> Computed:
    """Compute the first records in parts. If that fails, find out whether cutting is the cause."""
    plan = source.plan_subset(_shard_ends(records, parts))
    try:
        return compute(workspace, plan)
    except IncompleteError as error:
        if len(plan.shards) == 1:
            raise
        whole = compute(workspace, source.plan_subset([records]))
        raise FailsInPartsError(whole, error) from None


def _shard_ends(records: int, parts: int) -> list[int]:
    """Cut `records` records into roughly equal parts, and return where each part ends."""
    cuts = [records * part // parts for part in range(1, parts)]
    if records >= 10 * parts:
        # A cut after a prime number of records separates records that come in groups of any fixed
        # size, and so reveals a worker that needs such groups.
        cuts = [_next_prime(cut) for cut in cuts]
    inner_cuts = {cut for cut in cuts if 0 < cut < records}
    return [*sorted(inner_cuts), records]


def _next_prime(start: int) -> int:
    return next(number for number in itertools.count(start) if _is_prime(number))


def _is_prime(number: int) -> bool:
    return all(number % divisor != 0 for divisor in range(2, math.isqrt(number) + 1))


def _reaches_end(source: Sampler, computed: Computed) -> bool:
    """Return whether a subset reaches the end of its input."""
    last = computed.plan.shards[-1]
    return last.stop == max(shard.stop for shard in source.plan.shards if shard.input == last.input)
