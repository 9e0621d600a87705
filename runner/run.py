"""Seat the workers, have the pool work through the shards, and report how that went."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cache

from gpushard.base import console, parallel, storage
from gpushard.base.errors import IncompleteError, InputError, StorageError, UsageError
from gpushard.job import (
    Generation,
    Job,
    Plan,
    Receipt,
    WorkerSpec,
    baselines,
    datasets,
    generations,
    heartbeats,
    input_warnings,
    side_files,
    skipped,
)
from gpushard.job.watching import Watch
from gpushard.runner import batch_systems, span_rules
from gpushard.runner.gpus import devices, gpu_meter, visibility
from gpushard.runner.gpus.devices import Placement
from gpushard.runner.identity import Identified
from gpushard.runner.messages import Setup
from gpushard.runner.options import RunOptions
from gpushard.runner.progress import summary
from gpushard.runner.progress.display import open_display
from gpushard.runner.progress.monitor import Monitor
from gpushard.runner.scheduling.channel import LocalChannel
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.pool import Pool, Work
from gpushard.runner.scheduling.slots import Launcher, Slot
from gpushard.runner.scheduling.spans import Spans
from gpushard.runner.workers import worker_table
from gpushard.splitter.datasets.source import open_job


@contextmanager
def local_slots(placements: list[Placement], origin: str) -> Iterator[list[Slot]]:
    cores, cards_of = parallel.cores() // len(placements), cache(gpu_meter.cards_of)

    def launcher(placement: Placement) -> Launcher:
        variables, cards = (
            visibility.variables(placement.visible, cores),
            cards_of(placement.visible),
        )
        return lambda setup, deliver: LocalChannel(
            setup, variables, gpu_meter.metered(cards, deliver)
        )

    if placements[0].device == devices.CPU:
        console.info(f"{console.count(len(placements), 'worker')} on the CPU ({origin}).")
    else:
        for number, placement in enumerate(placements):
            console.info(
                f"Worker {number}: {placement.device}, with "
                f"{visibility.VISIBLE}={placement.visible} ({origin})."
            )
    yield [
        Slot(number, socket.gethostname(), placement.device, launcher(placement))
        for number, placement in enumerate(placements)
    ]


def check_scratch(job: Job, plan: Plan, worker: WorkerSpec, scratch: str | None) -> None:
    if not worker_table.describe(worker).needs_scratch:
        return
    folder = scratch or tempfile.gettempdir()
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--scratch {folder} is not a folder that can be written.")
    needed = max(map(open_job(job, plan).staged_bytes, range(len(plan.shards))))
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"A shard's {{input}} needs up to {console.size(needed)}, and {folder} has "
            f"{console.size(free)} free. Name a larger folder with --scratch, or split into "
            "smaller shards."
        )


def run(
    job: Job,
    plan: Plan,
    generation: Generation,
    worker: Identified,
    options: RunOptions,
    seating: AbstractContextManager[list[Slot]],
    on_result: Callable[[Receipt], None],
) -> bool:
    """True if every shard is done; False if an array task left the rest to others."""
    began, task = time.monotonic(), batch_systems.array_task()
    results = datasets.results(job, plan, generation.folder)
    _sweep(job, generation)
    start = task.position if task else None
    claims = Claims(results, generation.number, start)
    if not claims.unfinished:
        console.info(
            f"Nothing to run: all of the {console.count(len(plan.shards), 'shard')} are done."
        )
        return True
    if done := len(plan.shards) - len(claims.unfinished):
        console.info(f"Resuming: {done:,} of {len(plan.shards):,} shards are done.")
    work = work_of(job, generation, worker, options)
    work = replace(work, may_leave=task is not None, on_result=on_result)
    if plan.has_samples:
        work = replace(work, sample_of=lambda shard: plan.shards[shard].input)
    try:
        with seating as slots, open_display() as display:
            monitor = Monitor(job, generation.number, plan, claims, display)
            spans = Spans(span_rules.of(job, plan, worker.spec, options.scratch, len(slots)))
            pool = Pool(work, slots, claims, spans, monitor)
            pool.run()
    finally:
        heartbeats.remove(job)
        with suppress(OSError):
            results.tidy()
            _sweep(job, generation)
    generations.check_current(job, generation.number)
    claims.refresh()
    for folder in results.folders():
        input_warnings.report(folder)
    skipped.report_all(results)
    for note in side_files.notes(job, generation.number):
        console.warn(note)
    if any(usage.shards for usage in monitor.usage.values()):
        start_up, stays_loaded = spans.start_up, work.stays_loaded
        console.info(summary.devices(monitor.usage, stays_loaded=stays_loaded, start_up=start_up))
    _report(work, plan, claims.unfinished, monitor, pool.retries.hopeless())
    if claims.unfinished:
        left = console.count(len(claims.unfinished), "shard")
        console.info(f"The rest ({left}) is left to other tasks, which are at work on it.")
        return False
    console.info(
        f"Done: {console.count(len(plan.shards), 'shard')}, after "
        f"{console.duration(time.monotonic() - began)}."
    )
    return True


def work_of(job: Job, generation: Generation, worker: Identified, options: RunOptions) -> Work:
    watched = worker.dependencies.without(worker.untracked)
    expected = baselines.expected(job, generation.number, watched)
    setup = Setup(
        str(job.root),
        generation.number,
        generation.folder,
        worker.spec.to_json(),
        expected.to_json(),
        options.scratch,
        job.plan_version,
        job.sample,
    )
    stays_loaded = worker_table.kind_of(worker.spec).stays_loaded
    work = Work(job, generation, setup, options, stays_loaded, may_leave=False)
    return replace(work, check_dependencies=lambda: Watch(job, generation.number, expected).check())


def _sweep(job: Job, generation: Generation) -> None:
    heartbeats.remove_dead(job)
    for folder in (job.root, job.generations, job.runs, job.failures(generation.number)):
        storage.sweep(folder)


def _report(work: Work, plan: Plan, unfinished: set[int], monitor: Monitor, gave_up: bool) -> None:
    overcome = [failure for failure in monitor.failures if failure.shard not in unfinished]
    for line in summary.recovered(overcome, monitor.explained):
        console.info(line)
    failures = [failure for failure in monitor.failures if failure.shard in unfinished]
    if not failures and not (gave_up and unfinished):
        return
    text = summary.unrecovered(work.job, plan, failures) or "No device is left."
    state = f"{len(plan.shards) - len(unfinished):,} of {len(plan.shards):,} shards are done"
    if gave_up and failures:
        state = f"The run stopped early, as every attempt was failing. {state}"
    if failures and all(failure.bad_input for failure in failures):
        raise InputError(f"{text}\n{state}. Correct the input, and run with --rerun-changed.")
    raise IncompleteError(f"{text}\n{state}; `{work.job.command('run')}` tries the rest again.")
