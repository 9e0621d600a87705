"""Start one worker in each slot, compute the pending shards and print a summary."""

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
from gpushard.runner.identity import IdentifiedWorker
from gpushard.runner.messages import Launch, Reply, Setup
from gpushard.runner.options import RunOptions
from gpushard.runner.progress import summary
from gpushard.runner.progress.display import open_display
from gpushard.runner.progress.monitor import Monitor
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.scheduling.channel import LocalChannel
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.pool import Pool, Work
from gpushard.runner.scheduling.slots import Launcher, Slot
from gpushard.runner.scheduling.spans import Spans
from gpushard.runner.workers import worker_table
from gpushard.splitter.datasets.source import open_job


@contextmanager
def local_slots(placements: list[Placement], origin: str) -> Iterator[list[Slot]]:
    """Provide a slot on this host for each placement, and tell the user where the workers run.

    `origin` is a phrase for that message, which says how the devices were found.
    """
    cores_per_worker = parallel.cores() // len(placements)
    find_gpus = cache(gpu_meter.visible_gpus)

    def make_launcher(placement: Placement) -> Launcher:
        variables = visibility.worker_environment(placement.visible, cores_per_worker)
        gpus = find_gpus(placement.visible)

        def launch(setup: Setup | Launch, deliver: Callable[[Reply], None]) -> LocalChannel:
            return LocalChannel(setup, variables, gpu_meter.with_gpu_load(gpus, deliver))

        return launch

    if placements[0].device == devices.CPU:
        console.info(f"{console.count(len(placements), 'worker')} on the CPU ({origin}).")
    else:
        for number, placement in enumerate(placements):
            console.info(
                f"Worker {number}: {placement.device}, with "
                f"{visibility.VISIBLE}={placement.visible} ({origin})."
            )
    yield [
        Slot(
            number,
            socket.gethostname(),
            placement.device,
            make_launcher(placement),
            gpus=placement.visible,
            cards=gpu_meter.describe(find_gpus(placement.visible)),
        )
        for number, placement in enumerate(placements)
    ]


def check_scratch(job: Job, plan: Plan, worker: WorkerSpec, scratch: str | None) -> None:
    """Raise if the worker needs a scratch folder, and the folder cannot hold the largest shard."""
    if not worker_table.describe(worker).needs_scratch:
        return
    folder = scratch or tempfile.gettempdir()
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--scratch {folder} is not a writable folder.")
    source = open_job(job, plan)
    needed = max(source.staged_bytes(shard) for shard in range(len(plan.shards)))
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"A shard's {{input}} needs up to {console.size(needed)}, but {folder} has only "
            f"{console.size(free)} free. Use --scratch to choose a folder with more space, or "
            "split into smaller shards."
        )


def run(
    job: Job,
    plan: Plan,
    generation: Generation,
    worker: IdentifiedWorker,
    options: RunOptions,
    slot_provider: AbstractContextManager[list[Slot]],
    on_result: Callable[[Receipt], None],
    recorder: Recorder,
) -> bool:
    """Compute the job's unfinished shards. Raise if any shard still fails after its retries.

    Args:
        job: The job folder.
        plan: The job's plan.
        generation: The generation that the worker has entered.
        worker: The worker to run.
        options: How to deal with faults.
        slot_provider: A context manager for the slots. It is entered only if there is work to do.
        on_result: Called with each receipt that this run publishes.
        recorder: The history of this invocation.

    Returns:
        True if every shard is done, or False if this array task left the rest to other tasks.
    """
    began = time.monotonic()
    task = batch_systems.array_task()
    shard_count = len(plan.shards)
    results = datasets.open_results(job, plan, generation.folder)
    _remove_leftovers(job, generation)
    claims = Claims(results, generation.number, start=task.position if task else None)
    if not claims.unfinished:
        console.info(f"Nothing to run: all of the {console.count(shard_count, 'shard')} are done.")
        return True
    if done_count := shard_count - len(claims.unfinished):
        console.info(f"Resuming: {done_count:,} of {shard_count:,} shards are done.")

    work = make_work(job, generation, worker, options)
    work = replace(work, may_leave=task is not None, on_result=on_result)
    if plan.has_samples:
        work = replace(work, sample_of=lambda shard: plan.shards[shard].input)
    try:
        with slot_provider as slots, open_display() as display, recorder.computing(slots):
            monitor = Monitor(job, generation.number, plan, claims, display, recorder)
            spans = Spans(
                span_rules.make_rules(job, plan, worker.spec, options.scratch, len(slots))
            )
            pool = Pool(work, slots, claims, spans, monitor)
            pool.run()
            recorder.note(start_up_seconds=spans.start_up)
    finally:
        heartbeats.remove(job)
        with suppress(OSError):
            results.tidy()
            _remove_leftovers(job, generation)
    generations.check_current(job, generation.number)
    claims.refresh()

    _report_warnings(results, generation)
    if any(usage.shards for usage in monitor.usage.values()):
        console.relay(
            summary.describe_devices(
                monitor.usage,
                stays_loaded=work.stays_loaded,
                could_prepare=worker_table.describe(worker.spec).could_prepare,
                start_up=spans.start_up,
            )
        )
    _report_failures(job, plan, claims.unfinished, monitor, gave_up=pool.retries.is_hopeless())
    if claims.unfinished:
        remaining = console.count(len(claims.unfinished), "shard")
        console.info(f"The rest ({remaining}) is left to other tasks, which are still running.")
        return False
    console.info(
        f"Done: {console.count(shard_count, 'shard')}, after "
        f"{console.duration(time.monotonic() - began)}."
    )
    return True


def make_work(
    job: Job, generation: Generation, worker: IdentifiedWorker, options: RunOptions
) -> Work:
    """Describe the work for a pool, including the first message that each worker gets."""
    watched = worker.dependencies.without(worker.untracked)
    expected = baselines.expected_dependencies(job, generation.number, watched)
    setup = Setup(
        job=str(job.root),
        generation=generation.number,
        folder=generation.folder,
        worker=worker.spec.to_json(),
        dependencies=expected.to_json(),
        scratch=options.scratch,
        plan_version=job.plan_version,
        sample=job.sample,
        stall_timeout=options.stall_timeout,
    )
    return Work(
        job,
        generation,
        setup,
        options,
        stays_loaded=worker_table.kind_of(worker.spec).stays_loaded,
        may_leave=False,
        is_in_batch_job=batch_systems.enclosing_scheduler() is not None,
        check_dependencies=lambda: Watch(job, generation.number, expected).check(),
    )


def _remove_leftovers(job: Job, generation: Generation) -> None:
    """Remove the heartbeats and temporary files of dead runs."""
    heartbeats.remove_dead(job)
    for folder in (job.root, job.generations, job.runs, job.failures(generation.number)):
        storage.sweep(folder)


def _report_warnings(results: datasets.Results, generation: Generation) -> None:
    """Tell the user about unusable inputs, skipped records and files that were not kept."""
    for folder in results.folders():
        input_warnings.report(folder)
    skipped.report_all(results)
    for note in side_files.notes(results.job, generation.number):
        console.warn(note)


def _report_failures(
    job: Job, plan: Plan, unfinished: set[int], monitor: Monitor, *, gave_up: bool
) -> None:
    """Mention the failures that a retry overcame, and raise if failures left shards unfinished.

    `gave_up` says whether the pool stopped early because everything was failing.
    """
    recovered = [failure for failure in monitor.failures if failure.shard not in unfinished]
    for line in summary.describe_recovered(recovered, monitor.explained):
        console.info(line)
    failures = [failure for failure in monitor.failures if failure.shard in unfinished]
    stopped_early = gave_up and bool(unfinished)
    if not failures and not stopped_early:
        return
    text = summary.describe_unrecovered(job, plan, failures) or "No device is left."
    state = f"{len(plan.shards) - len(unfinished):,} of {len(plan.shards):,} shards are done"
    if stopped_early and failures:
        state = f"The run stopped early, as every attempt was failing. {state}"
    if failures and all(failure.bad_input for failure in failures):
        raise InputError(f"{text}\n{state}. Correct the input, and run with --rerun-changed.")
    raise IncompleteError(f"{text}\n{state}. To try the rest again, run `{job.command('run')}`.")
