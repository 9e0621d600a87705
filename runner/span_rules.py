"""Whether a run gives a command several shards at once, and within which limits."""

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
from gpushard.splitter.options import SIZES

_SLOW_SECONDS = 2.0
_SCRATCH_SHARE = 0.8
_MARGIN_SECONDS = 30.0  # `submit` has its tasks requeued so long before their limit


def of(job: Job, plan: Plan, worker: WorkerSpec, scratch: str | None, slots: int) -> SpanRules:
    found = worker_table.describe(worker)
    if (asked := asked_for(plan, worker)) == 1:
        return SpanRules()
    room = math.inf
    if found.needs_scratch and open_job(job, plan).staged_bytes(0):
        room = _free(scratch) * _SCRATCH_SHARE / slots
    task, began, end = batch_systems.array_task(), time(), cache(batch_systems.end_time)

    def seconds_left() -> float:
        if (limit := end()) is None:  # a scheduler may end the job at any time, so lose little
            return 2 * (time() - began)
        return 0.8 * (limit - time() - _MARGIN_SECONDS)

    waits_for = None if found.shards_per_start else lambda one: is_slow(one) and is_safe(one)
    workers = slots * (task.tasks if task else 1)
    return SpanRules(plan.shards, asked, waits_for, room, seconds_left, workers)


def asked_for(plan: Plan, worker: WorkerSpec) -> int | str:
    """The value of --shards-per-start, or its default as far as it is known before any result."""
    found = worker_table.describe(worker)
    if plan.is_tiled and found.shards_per_start not in (None, 1, AUTO):
        raise UsageError("Tiles cannot be joined, so for fewer starts raise --tile.")
    if plan.is_tiled:
        return 1
    is_free = found.may_span and not plan.options.keys() & SIZES
    return found.shards_per_start or (AUTO if is_free else 1)


def is_slow(receipt: Receipt) -> bool:
    return receipt.seconds > _SLOW_SECONDS


def is_safe(receipt: Receipt) -> bool:
    """Whether such results merge into the same output wherever the input is cut."""
    format = format_table.named(receipt.kind)
    return receipt.expect == "rows" or bool(format and format.headed)


def _free(scratch: str | None) -> float:
    try:
        return shutil.disk_usage(scratch or tempfile.gettempdir()).free
    except OSError:  # it is on Ray's nodes only, and a span that does not fit there is halved
        return math.inf
