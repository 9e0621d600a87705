"""The temporary job folders in which a trial plans, computes and merges its subsets."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.base import Error, IncompleteError, InputError, console, storage
from gpushard.commands.merge import origin_of
from gpushard.commands.options import RunRequest
from gpushard.commands.run import SlotOpener
from gpushard.job import Job, Plan, Receipt, datasets, generations, plan as plans
from gpushard.job.dependencies import Policy
from gpushard.job.worker_spec import WorkerOptions, WorkerSpec
from gpushard.merger import merging
from gpushard.models.options import FeedingOptions
from gpushard.runner import run as running
from gpushard.runner.identity import IdentifiedWorker
from gpushard.runner.progress import summary
from gpushard.runner.progress.monitor import Monitor
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.pool import Pool
from gpushard.runner.scheduling.spans import SpanRules, Spans


@dataclass(frozen=True)
class Computed:
    """A subset of the input, with the results of workers that were started just for that subset."""

    origin: merging.ResultOrigin
    receipts: list[Receipt]
    load_seconds: float  # the mean time that a worker took to load

    @property
    def plan(self) -> Plan:
        """The plan of the subset."""
        return self.origin.plan

    @property
    def records(self) -> int:
        """The number of input records."""
        return sum(receipt.records_in for receipt in self.receipts)

    @property
    def weight(self) -> int:
        """The total weight of the shards, which is about their size in bytes."""
        return sum(shard.weight for shard in self.plan.shards)

    @property
    def size(self) -> int:
        """The size of the results in bytes."""
        return sum(receipt.size for receipt in self.receipts)


@contextmanager
def temporary_job(job: Job, *, with_plan: bool) -> Iterator[Job]:
    """Yield a temporary job folder that mirrors `job`, so that a trial cannot change the real one.

    The mirror has the job's generations and saved functions. If `with_plan` is True, the mirror
    also has the job's plan.
    """
    parent = next(folder for folder in job.root.parents if folder.is_dir())
    storage.sweep(parent)
    with storage.drafting(parent) as folder:
        mirror = Job(folder)
        mirror.create()
        if with_plan:
            plans.load(job)  # raises a clear error if the job has no plan
            _borrow(job, mirror, "all_prepared", "all_samples")
            shutil.copy(job.plan, mirror.plan)
        if storage.exists(job.generations):
            shutil.copytree(job.generations, mirror.generations)
        mirror.all_functions.mkdir()
        for name in storage.names(job.all_functions):
            (mirror.all_functions / name).symlink_to(job.all_functions / name)
        try:
            yield mirror
        except Error as error:
            # Name the real job folder in the message, as the temporary one is about to vanish.
            error.args = (str(error).replace(str(folder), str(job.root)),)
            raise


def isolate(parent: Job, plan: Plan, name: str) -> Job:
    """Make a job for one dataset's plan, in a subfolder of a temporary job."""
    job = Job(parent.root / name, sample=parent.sample)
    job.create()
    _borrow(parent, job, "all_prepared", "all_functions")
    plans.save(job, plan)
    return job


def with_one_preparer(worker: IdentifiedWorker) -> IdentifiedWorker:
    """Return the worker as it would be with --prepare-workers 1."""
    one_preparer = WorkerSpec(worker.spec.directory, (WorkerOptions(prepare_workers=1),))
    return replace(worker, spec=worker.spec.updated(one_preparer))


def _borrow(lender: Job, job: Job, *folders: str) -> None:
    """Link some of `lender`'s folders into `job`, and copy `lender`'s accepted inputs.

    Each of `folders` is the name of an attribute of `Job`, such as "all_prepared".
    """
    for name in folders:
        os.symlink(getattr(lender, name), getattr(job, name))
    if storage.exists(lender.accepted_inputs):
        shutil.copy(lender.accepted_inputs, job.accepted_inputs)


class Workspace:
    """The place where subsets are computed and merged, each in its own temporary job folder."""

    def __init__(
        self, job: Job, request: RunRequest, worker: IdentifiedWorker, open_slots: SlotOpener
    ) -> None:
        self._job = job
        self._request = request
        self._worker = worker
        self._open_slots = open_slots
        self._subset_count = 0
        with console.captured(), open_slots() as slots:
            self.workers = len(slots)

    def compute(self, plan: Plan, *, is_reference: bool = False) -> Computed:
        """Start workers, compute every shard of a subset's plan, and stop the workers.

        A reference gets a single preparer, which then sees all of the records in their order.
        """
        self._subset_count += 1
        job = isolate(self._job, plan, f"subset-{self._subset_count}")
        worker = self._worker
        if is_reference and worker.spec.options(FeedingOptions).prepare:
            worker = with_one_preparer(worker)
        generation = generations.enter(job, plan, worker.incoming, Policy())
        work = running.make_work(job, generation, worker, replace(self._request.running, retries=0))
        # Start in the middle. If the shards came in order, a worker that carries state from one
        # shard to the next would give the right results by luck.
        claims = Claims(datasets.open_results(job, plan, generation.folder), generation.number, 0.5)
        recorder = Recorder(["trial"])  # It is never saved.
        monitor = Monitor(job, generation.number, plan, claims, lambda *_: None, recorder)
        with console.captured(), self._open_slots() as slots, recorder.computing(slots):
            Pool(work, slots, claims, Spans(SpanRules()), monitor).run()
        if claims.unfinished:
            failures = [
                failure for failure in monitor.failures if failure.shard in claims.unfinished
            ]
            text = summary.describe_unrecovered(job, plan, failures[:1], logs_are_kept=False)
            message = f"In the subset, {text or 'No device is left.'}"
            if failures and failures[0].bad_input:
                raise InputError(message)
            raise IncompleteError(message)
        receipts = generation.results(job).receipts()
        # `starting_seconds` includes each shard's start of a command, which is not loading time.
        starting_seconds = sum(usage.starting_seconds for usage in monitor.usage.values())
        load_seconds = starting_seconds - sum(receipt.starting_seconds for receipt in receipts)
        workers_started = sum(len(usage.workers) for usage in monitor.usage.values())
        return Computed(origin_of(job, plan, generation), receipts, load_seconds / workers_started)

    def merge(self, computed: Computed, name: str) -> Path:
        """Merge a subset's results, and return the path of the output.

        The suffix of `name` chooses the format. A final slash asks for a folder of parts.
        """
        folder = computed.origin.job.root.with_suffix(".output")
        folder.mkdir(exist_ok=True)
        options = replace(self._request.merging, clean=False, preview=None)
        with console.captured():
            merging.merge(
                replace(computed.origin, is_for_comparing=True), f"{folder}/{name}", options
            )
        return folder / name
