"""`submit`: check a job on the login node, then queue its tasks and its merge."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpushard.base import ChangedError, IncompleteError, UsageError, console, flags, storage
from gpushard.commands import output_names, outputs, run, status, worker_generation
from gpushard.commands.options import RunRequest
from gpushard.job import Generation, Job, Plan, datasets, generations
from gpushard.merger import destination, merging
from gpushard.runner import identity
from gpushard.runner.clusters import slurm, slurm_scripts
from gpushard.runner.clusters.slurm import Queued
from gpushard.runner.clusters.slurm_scripts import SlurmOptions
from gpushard.runner.gpus.devices import DeviceOptions
from gpushard.runner.identity import Identified
from gpushard.runner.workers import worker_table

_GPUSHARD = (sys.executable, "-P", "-m", "gpushard")


def submit(request: RunRequest, options: SlurmOptions, typed: Sequence[str]) -> None:
    """`typed` is the command line, from which the advice to submit again is made."""
    job, options = Job.at(request.places.job), _with_gpus(options, request.devices)
    if request.places.output == destination.STDOUT:
        raise UsageError("A submitted job has no standard output to merge into. Name a file.")
    if "\\" in str(job.root):
        raise UsageError(f"Slurm cannot write logs in {job.root}, for its backslash. Use --job.")
    if options.merge_sbatch and request.places.output is None:
        raise UsageError("--merge-sbatch is for the merge, so it needs -o.")
    if not options.dry_run:
        slurm.require()
    worker = run.check(job, request, elsewhere=bool(options.setup))
    again = _again(typed)
    array, merge = _scripts(job, request, worker, options, again)
    if options.dry_run:
        print("\n".join(filter(None, (array(options.tasks), merge))), end="")
        return

    tasks = min(options.tasks, _array_limit(options.tasks, array(options.tasks)))
    slurm.check(array(tasks), (), is_merge=False)
    if merge:
        slurm.check(merge, slurm_scripts.unset_for_merge(options), is_merge=True)
    job, plan = run.planned(job, request, worker, elsewhere=True)
    generation = _enter_generation(job, plan, request, worker, options)
    results = datasets.results(job, plan, generation.folder)
    results.tidy()
    left = len(plan.shards) - len(results.list().done)
    if left < tasks:
        console.info(f"{console.count(left, 'shard')} to do, so {console.count(left, 'task')}.")
    queued = _queue(job, array(min(left, tasks)) if left else None, merge, options)
    if options.wait:
        slurm.wait(queued)
        _check_outcome(job, plan, request, worker, again)
    elif queued:
        console.info(f"`{job.command('status')}` shows the progress. The logs go to {job.logs}.")
    if error := outputs.refusal(job, plan):
        raise error


def _with_gpus(options: SlurmOptions, devices: DeviceOptions) -> SlurmOptions:
    """Fill in the default of --gpus-per-task, and hold it against the devices' flags."""
    gpus = options.gpus_per_task
    if gpus is None:
        gpus = 0 if devices.cpu else devices.gpus_per_worker
    if devices.cpu and gpus:
        raise UsageError("--cpu would leave the GPUs of --gpus-per-task idle. Give one of them.")
    if gpus % devices.gpus_per_worker:
        raise UsageError("--gpus-per-task must be a multiple of --gpus-per-worker.")
    if not gpus and not devices.cpu and "gpu" not in str(options.sbatch):
        raise UsageError("With --gpus-per-task 0, say --cpu N, or ask for GPUs through --sbatch.")
    return replace(options, gpus_per_task=gpus)


def _array_limit(tasks: int, script: str) -> int:
    limit = slurm.array_limit(script)
    if limit == 0:
        raise UsageError("This cluster does not allow array jobs (its MaxArraySize is 0).")
    if limit and tasks > limit:
        console.info(f"This cluster allows {limit:,} tasks in an array; they will do every shard.")
    return limit or tasks


def _enter_generation(
    job: Job, plan: Plan, request: RunRequest, worker: Identified, options: SlurmOptions
) -> Generation:
    """With --restart the results are discarded here, once, and not by the tasks."""
    current = generations.latest(job)
    # Set-up lines can change which script a bare name stands for, and the login node does not run
    # them. If all else is the same, it is left to the tasks to compare that script.
    undecided = options.setup and worker_table.describe(worker.spec).looked_up
    same = current and identity.digest_of(current) == worker.digest
    if current and same and undecided and not request.running.restart:
        return current
    return worker_generation.enter(job, plan, worker, request)


def _scripts(
    job: Job, request: RunRequest, worker: Identified, options: SlurmOptions, again: str
) -> tuple[Callable[[int], str], str | None]:
    """A function from the number of tasks to their script, and the merge's script if one is due."""
    name = f"gpushard-{storage.digest(os.path.realpath(job.root))[:6]}"
    options = replace(
        options, setup=[*options.setup, f"export {identity.SUBMITTED}={worker.digest}"]
    )
    directory, place = worker.spec.directory, f"--job={job.root}"
    words = flags.to_arguments(request.devices, request.running, *worker.spec.groups)
    task = [*_GPUSHARD, "run", place, *words]
    array = partial(slurm_scripts.array, options, name, directory, task)
    if request.places.output is None:
        return array, None
    slash = os.sep * request.places.output.endswith(os.sep)  # which asks for a folder of parts
    output = f"--output={os.path.abspath(request.places.output)}{slash}"
    merge = [*_GPUSHARD, "merge", place, *flags.to_arguments(request.merging), output]
    return array, slurm_scripts.merge(options, name, directory, merge, again)


def _again(typed: Sequence[str]) -> str:
    end = typed.index("--") if "--" in typed else len(typed)
    kept = [word for word in typed[:end] if word not in ("--restart", "--dry-run")]
    return f"cd {shlex.quote(os.getcwd())} && {shlex.join(['gpushard', *kept, *typed[end:]])}"


def _queue(job: Job, array: str | None, merge: str | None, options: SlurmOptions) -> list[Queued]:
    queued = []
    if array:
        queued.append(slurm.submit(_save(job, "tasks", array), job.logs / "slurm-%A_%a.log", ()))
    if merge:
        # It also waits for earlier submissions of this job, which share its name.
        log, unset = job.logs / "slurm-%j-merge.log", slurm_scripts.unset_for_merge(options)
        try:
            queued.append(slurm.submit(_save(job, "merge", merge), log, unset, after=queued))
        except BaseException:
            for tasks in queued:
                slurm.cancel(tasks)
            raise
    kinds = ["array"] * bool(array) + ["merge"] * bool(merge)
    for kind, one in zip(kinds, queued, strict=True):
        print(kind, one.id, flush=True)
    if queued and queued[0].cluster:
        console.info(f"They are on the cluster {queued[0].cluster}.")
    return queued


def _save(job: Job, role: str, script: str) -> Path:
    path = job.script(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{role}")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(script))
    console.info(f"Submitting {path}")
    return path


def _check_outcome(
    job: Job, plan: Plan, request: RunRequest, worker: Identified, again: str
) -> None:
    """After --wait: raise unless the job folder and the output show that all went well."""
    if not ((current := generations.latest(job)) and identity.digest_of(current) == worker.digest):
        raise ChangedError("A later run or submission gave this job another worker.")
    found, output = status.gather(job), request.places.output
    if found["shards"]["done"] < found["shards"]["total"]:
        raise IncompleteError(
            f"The jobs have ended with shards missing.\n{status.render(found)}\n"
            f"The logs are in {job.logs}. This submits only what is missing: {again}"
        )
    for dataset in datasets.of(job, plan):
        path = output and output_names.output_of(output, dataset.job)
        if output and path and not merging.is_merged(dataset.job, Path(path), request.merging):
            raise IncompleteError(
                f"Every shard is done, but the merge job did not write {path}. Its log is in "
                f"{job.logs}. Try `{job.command('merge')} -o {shlex.quote(output)}`."
            )
    console.info("Done.")
