"""`run` from end to end: check the request, then split, compute and merge."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpushard.base import Error, UsageError, console, flags, redaction, storage
from gpushard.base.errors import UnexplainedChangeError
from gpushard.commands import limited, output_names, outputs, worker_generation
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
    sheet_rows,
    versions,
)
from gpushard.job.dependencies import Dependency, Role
from gpushard.job.leases import lease_seconds
from gpushard.merger import destination, merging, row_numbers, targets
from gpushard.models import model_table
from gpushard.models.options import FeedingOptions
from gpushard.runner import batch_systems, identity, run as running, span_rules
from gpushard.runner.gpus import devices, nvml, tile_memory
from gpushard.runner.identity import IdentifiedWorker
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.scheduling.slots import Slot
from gpushard.runner.workers import worker_table
from gpushard.runner.workers.command import text_placeholders
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.python import functions, params, user_code
from gpushard.runner.workers.python.options import CodeOptions, PythonOptions
from gpushard.splitter import replanning
from gpushard.splitter.datasets import splitting

#: Opens the worker slots for one pass over the shards.
SlotOpener = Callable[[], AbstractContextManager[list[Slot]]]
_MAX_REJECTED_SAMPLES_SHOWN = 20
#: The default number of shards for a command with {record}. Unless the list of records is very
#: long, each record is then a shard of its own.
_SHARDS_FOR_PER_RECORD_COMMAND = 10_000
#: Flags that gpushard applies as it reads a tile.
_TILE_READING_FLAGS = {"normalize", "series", "channels"}


def run_job(request: RunRequest, subcommand: str = "run") -> Job:
    """Split the input if need be, compute the unfinished shards, and merge if -o is given.

    Return the job, whose folder differs from --job if --limit is given.
    """
    arguments = [argument for argument in request.to_arguments() if argument != f"--{subcommand}"]
    recorder = Recorder([subcommand, *arguments])
    request = limited.apply(request)
    job = Job.at(request.paths.job)
    request = limited.follow_plan(request, job)
    worker = check_request(job, request)
    with slot_opener(job, request, worker) as open_slots:
        job, plan = ensure_plan(job, request, worker)
        if request.devices.ray is None:
            running.check_scratch(job, plan, worker.spec, request.running.scratch)
        # Entering a generation may discard results, so every check must come before this line.
        generation = worker_generation.enter(job, plan, worker, request)
        # A watched file may differ from the baseline only because a worker of another live run is
        # writing it, as happens with a log. We cannot tell until a shard has finished.
        has_changes = bool(generations.list_changes(job, generation, worker.incoming))
        finish = partial(_compute_and_merge, job, plan, worker, request, open_slots, recorder)
        with recorder.saving(job, _files_to_hash(job, plan, worker)):
            try:
                finish(generation, recheck_dependencies=has_changes)
            except UnexplainedChangeError:
                if not has_changes:
                    raise
                generation = worker_generation.enter(
                    job, plan, worker, request, defers_to_peers=False
                )
                finish(generation, recheck_dependencies=False)
    return job


def _files_to_hash(job: Job, plan: Plan, worker: IdentifiedWorker) -> Iterator[Dependency]:
    """Yield the worker's files, and the files that the cells of a sheet name."""
    yield from worker.files
    with suppress(OSError, Error):  # The run itself reports a file that has gone.
        yield from user_code.saved_functions(worker.spec)
        samples = sheet_rows.sample_plans(job, plan)
        paths = {path for sample in samples for path in sample.options.get("row_files", ())}
        for path in sorted(paths):
            yield Dependency.from_paths(path, [Path(path)], Role.DATA)


def _compute_and_merge(
    job: Job,
    plan: Plan,
    worker: IdentifiedWorker,
    request: RunRequest,
    open_slots: SlotOpener,
    recorder: Recorder,
    generation: Generation,
    *,
    recheck_dependencies: bool,
) -> None:
    options = request.running
    new_receipts: list[Receipt] = []
    label = redaction.redact_command(shlex.split(worker_table.label(worker.spec)))
    recorder.hide_secrets_of(flags.to_arguments(*worker.spec.groups))
    recorder.hide_secrets_of(sheet_rows.all_cells(job, plan))
    recorder.note(
        worker=label,
        output=request.paths.output,
        result_folder=generation.folder,
        plan_version=job.plan_version,
    )

    def compute(on_result: Callable[[Receipt], None]) -> bool:
        def on_receipt(receipt: Receipt) -> None:
            _log_receipt(receipt)
            new_receipts.append(receipt)
            on_result(receipt)

        is_finished = running.run(
            job, plan, generation, worker, options, open_slots(), on_receipt, recorder
        )
        if recheck_dependencies and is_finished:
            # If other runs did every shard, this run's workers never checked the dependencies.
            running.make_work(job, generation, worker, options).check_dependencies()
        return is_finished

    worker_mtime_ns = _newest_mtime_ns(worker) if options.rerun_changed else None
    origin = origin_of(job, plan, generation)
    outputs.finish(
        origin, request.paths.output, request.merging, compute, worker_mtime_ns=worker_mtime_ns
    )
    if request.paths.output is None:  # with an output, the merge has given these warnings
        input_warnings.warn_about_results(new_receipts)
        if new_receipts and all(map(input_warnings.is_empty, new_receipts)):
            input_warnings.warn_if_empty(
                datasets.open_results(job, plan, generation.folder).receipts(),
                origin.advice_if_empty,
            )


def _log_receipt(receipt: Receipt) -> None:
    console.debug(
        f"Finished {console.shards(receipt.span)} on {receipt.host} {receipt.device} in "
        f"{console.duration(receipt.seconds)}: {console.count(receipt.records_in, 'record')} in, "
        f"{receipt.records_out:,} out."
    )


def _newest_mtime_ns(worker: IdentifiedWorker) -> int:
    """Return the latest modification time of the worker's files, or 0 if it has no files."""
    paths = [path for file in worker.files for path in file.paths]
    return max((os.stat(path).st_mtime_ns for path in paths if os.path.exists(path)), default=0)


@contextmanager
def slot_opener(job: Job, request: RunRequest, worker: IdentifiedWorker) -> Iterator[SlotOpener]:
    """Choose the local devices or connect to Ray, and yield a function that opens their slots."""
    options = request.devices
    if options.ray is None:
        with nullcontext() if options.cpu else nvml.kept_initialised():
            yield partial(running.local_slots, *devices.place_workers(options))
        return
    from gpushard.runner.clusters.ray import cluster

    with cluster.connected(options.ray):
        yield partial(cluster.slots, job, worker.spec.directory, options)


def check_request(job: Job, request: RunRequest, *, elsewhere: bool = False) -> IdentifiedWorker:
    """Make every check that needs no plan, and return the worker with its identity.

    Set `elsewhere` if the worker's environment will differ from this process's environment.
    """
    lease_seconds()  # raises if its environment variable is invalid
    input_paths = request.paths.named
    output = request.paths.output
    plan = None
    if storage.exists(job.plan) or not input_paths:
        plan = plans.load(job)
    protected = []  # the paths that the output must not replace
    if input_paths:
        protected = [str(named) for named in splitting.resolve(job, input_paths)]
    elif plan:
        protected = plan.paths

    for function in request.pickled:
        functions.save(job, function)
    spec = _choose_worker(job, request)
    worker_generation.check_tracked(job, spec)
    worker = identity.identify(spec, elsewhere=elsewhere)
    description = worker_table.describe(worker.spec)

    split_options = request.splitting
    is_tiled = bool(split_options.tile or model_table.tile_requirements(worker.spec))
    may_replan = input_paths and request.running.rerun_changed
    if plan and not may_replan:
        split_options = split_options.with_defaults_from(plan.options)
        is_tiled = plan.is_tiled
    reading_flags = sorted(split_options.to_json().keys() & _TILE_READING_FLAGS)
    if reading_flags and description.reads_volume:
        raise UsageError(
            f"--{reading_flags[0]} would have no effect on a command that reads its box itself. "
            "Use {input}."
        )
    if split_options.paired and not is_tiled and description.missing_for_pairs:
        raise UsageError(f"--paired needs {description.missing_for_pairs}.")

    worker_generation.report_files(job, worker, protected, output)
    placeholders = ["record", "name"] if split_options.each else ["record"]
    text_placeholders.warn_if_left_unfilled(worker.spec.options(CommandOptions), placeholders)
    if output is not None:
        output_names.check_pattern(output, request.merging, each=split_options.each)
    if output is not None and not split_options.each:
        protected += worker_generation.protected_paths(job, worker)
        is_folder = merging.check_options(
            job,
            protected,
            output,
            request.merging,
            tiled=is_tiled,
            writes_folders=description.writes_folders,
        )
        destination.check(job, protected, output, force=request.merging.force, folder=is_folder)
    return worker


def ensure_plan(
    job: Job, request: RunRequest, worker: IdentifiedWorker, *, elsewhere: bool = False
) -> tuple[Job, Plan]:
    """Make, confirm or update the job's plan, and check the request against that plan.

    Return the job at its current plan version, and the plan. Set `elsewhere` if the workers
    will run on other hosts, whose GPUs cannot be inspected from here.
    """
    had_plan = storage.exists(job.plan)
    job, plan = _split(job, request, worker, elsewhere=elsewhere)
    # This call raises if --shards-per-start does not suit the plan.
    span_rules.requested_shards_per_start(plan, worker.spec)
    sample_names = [dataset.name for dataset in datasets.list_datasets(job, plan) if dataset.name]
    text_placeholders.check(worker.spec.options(CommandOptions), "name", sample_names)
    _check_sheet_placeholders(job, plan, worker.spec)
    if request.pickled:
        plans.upgrade_format(job, versions.FUNCTIONS)
    if worker.spec.common.skip_bad:
        _check_skip_bad(plan, worker.spec, request)
    _check_feeding(plan, worker.spec)
    _check_output_names(job, plan, request, worker)
    rejected_samples = list(datasets.rejected_samples(plan).items())
    for name, cause in rejected_samples[:_MAX_REJECTED_SAMPLES_SHOWN]:
        console.warn(f"the sample {name} is left out. {cause}")
    if had_plan and not request.running.rerun_changed:
        # Skip the check of all files in an array task, because `submit` has already made it. Skip
        # it on a job's first run too, because every shard will then check its own files.
        if generations.latest(job) and not batch_systems.array_task():
            splitting.check_listed_files(job, plan)
        if note := splitting.describe_new_files(job, plan):
            console.warn(note)
    return job, plan


def _split(
    job: Job, request: RunRequest, worker: IdentifiedWorker, *, elsewhere: bool
) -> tuple[Job, Plan]:
    """Return the plan that the request calls for, and the job at that plan's version."""
    options = request.splitting
    if worker_table.describe(worker.spec).runs_per_record:
        options = replace(options, default_shards=_SHARDS_FOR_PER_RECORD_COMMAND)
    if needs := model_table.tile_requirements(worker.spec):
        needs = tile_memory.fit_to_devices(needs, request.devices, elsewhere=elsewhere)
        options = replace(options, needs=needs)
    input_paths = request.paths.named
    accept_input = request.running.accept_input
    if request.running.rerun_changed:
        is_lost = partial(_is_output_lost, request.paths.output, generations.latest(job))
        rerun = replanning.RerunPolicy(accept_input, is_lost)
        job, plan = splitting.split_changed(job, input_paths, options, rerun)
    elif input_paths:
        plan = splitting.split(job, input_paths, options, resuming=True, accept_input=accept_input)
    else:
        plan = splitting.resume(job, options, accept_input=accept_input)
    if options.allow_empty and datasets.rejected_samples(plan) and not datasets.allows_empty(plan):
        # The user has just added --allow-empty, so plan the samples that were rejected as empty.
        rerun = replanning.RerunPolicy(accept_input, saves_checksums=False)
        job, plan = splitting.split_changed(job, (), options, rerun)
    return job, plan


def _check_sheet_placeholders(job: Job, plan: Plan, worker: WorkerSpec) -> None:
    """Reject a placeholder for a missing column, or for a cell that a command might execute."""
    rows: list[sheet_rows.Row | None] = [None]
    if plan.options.get("from_sheet"):
        rows = [sheet_rows.row_of(sample) for sample in sheet_rows.sample_plans(job, plan)]
    command = worker.options(CommandOptions)
    params.check_sheet_types(worker.options(CodeOptions).params, rows)
    for row in rows:
        for name, text in text_placeholders.sheet_texts(command, row).items():
            text_placeholders.check(command, name, [text])


def _check_skip_bad(plan: Plan, worker: WorkerSpec, request: RunRequest) -> None:
    if plan.is_tiled:
        raise UsageError(
            "--skip-bad would leave holes in a volume, so it cannot be used with tiles."
        )
    python = worker.options(PythonOptions)
    needs_row_numbers = worker.common.expect in (None, "rows") and not (
        python.explode or python.files
    )
    if needs_row_numbers and not request.merging.part_size:
        row_numbers.check_name(request.paths.output or "")


def _check_feeding(plan: Plan, worker: WorkerSpec) -> None:
    options = worker.options(FeedingOptions)
    if plan.is_tiled and (flag := flags.first_changed(options)):
        raise UsageError(f"{flag.spelled} applies to records, so it cannot be used with tiles.")
    if not options.batch_budget:
        return
    if plan.options.get("group_by") is not None:
        raise UsageError(
            "--batch-budget sorts records, so it would tear apart --group-by's groups."
        )
    python = worker.options(PythonOptions)
    if python.python and worker.common.expect not in (None, "rows") and not python.explode:
        raise UsageError(
            "--batch-budget must know which record each result belongs to, so leave out --expect. "
            "If a record can have several results or none, return a list for each record and use "
            "--explode."
        )


def _check_output_names(
    job: Job, plan: Plan, request: RunRequest, worker: IdentifiedWorker
) -> None:
    output = request.paths.output
    if output is None:
        return
    writes_folders = worker_table.describe(worker.spec).writes_folders
    if plan.has_samples:
        output_names.check_sample_outputs(
            job,
            plan,
            output,
            request.merging,
            writes_folders=writes_folders,
            worker_files=worker_generation.protected_paths(job, worker),
        )
    else:
        merging.check_name(plan, output, writes_folders=writes_folders)


def _is_output_lost(output: str | None, generation: Generation | None, job: Job) -> bool:
    """Return whether a dataset's output is gone or changed after --clean removed its results."""
    if output is None or not generation or not storage.exists(job.cleaned_mark(generation.folder)):
        return False
    return not targets.open_target(job, output_names.output_for(output, job)).recorded_digests()


def _choose_worker(job: Job, request: RunRequest) -> WorkerSpec:
    """Return the worker that the request names, or else the last worker with any new flags."""
    requested = WorkerSpec(os.getcwd(), request.worker, job)
    if worker_table.is_selected(requested):
        return requested
    generation = generations.latest(job)
    if generation is None:
        return requested
    worker = worker_table.restore(generations.last_worker(job, generation), job)
    console.info(
        f"Using the job's last worker, in {worker.directory}: {worker_table.label(worker)}"
    )
    return worker.updated(requested)
