"""`submit`: check a job on the login node, then queue its tasks and its merge."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpushard.base import ChangedError, IncompleteError, UsageError, console, flags, storage
from gpushard.base.remote import urls
from gpushard.commands import (
    limited,
    output_names,
    outputs,
    run,
    status,
    status_text,
    worker_generation,
)
from gpushard.commands.options import RunRequest
from gpushard.job import Generation, Job, Plan, datasets, generations
from gpushard.merger import destination, merging
from gpushard.runner import identity
from gpushard.runner.clusters import slurm, slurm_scripts
from gpushard.runner.clusters.slurm import Queued
from gpushard.runner.clusters.slurm_scripts import SlurmOptions
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.identity import IdentifiedWorker
from gpushard.runner.workers import worker_table

_GPUSHARD = (sys.executable, "-P", "-m", "gpushard")
#: Slurm's default is one core for each task, which cannot keep a GPU supplied with records.
_CORES_PER_GPU = 4
#: With several shards for each worker, the tasks finish together even if some of them start late.
_SHARDS_PER_WORKER = 4


@dataclass(frozen=True)
class Submission:
    """The two Slurm jobs of a submission. `gpushard.submit` describes the fields."""

    array_script: str | None
    merge_script: str | None
    array_id: str | None = None
    merge_id: str | None = None


def submit_job(
    request: RunRequest,
    options: SlurmOptions,
    arguments: Sequence[str],
    on_queued: Callable[[str, str], None] | None = None,
) -> Submission:
    """Check and split the job, and queue its array and merge. With --wait, wait for both to end.

    Args:
        request: The options of `run`.
        options: The options for Slurm.
        arguments: The command line after `gpushard`. Messages quote it as the way to resubmit.
        on_queued: Called with "array" or "merge" and Slurm's job ID, before any waiting.
    """
    request.trying.reject("submit")
    job = Job.at(request.paths.job)
    request = limited.follow_plan(request, job)
    options = _with_gpus_per_task(options, request.devices)
    _check_request(job, request, options)
    worker = run.check_request(job, request, elsewhere=bool(options.setup))
    resubmit = _resubmit_command(arguments)
    scripts_for = partial(_make_scripts, job, request, worker, resubmit=resubmit)
    if options.dry_run:
        with_cores = _with_default_cores(options, request, worker, _CORES_PER_GPU)
        array_script_for, merge_script = scripts_for(with_cores)
        return Submission(array_script_for(options.tasks), merge_script)

    array_script_for, merge_script = scripts_for(options)
    tasks = _limit_tasks(options.tasks, array_script_for(options.tasks))
    slurm.check(array_script_for(tasks), (), is_merge=False)
    # Asking for more than a GPU's share of its node would keep the node's other GPUs idle.
    share = slurm.cores_per_gpu(array_script_for(tasks)) or _CORES_PER_GPU
    with_cores = _with_default_cores(options, request, worker, min(share, _CORES_PER_GPU))
    if with_cores != options:
        script_with_cores_for, _ = scripts_for(with_cores)
        if slurm.could_start(script_with_cores_for(tasks)):
            array_script_for = script_with_cores_for
        else:
            console.notice(
                f"Slurm has no node for tasks with {with_cores.cpus} cores now, so the tasks get "
                "the site's default. To choose a number, use --cpus."
            )
    if merge_script:
        slurm.check(merge_script, slurm_scripts.unset_for_merge(options), is_merge=True)
    min_shards = _SHARDS_PER_WORKER * tasks * _workers_per_task(options, request.devices)
    request = replace(request, splitting=replace(request.splitting, min_shards=min_shards))
    job, plan = run.ensure_plan(job, request, worker, elsewhere=True)
    generation = _enter_generation(job, plan, request, worker, options)
    results = datasets.open_results(job, plan, generation.folder)
    results.tidy()
    shards_left = len(plan.shards) - len(results.list().done)
    if shards_left < tasks:
        tasks = shards_left
        console.info(
            f"{console.count(tasks, 'shard')} to do, so the array has "
            f"{console.count(tasks, 'task')}."
        )
    array_script = array_script_for(tasks) if tasks else None

    queued = _queue(job, array_script, merge_script, options)
    ids = {role: slurm_job.id for role, slurm_job in queued.items()}
    if on_queued:
        for role, job_id in ids.items():
            on_queued(role, job_id)
    clusters = [slurm_job.cluster for slurm_job in queued.values()]
    if clusters and clusters[0]:
        console.info(f"The jobs are on the cluster {clusters[0]}.")
    if options.wait:
        slurm.wait(list(queued.values()))
        _check_outcome(job, plan, request, worker, resubmit)
    elif queued:
        console.info(f"`{job.command('status')}` shows the progress. The logs go to {job.logs}.")
    outputs.raise_for_rejected_samples(job, plan)
    return Submission(array_script, merge_script, ids.get("array"), ids.get("merge"))


def command_line_of(request: RunRequest, options: SlurmOptions) -> list[str]:
    """Return the arguments of the `gpushard submit` command that is equivalent to an API call."""
    return ["submit", *request.to_arguments(options)]


def _check_request(job: Job, request: RunRequest, options: SlurmOptions) -> None:
    """Raise for the requests that `run` accepts, but that cannot be submitted."""
    for flag, _ in flags.changed(request.devices):
        if flag.submit == "not offered":
            raise UsageError(
                f"Slurm chooses the GPUs of a submitted job, so leave out {flag.name}."
            )
    if request.paths.output == destination.STDOUT:
        raise UsageError("A submitted job has no standard output to merge into. Name a file.")
    if "\\" in str(job.root):
        raise UsageError(
            f"Slurm cannot write logs in {job.root}, because the path contains a backslash. "
            "Choose another folder with --job."
        )
    if options.merge_sbatch and request.paths.output is None:
        raise UsageError("--merge-sbatch affects only the merge, so it needs -o.")
    if not options.dry_run:
        slurm.require()


def _with_gpus_per_task(options: SlurmOptions, devices: DeviceOptions) -> SlurmOptions:
    """Fill in the default of --gpus-per-task, and check it against the flags for devices."""
    gpus = options.gpus_per_task
    if gpus is None:
        gpus = 0 if devices.cpu else devices.gpus_per_worker
    if devices.cpu and gpus:
        raise UsageError("--cpu would leave the GPUs of --gpus-per-task idle. Give one of them.")
    if gpus % devices.gpus_per_worker:
        raise UsageError("--gpus-per-task must be a multiple of --gpus-per-worker.")
    if not gpus and not devices.cpu and "gpu" not in str(options.sbatch):
        raise UsageError(
            "With --gpus-per-task 0, either add --cpu N or ask for GPUs through --sbatch."
        )
    return replace(options, gpus_per_task=gpus)


def _workers_per_task(options: SlurmOptions, devices: DeviceOptions) -> int:
    gpu_groups = max(1, (options.gpus_per_task or 0) // devices.gpus_per_worker)
    return devices.cpu or gpu_groups * devices.workers_per_gpu


def _with_default_cores(
    options: SlurmOptions, request: RunRequest, worker: IdentifiedWorker, cores_per_gpu: int
) -> SlurmOptions:
    """Fill in the default of --cpus, unless the user has asked for cores in any way."""
    if options.cpus or slurm_scripts.chooses_cores(options, os.environ):
        return options
    cores_per_worker = 1 + (worker.spec.common.prepare_workers or 0)
    cores = max(
        cores_per_gpu * (options.gpus_per_task or 0),
        cores_per_worker * _workers_per_task(options, request.devices),
    )
    return replace(options, cpus=cores) if cores > 1 else options


def _limit_tasks(tasks: int, array_script: str) -> int:
    """Return the number of tasks, reduced to the most that the cluster allows in one array."""
    limit = slurm.array_limit(array_script)
    if limit == 0:
        raise UsageError("This cluster does not allow array jobs (its MaxArraySize is 0).")
    if limit and tasks > limit:
        console.info(
            f"This cluster allows {limit:,} tasks in an array. Those tasks will compute every "
            "shard."
        )
        return limit
    return tasks


def _enter_generation(
    job: Job, plan: Plan, request: RunRequest, worker: IdentifiedWorker, options: SlurmOptions
) -> Generation:
    """Return the generation that the tasks will join.

    With --restart, the old results are discarded once, here, and not by each task.
    """
    current = generations.latest(job)
    # A --setup line can change PATH, and so which script a bare name such as `predict` refers to.
    # The login node does not run those lines. So if the rest of the worker is unchanged, the tasks
    # are left to check that script.
    script_may_differ = options.setup and worker_table.describe(worker.spec).looked_up
    is_unchanged = current and identity.generation_digest(current) == worker.digest
    if current and is_unchanged and script_may_differ and not request.running.restart:
        return current
    return worker_generation.enter(job, plan, worker, request)


def _make_scripts(
    job: Job, request: RunRequest, worker: IdentifiedWorker, options: SlurmOptions, resubmit: str
) -> tuple[Callable[[int], str], str | None]:
    """Return the array's script, as a function of the number of tasks, and the merge's script.

    The merge's script is None if the request names no output.
    """
    name = f"gpushard-{storage.digest(os.path.realpath(job.root))[:6]}"
    export_identity = f"export {identity.SUBMITTED_WORKER_VARIABLE}={worker.digest}"
    options = replace(options, setup=[*options.setup, export_identity])
    directory = worker.spec.directory
    job_flag = f"--job={job.root}"
    run_flags = flags.to_arguments(
        request.devices, request.running, request.messages, *worker.spec.groups
    )
    run_command = [*_GPUSHARD, "run", job_flag, *run_flags]
    array_script_for = partial(slurm_scripts.array_script, options, name, directory, run_command)
    if request.paths.output is None:
        return array_script_for, None
    output = request.paths.output
    if not urls.is_url(output):
        # abspath removes a final slash, which asks for a folder of parts.
        output = os.path.abspath(output) + (os.sep if output.endswith(os.sep) else "")
    merge_flags = flags.to_arguments(request.merging, request.messages)
    merge_command = [*_GPUSHARD, "merge", job_flag, *merge_flags, f"--output={output}"]
    return array_script_for, slurm_scripts.merge_script(
        options, name, directory, merge_command, resubmit
    )


def _resubmit_command(arguments: Sequence[str]) -> str:
    """Return the shell command that submits the job again and keeps its finished shards."""
    end = arguments.index(flags.REST) if flags.REST in arguments else len(arguments)
    kept = [argument for argument in arguments[:end] if argument not in ("--restart", "--dry-run")]
    return f"cd {shlex.quote(os.getcwd())} && {shlex.join(['gpushard', *kept, *arguments[end:]])}"


def _queue(
    job: Job, array_script: str | None, merge_script: str | None, options: SlurmOptions
) -> dict[str, Queued]:
    """Submit the scripts that are given, and return their jobs under "array" and "merge"."""
    queued = {}
    if array_script:
        path = _save_script(job, "tasks", array_script)
        queued["array"] = slurm.submit(path, job.logs / "slurm-%A_%a.log", ())
    if merge_script:
        # The merge also waits for earlier submissions of this job, which have the same job name.
        log = job.logs / "slurm-%j-merge.log"
        unset_variables = slurm_scripts.unset_for_merge(options)
        arrays = list(queued.values())
        try:
            path = _save_script(job, "merge", merge_script)
            queued["merge"] = slurm.submit(path, log, unset_variables, after=arrays)
        except BaseException:
            for array in arrays:
                slurm.cancel(array)
            raise
    return queued


def _save_script(job: Job, role: str, script: str) -> Path:
    path = job.script(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{role}")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(script))
    console.info(f"Submitting {path}")
    return path


def _check_outcome(
    job: Job, plan: Plan, request: RunRequest, worker: IdentifiedWorker, resubmit: str
) -> None:
    """After --wait, raise unless every shard is done and every output has been written."""
    current = generations.latest(job)
    if not current or identity.generation_digest(current) != worker.digest:
        raise ChangedError("A later run or submission gave this job another worker.")
    job_status = status.job_status(job)
    if job_status["shards"]["done"] < job_status["shards"]["total"]:
        raise IncompleteError(
            "The jobs have ended with shards missing.\n"
            f"{status_text.render(job_status)}\n"
            f"The logs are in {job.logs}. To submit only the missing shards, run: {resubmit}"
        )
    if pattern := request.paths.output:
        for dataset in datasets.list_datasets(job, plan):
            path = output_names.output_for(pattern, dataset.job)
            if not merging.is_merged(dataset.job, path, request.merging):
                raise IncompleteError(
                    f"Every shard is done, but the merge job did not write {path}. Its log is in "
                    f"{job.logs}. Try `{job.command('merge')} -o {shlex.quote(pattern)}`."
                )
    console.info("Done.")
