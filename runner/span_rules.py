"""Decide whether a run gives a command several shards at once, and within which limits."""

import math
import shutil
import tempfile
from functools import cache
from time import time

from gpushard.base import UsageError
from gpushard.formats import format_table
from gpushard.job import Job, Plan, Receipt, WorkerSpec
from gpushard.runner import batch_systems
from gpushard.runner.scheduling.spans import AUTO, SpanRules
from gpushard.runner.workers import worker_table
from gpushard.splitter.datasets.source import open_job
from gpushard.splitter.options import SHARD_SIZE_OPTIONS

#: By default, spans begin only once a single shard has taken longer than this.
_SLOW_SECONDS = 2.0
#: The fraction of the free scratch space that a run's spans may fill.
_SCRATCH_FRACTION = 0.8
#: The fraction of a batch job's remaining time that one span may take.
_TIME_FRACTION = 0.8
#: The tasks of `submit` are requeued this long before their time limit.
_REQUEUE_MARGIN_SECONDS = 30.0


def make_rules(
    job: Job, plan: Plan, worker: WorkerSpec, scratch: str | None, slot_count: int
) -> SpanRules:
    """Return the rules for the spans of a run that has `slot_count` workers."""
    description = worker_table.describe(worker)
    shards_per_start = requested_shards_per_start(plan, worker)
    if shards_per_start == 1:
        return SpanRules()
    max_weight = math.inf
    if description.needs_scratch and open_job(job, plan).staged_bytes(0):
        max_weight = _free_scratch_bytes(scratch) * _SCRATCH_FRACTION / slot_count
    task = batch_systems.array_task()
    began = time()
    get_end_time = cache(batch_systems.end_time)

    def seconds_left() -> float:
        end_time = get_end_time()
        if end_time is None:
            # The scheduler may end the job at any time. Keep the work that could be lost in
            # proportion to the work that is done.
            return 2 * (time() - began)
        return _TIME_FRACTION * (end_time - time() - _REQUEUE_MARGIN_SECONDS)

    return SpanRules(
        plan.shards,
        asked=shards_per_start,
        waits_for=None if description.shards_per_start else _justifies_spans,
        max_weight=max_weight,
        seconds_left=seconds_left,
        workers=slot_count * task.tasks if task else slot_count,
    )


def requested_shards_per_start(plan: Plan, worker: WorkerSpec) -> int | str:
    """Return the value of --shards-per-start, or else the default for this plan and worker.

    A default of AUTO takes effect only after a result has shown that spans are useful and safe.
    """
    description = worker_table.describe(worker)
    if plan.is_tiled:
        if description.shards_per_start not in (None, 1, AUTO):
            raise UsageError(
                "Tiles cannot be joined into one input. To start the command less often, raise "
                "--tile."
            )
        return 1
    if description.shards_per_start:
        return description.shards_per_start
    user_chose_shard_size = bool(plan.options.keys() & SHARD_SIZE_OPTIONS)
    return AUTO if description.may_span and not user_chose_shard_size else 1


def _justifies_spans(receipt: Receipt) -> bool:
    """Return whether a result shows that the command is slow, and that spans are safe for it.

    Spans are safe if the results merge into the same output regardless of where the input is cut.
    """
    if receipt.seconds <= _SLOW_SECONDS:
        return False
    result_format = format_table.find_by_name(receipt.kind)
    return receipt.expect == "rows" or bool(result_format and result_format.headed)


def _free_scratch_bytes(scratch: str | None) -> float:
    """Return the number of free bytes in the scratch folder."""
    try:
        return shutil.disk_usage(scratch or tempfile.gettempdir()).free
    except OSError:
        # The folder exists only on Ray's nodes. A span that does not fit there will be halved.
        return math.inf
