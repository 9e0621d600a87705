"""`run` from end to end: refuse what cannot work, then split, compute and merge."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from gpushard.base import UsageError, console, storage
from gpushard.base.errors import UnexplainedChangeError
from gpushard.commands import output_names, outputs, worker_generation
from gpushard.commands.merge import origin_of
from gpushard.commands.options import RunRequest
from gpushard.job import (
    Generation,
    Job,
    Plan,
    Receipt,
    WorkerSpec,
    datasets,
    generations,
    input_warnings,
    plan as plans,
    versions,
)
from gpushard.job.leases import lease_seconds
from gpushard.merger import destination, merging, row_numbers
from gpushard.models import model_table
from gpushard.runner import batch_systems, identity, run as running, span_rules
from gpushard.runner.gpus import devices, tile_memory
from gpushard.runner.identity import Identified
from gpushard.runner.scheduling.slots import Slot
from gpushard.runner.workers import worker_table
from gpushard.runner.workers.command import text_placeholders
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.python import functions
from gpushard.runner.workers.python.options import PythonOptions
from gpushard.splitter import input_names, replanning
from gpushard.splitter.datasets import splitting

#: Gives the seats for one pass over the shards.
Seating = Callable[[], AbstractContextManager[list[Slot]]]
_REFUSALS_SHOWN = 20
_WORD_SHARDS = 10_000  # so that each {record} of all but a very long list is a shard


def run_job(request: RunRequest) -> None:
    """Every check comes before the generation is entered, as that may discard results."""
    job = Job.at(request.places.job)
    options, worker = request.running, check(job, request)
    with slots_for(job, request, worker) as seating:
        job, plan = planned(job, request, worker)
        if request.devices.ray is None:
            running.check_scratch(job, plan, worker.spec, options.scratch)
        generation = worker_generation.enter(job, plan, worker, request)
        # The run may have joined others, whose first shards may be writing the files that differ.
        is_in_doubt = bool(generations.changes(job, generation, worker.incoming))
        try:
            _finish(job, plan, generation, worker, request, seating, is_in_doubt=is_in_doubt)
        except UnexplainedChangeError:
            if not is_in_doubt:
                raise
            generation = worker_generation.enter(job, plan, worker, request, defers_to_peers=False)
            _finish(job, plan, generation, worker, request, seating, is_in_doubt=False)


def _finish(
    job: Job,
    plan: Plan,
    generation: Generation,
    worker: Identified,
    request: RunRequest,
    seating: Seating,
    *,
    is_in_doubt: bool,
) -> None:
    options = request.running
    computed: list[Receipt] = []

    def compute(on_result: Callable[[Receipt], None]) -> bool:
        def show(receipt: Receipt) -> None:
            computed.append(receipt)
            on_result(receipt)

        is_finished = running.run(job, plan, generation, worker, options, seating(), show)
        if is_in_doubt and is_finished:  # perhaps by the others alone
            running.work_of(job, generation, worker, options).check_dependencies()
        return is_finished

    changed_at = None
    if options.rerun_changed:
        paths = [path for file in worker.files for path in file.paths if os.path.exists(path)]
        changed_at = max((os.stat(path).st_mtime_ns for path in paths), default=0)
    origin = origin_of(job, plan, generation)
    outputs.finish(origin, request.places.output, request.merging, compute, changed_at=changed_at)
    if request.places.output is None:  # or else the merge has given them
        input_warnings.warn_of_results(computed)
        if computed and all(map(input_warnings.is_empty, computed)):
            input_warnings.warn_if_empty(datasets.results(job, plan, generation.folder).receipts())


@contextmanager
def slots_for(job: Job, request: RunRequest, worker: Identified) -> Iterator[Seating]:
    wanted = request.devices
    if wanted.ray is None:
        yield partial(running.local_slots, *devices.placements(wanted))
        return
    from gpushard.runner.clusters.ray import cluster

    with cluster.connected(wanted.ray):
        yield partial(cluster.slots, job, worker.spec.directory, wanted)


def check(job: Job, request: RunRequest, *, elsewhere: bool = False) -> Identified:
    """Refuse what can be refused without changing anything, and identify the worker."""
    lease_seconds()
    names, output = request.places.input, request.places.output
    plan = plans.load(job) if storage.exists(job.plan) or not names else None
    protected = [*map(str, input_names.locate(names))] if names else plan.paths if plan else []
    if request.function:
        functions.save(job, request.function)
    spec = _worker(job, request)
    worker_generation.check_tracked(job, spec)
    worker = identity.identify(spec, elsewhere=elsewhere)
    found, how = worker_table.describe(worker.spec), request.splitting
    is_tiled = bool(how.tile or model_table.tile_needs(worker.spec))
    if plan and not (names and request.running.rerun_changed):
        how, is_tiled = how.over(plan.options), plan.is_tiled
    unapplied = sorted(how.given().keys() & {"normalize", "series", "channels"})
    if unapplied and found.reads_volume:
        raise UsageError(
            f"A command that reads its box itself would not get --{unapplied[0]}. Use {{input}}."
        )
    if how.paired and not is_tiled and found.missing_for_pairs:
        raise UsageError(f"--paired needs {found.missing_for_pairs}.")
    worker_generation.report_unwatched(job, worker, protected, output)
    command = worker.spec.options(CommandOptions)
    text_placeholders.warn_of_own(command, ["record", "name"] if how.each else ["record"])
    if output is not None:
        output_names.check_pattern(output, request.merging, each=how.each)
    if output is not None and not how.each:
        protected += worker_generation.protected_paths(job, worker)
        folder = merging.check(
            job,
            protected,
            output,
            request.merging,
            tiled=is_tiled,
            writes_folders=found.writes_folders,
        )
        destination.check(job, protected, output, force=request.merging.force, folder=folder)
    return worker


def planned(
    job: Job, request: RunRequest, worker: Identified, *, elsewhere: bool = False
) -> tuple[Job, Plan]:
    """The job's plan, which is made now if it must be, and the edition that it belongs to."""
    how, accept, existed = request.splitting, request.running.accept_input, storage.exists(job.plan)
    found, names, output = (
        worker_table.describe(worker.spec),
        request.places.input,
        request.places.output,
    )
    if found.runs_per_record:
        how = replace(how, usual_shards=_WORD_SHARDS)
    if needs := model_table.tile_needs(worker.spec):
        how = replace(how, needs=tile_memory.fitted(needs, request.devices, elsewhere=elsewhere))
    if request.running.rerun_changed:
        rerun = replanning.Rerun(accept, partial(_is_spent, output, generations.latest(job)))
        job, plan = splitting.split_changed(job, names, how, rerun)
    elif names:
        plan = splitting.split(job, names, how, resuming=True, accept_input=accept)
    else:
        plan = splitting.resume(job, how, accept_input=accept)
    if how.allow_empty and datasets.refused(plan) and not datasets.allow_empty(plan):
        job, plan = splitting.split_changed(job, (), how, replanning.Rerun(accept, remembers=False))
    span_rules.asked_for(plan, worker.spec)
    sample_names = [dataset.name for dataset in datasets.of(job, plan) if dataset.name]
    text_placeholders.check(worker.spec.options(CommandOptions), "name", sample_names)
    if request.function:
        plans.raise_format(job, versions.FUNCTIONS)
    if worker.spec.common.skip_bad:
        if plan.is_tiled:
            raise UsageError("--skip-bad would leave holes in a volume, so it is not for tiles.")
        explodes = worker.spec.options(PythonOptions).explode
        if worker.spec.common.expect in (None, "rows") and not explodes:
            row_numbers.check_name(output or "")
    if output is not None and plan.has_samples:
        own = worker_generation.protected_paths(job, worker)
        output_names.check_samples(
            job, plan, output, request.merging, writes_folders=found.writes_folders, own=own
        )
    elif output is not None:
        merging.check_name(plan, output, writes_folders=found.writes_folders)
    for name, cause in list(datasets.refused(plan).items())[:_REFUSALS_SHOWN]:
        console.warn(f"the sample {name} is left out. {cause}")
    if existed and not request.running.rerun_changed:
        # `submit` looks once for all of its tasks. Before the first run, each shard will look.
        if generations.latest(job) and not batch_systems.array_task():
            splitting.check_listed_files(job, plan)
        if note := splitting.new_files(job, plan):
            console.warn(note)
    return job, plan


def _is_spent(output: str | None, generation: Generation | None, job: Job) -> bool:
    """Whether --clean has removed the results, and the output is gone or changed."""
    if output is None or not generation or not storage.exists(job.cleaned_mark(generation.folder)):
        return False
    path = destination.resolve(output_names.output_of(output, job))
    return not (path.exists() and destination.contents(job, path))


def _worker(job: Job, request: RunRequest) -> WorkerSpec:
    """The worker that is named, or else the job's last one with the flags that are given now."""
    named = WorkerSpec(os.getcwd(), request.worker, job)
    last = None if worker_table.is_named(named) else generations.latest(job)
    if last is None:
        return named
    worker = worker_table.restore(generations.last_worker(job, last), job)
    console.info(
        f"Using the job's last worker, in {worker.directory}: {worker_table.label(worker)}"
    )
    return worker.updated(named)
