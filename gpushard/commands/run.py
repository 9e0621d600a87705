"""`run` from end to end: refuse what cannot work, then split, compute and merge."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from gpushard.base import DamagedError, UsageError, console, storage
from gpushard.commands.merge import merge_generation, origin_of
from gpushard.commands.options import RunRequest
from gpushard.job import (
    Generation,
    Job,
    Plan,
    Receipt,
    WorkerSpec,
    generations,
    inputs,
    plan as plans,
)
from gpushard.job.leases import lease_seconds
from gpushard.merger import destination, merging, row_numbers
from gpushard.runner import devices, identity, run as running, span_rules
from gpushard.runner.clusters import environment
from gpushard.runner.identity import Identified
from gpushard.runner.options import RunOptions
from gpushard.runner.scheduling.seats import Seat
from gpushard.runner.workers import functions, kinds as workers
from gpushard.splitter import input_names, planning

#: Gives the seats for one pass over the shards.
Seating = Callable[[], AbstractContextManager[list[Seat]]]
_REHEARSED = 3


def run_job(request: RunRequest) -> None:
    """Every check comes before the generation is entered, as that may discard results."""
    job, output = Job.at(request.places.job), request.places.output
    options, worker = request.running, check(job, request)
    with seats_for(job, request, worker) as seating:
        plan = planned(job, request, worker)
        if request.devices.ray is None:
            running.check_scratch(job, plan, worker.spec, options.scratch)
        generation = enter(job, worker, options)
        rehearsal = _rehearsal(origin_of(job, plan, generation), request)
        # Results that turn out to be damaged when merging are computed once more.
        for last_round in (False, True):
            finished = running.run(job, plan, generation, worker, options, seating(), rehearsal)
            inputs.verify(
                job, [entry for entry in plan.inputs if entry.kind == inputs.ARRAY_FOLDER]
            )
            try:
                if finished and output is not None:
                    merge_generation(job, plan, generation, output, request.merging)
                return
            except DamagedError as error:
                if last_round:
                    raise
                console.warn(str(error).rpartition("\n")[0])


@contextmanager
def seats_for(job: Job, request: RunRequest, worker: Identified) -> Iterator[Seating]:
    wanted = request.devices
    if wanted.ray is None:
        yield partial(running.local_seats, *devices.slots(wanted))
        return
    from gpushard.runner.clusters.ray import cluster

    with cluster.connected(wanted.ray):
        yield partial(cluster.seats, job, worker.spec.directory, wanted)


def check(job: Job, request: RunRequest, *, elsewhere: bool = False) -> Identified:
    """Refuse what can be refused without changing anything, and identify the worker."""
    lease_seconds()
    names, output = request.places.input, request.places.output
    plan = plans.load(job) if storage.exists(job.plan) or not names else None
    protected = [*map(str, input_names.locate(names))] if names else plan.paths if plan else []
    if request.function:
        functions.save(job, request.function)
    worker = identity.identify(_worker(job, request), elsewhere=elsewhere)
    if output is not None:
        protected += [path for file in worker.files for path in file.paths]
        tiled = (plan.grid if plan else request.splitting.tile) is not None
        gathers = workers.describe(worker.spec).gathers
        folder = merging.check(
            job, protected, output, request.merging, tiled=tiled, gathers=gathers
        )
        destination.check(job, protected, output, force=request.merging.force, folder=folder)
    return worker


def planned(job: Job, request: RunRequest, worker: Identified) -> Plan:
    """The job's plan, which is made now if inputs are named and it has none."""
    how, accept, existed = request.splitting, request.running.accept_input, storage.exists(job.plan)
    if names := request.places.input:
        plan = planning.split(job, names, how, resuming=True, accept_input=accept)
    else:
        plan = plans.load(job)
        planning.check_options(job, plan, how, resuming=True)
        plan = replace(plan, inputs=inputs.verify(job, plan.inputs, accept=accept))
    span_rules.asked_for(plan, worker.spec)
    if request.function:
        plans.raise_format(job, 3)
    if worker.spec.common.skip_bad:
        if plan.grid:
            raise UsageError("--skip-bad would leave holes in a volume, so it is not for tiles.")
        if worker.spec.common.expect in (None, "rows"):
            row_numbers.check_name(request.places.output or "")
    if request.places.output is not None:
        merging.check_name(
            plan, request.places.output, gathers=workers.describe(worker.spec).gathers
        )
    if existed and (note := planning.newcomers(job, plan)):
        console.warn(note)
    return plan


def _rehearsal(origin: merging.Origin, request: RunRequest) -> Callable[[Receipt], None]:
    """A function that is shown each new receipt, and tries the merge on the first few."""
    receipts: list[Receipt] = []
    folder, output = origin.generation.results(origin.job), request.places.output
    for span, number in list(folder.list().cover.items())[:1] if output is not None else ():
        receipts += filter(None, [folder.read(span, number)])

    def show(receipt: Receipt) -> None:
        if output is not None and len(receipts) < _REHEARSED and receipt.size:
            receipts.append(receipt)
            merging.rehearse(origin, receipts, output, request.merging)

    return show


def enter(job: Job, worker: Identified, options: RunOptions) -> Generation:
    """Join the worker's generation or open one. With --restart, this discards the results."""
    task = environment.array_task()
    identity.check_submitted(worker.digest)
    return generations.enter(
        job,
        worker.spec,
        worker.identity,
        restart=options.restart,
        keep_results=options.keep_results,
        opened_by=task.array if task else None,
        watching=worker.watched,
        check=lambda current: identity.check_submitted(identity.digest_of(current)),
    )


def _worker(job: Job, request: RunRequest) -> WorkerSpec:
    """The worker that is named, or else the job's last one with the flags that are given now."""
    named = WorkerSpec(os.getcwd(), request.worker, job)
    last = None if workers.is_named(named) else generations.latest(job)
    if last is None:
        return named
    worker = workers.restore(generations.last_worker(job, last), job)
    console.say(f"Using the job's last worker, in {worker.directory}: {workers.label(worker)}")
    return worker.updated(named)
