"""The temporary job folders in which a trial plans, computes and merges its samples."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.base import Error, IncompleteError, InputError, console, storage
from gpushard.commands.merge import origin_of
from gpushard.commands.options import RunRequest
from gpushard.commands.run import Seating
from gpushard.job import Job, Plan, Receipt, datasets, generations, plan as plans
from gpushard.job.dependencies import Policy
from gpushard.merger import merging
from gpushard.runner import run as running
from gpushard.runner.identity import Identified
from gpushard.runner.progress import summary
from gpushard.runner.progress.monitor import Monitor
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.pool import Pool
from gpushard.runner.scheduling.spans import SpanRules, Spans


@dataclass(frozen=True)
class Computed:
    """A sample, with the results of workers that were started just for it."""

    origin: merging.Origin
    receipts: list[Receipt]
    load_seconds: float  # that a worker took until it could begin

    @property
    def plan(self) -> Plan:
        return self.origin.plan

    @property
    def records(self) -> int:
        return sum(receipt.records_in for receipt in self.receipts)

    @property
    def weight(self) -> int:
        return sum(shard.weight for shard in self.plan.shards)

    @property
    def size(self) -> int:
        return sum(receipt.size for receipt in self.receipts)


@contextmanager
def stand_in(job: Job, *, with_plan: bool) -> Iterator[Job]:
    """A temporary folder beside the job's, through which that can be read but never changed."""
    beside = next(folder for folder in job.root.parents if folder.is_dir())
    storage.sweep(beside)
    with storage.drafting(beside) as folder:
        copy = Job(folder)
        copy.create()
        if with_plan:
            plans.load(job)
            _borrow(job, copy, "all_prepared", "all_samples")
            shutil.copy(job.plan, copy.plan)
        if storage.exists(job.generations):
            shutil.copytree(job.generations, copy.generations)
        copy.all_functions.mkdir()
        for name in storage.names(job.all_functions):
            (copy.all_functions / name).symlink_to(job.all_functions / name)
        try:
            yield copy
        except Error as error:
            error.args = (str(error).replace(str(folder), str(job.root)),)
            raise


def _borrow(lender: Job, job: Job, *folders: str) -> None:
    for name in folders:
        os.symlink(getattr(lender, name), getattr(job, name))
    if storage.exists(lender.accepted_inputs):
        shutil.copy(lender.accepted_inputs, job.accepted_inputs)


class Workspace:
    def __init__(self, job: Job, request: RunRequest, worker: Identified, seating: Seating) -> None:
        self._job = job
        self._request = request
        self._worker = worker
        self._seating = seating
        self._made = 0
        with console.captured(), seating() as slots:
            self.workers = len(slots)

    def compute(self, plan: Plan) -> Computed:
        self._made += 1
        job = Job(self._job.root / f"sample-{self._made}", sample=self._job.sample)
        worker = self._worker
        job.create()
        _borrow(self._job, job, "all_prepared", "all_functions")
        plans.save(job, plan)
        generation = generations.enter(job, plan, worker.incoming, Policy())
        work = running.work_of(job, generation, worker, replace(self._request.running, retries=0))
        # From the middle, or a worker that carries something over would get the shards in order.
        claims = Claims(datasets.results(job, plan, generation.folder), generation.number, 0.5)
        monitor = Monitor(job, generation.number, plan, claims, lambda *_: None)
        with console.captured(), self._seating() as slots:
            Pool(work, slots, claims, Spans(SpanRules()), monitor).run()
        if claims.unfinished:
            failures = [one for one in monitor.failures if one.shard in claims.unfinished][:1]
            text = summary.unrecovered(job, plan, failures, logs_stay=False) or "No device is left."
            is_input = any(failure.bad_input for failure in failures)
            raise (InputError if is_input else IncompleteError)(f"In the sample, {text}")
        receipts = generation.results(job).receipts()
        starting = sum(usage.starting_seconds for usage in monitor.usage.values())
        loading = starting - sum(receipt.starting_seconds for receipt in receipts)
        started = sum(len(usage.workers) for usage in monitor.usage.values())
        return Computed(origin_of(job, plan, generation), receipts, loading / started)

    def merged(self, computed: Computed, name: str) -> Path:
        """`name` gives the format, and ends in a slash for a folder of parts."""
        folder = computed.origin.job.root.with_suffix(".output")
        folder.mkdir(exist_ok=True)
        options = replace(self._request.merging, clean=False, preview=None)
        with console.captured():
            merging.merge(
                replace(computed.origin, is_for_comparing=True), f"{folder}/{name}", options
            )
        return folder / name
