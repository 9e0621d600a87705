"""`submit`: check a job on the login node, then queue its tasks and its merge."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from gpushard.base import console, storage
from gpushard.base.errors import ChangedError, IncompleteError, UsageError
from gpushard.commands import options as arguments
from gpushard.commands import run as workflow
from gpushard.commands import status as report
from gpushard.commands.run import Checked, Flags
from gpushard.job import generations
from gpushard.job.generations import Generation
from gpushard.job.paths import Job
from gpushard.merger import destination, merging
from gpushard.merger.options import merge_options
from gpushard.runner.clusters import slurm, slurm_scripts
from gpushard.runner.clusters.slurm_scripts import Resources

_GPUSHARD = (sys.executable, "-P", "-m", "gpushard")
_PASSED_ON = (
    "cpu",
    "workers_per_gpu",
    "gpus_per_worker",
    "retries",
    "stall_timeout",
    "scratch",
    "keep_results",
)


@dataclass(frozen=True)
class _Scripts:
    array: str | None
    merge: str | None


def submit(job: Job, flags: Flags, typed: Sequence[str]) -> None:
    """`typed` is the command line, from which the advice to submit again is made."""
    resources = _resources(flags)
    if flags["output"] == destination.STDOUT:
        raise UsageError("A submitted job has no standard output to merge into. Name a file.")
    if "\\" in str(job.root):
        raise UsageError(f"Slurm cannot write logs in {job.root}, for its backslash. Use --job.")
    if not flags["dry_run"]:
        slurm.require()
    checked = workflow.check(job, flags, elsewhere=bool(resources.setup))
    again = _again(typed)
    scripts = _scripts(job, flags, checked, resources, again)
    if flags["dry_run"]:
        print("\n".join(filter(None, (scripts.array, scripts.merge))), end="")
        return
    resources = replace(resources, tasks=min(resources.tasks, _array_limit(resources.tasks)))
    scripts = _scripts(job, flags, checked, resources, again)
    for script, gpus in ((scripts.array, True), (scripts.merge, False)):
        if script:
            slurm.check(script, gpus=gpus)

    left = len(workflow.planned(job, flags).shards) - _enter(job, flags, checked, resources)
    if left < resources.tasks:
        console.say(f"{console.count(left, 'shard')} to do, so {console.count(left, 'task')}.")
    scripts = _scripts(
        job, flags, checked, replace(resources, tasks=min(left, resources.tasks)), again
    )
    ids = _queue(job, scripts)
    if flags["wait"]:
        slurm.wait(ids)
        _judge(job, flags, checked, again)
    elif ids:
        console.say(f"`{job.command('status')}` shows the progress. The logs go to {job.logs}.")


def _resources(flags: Flags) -> Resources:
    arguments.at_least(1, tasks=flags["tasks"], cpus=flags["cpus"])
    arguments.at_least(0, gpus_per_task=flags["gpus_per_task"], max_requeues=flags["max_requeues"])
    workflow.run_options(flags)
    devices = workflow.device_options(flags)
    values = {field.name: flags[field.name] for field in fields(Resources)}
    values |= {"setup": flags["setup"] or (), "sbatch": flags["sbatch"] or ()}
    if values["gpus_per_task"] is None:
        values["gpus_per_task"] = 0 if devices.cpu else devices.gpus_per_worker
    if devices.cpu and values["gpus_per_task"]:
        raise UsageError("--cpu would leave the GPUs of --gpus-per-task idle. Give one of them.")
    if values["gpus_per_task"] % devices.gpus_per_worker:
        raise UsageError("--gpus-per-task must be a multiple of --gpus-per-worker.")
    if not values["gpus_per_task"] and not devices.cpu and "gpu" not in str(values["sbatch"]):
        raise UsageError("With --gpus-per-task 0, say --cpu N, or ask for GPUs through --sbatch.")
    return Resources(**values)


def _array_limit(tasks: int) -> int:
    limit = slurm.max_array_size()
    if limit == 0:
        raise UsageError("This cluster does not allow array jobs (its MaxArraySize is 0).")
    if limit and tasks > limit:
        console.say(f"This cluster allows {limit:,} tasks in an array; they will do every shard.")
    return limit or tasks


def _enter(job: Job, flags: Flags, checked: Checked, resources: Resources) -> int:
    """Returns how many shards are done. A restart happens here, once, and not in the tasks."""
    generation = generations.latest(job)
    # Set-up lines can change which script a name stands for. Then only the tasks can compare it.
    undecided = resources.setup and checked.worker.looked_up
    if not (generation and undecided and _is_ours(generation, checked)) or flags["restart"]:
        generation = workflow.enter(job, flags, checked)
    results = generation.results(job)
    results.tidy()
    return len(results.list().done)


def _is_ours(generation: Generation, checked: Checked) -> bool:
    theirs = generation.identity.portable(generation.worker)
    return theirs == checked.identity.portable(checked.worker)


def _scripts(
    job: Job, flags: Flags, checked: Checked, resources: Resources, again: str
) -> _Scripts:
    name = f"gpushard-{storage.digest(os.path.realpath(job.root))[:6]}"
    directory = checked.worker.directory
    pin = f"export {generations.SUBMITTED}={checked.identity.portable(checked.worker)}"
    resources = replace(resources, setup=[*resources.setup, pin])
    settings = {key: flags[key] for key in _PASSED_ON}
    settings["scratch"] = workflow.run_options(flags).scratch
    for key in ("workers_per_gpu", "gpus_per_worker"):
        settings[key] = settings[key] if settings[key] > 1 else None
    run = [
        *_GPUSHARD,
        "run",
        *arguments.words({"job": job.root, **settings, **checked.worker.flags}),
    ]
    array = slurm_scripts.array(resources, name, directory, run) if resources.tasks else None
    if flags["output"] is None:
        return _Scripts(array, None)
    settings = dict(vars(merge_options(flags)))
    settings |= {"job": job.root, "output": os.path.abspath(flags["output"])}
    merge = [*_GPUSHARD, "merge", *arguments.words(settings)]
    return _Scripts(array, slurm_scripts.merge(resources, name, directory, merge, again))


def _again(typed: Sequence[str]) -> str:
    end = typed.index("--") if "--" in typed else len(typed)
    flags = [word for word in typed[:end] if word not in ("--restart", "--dry-run")]
    return f"cd {shlex.quote(os.getcwd())} && {shlex.join(['gpushard', *flags, *typed[end:]])}"


def _queue(job: Job, scripts: _Scripts) -> list[str]:
    ids = []
    if scripts.array:
        path = _save(job, "tasks", scripts.array)
        ids.append(slurm.submit(path, job.logs / "slurm-%A_%a.log", gpus=True))
    if scripts.merge:
        # With `singleton` it also waits for earlier submissions of this job, which share its name.
        after = ",".join([*(f"afterany:{job_id}" for job_id in ids), "singleton"])
        try:
            path = _save(job, "merge", scripts.merge)
            ids.append(
                slurm.submit(path, job.logs / "slurm-%j-merge.log", gpus=False, dependency=after)
            )
        except BaseException:
            for job_id in ids:
                slurm.cancel(job_id)
            raise
    kinds = ["array"] * bool(scripts.array) + ["merge"] * bool(scripts.merge)
    for kind, job_id in zip(kinds, ids, strict=True):
        print(kind, job_id, flush=True)
    return ids


def _save(job: Job, role: str, script: str) -> Path:
    path = job.script(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{role}")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(script))
    console.say(f"Submitting {path}")
    return path


def _judge(job: Job, flags: Flags, checked: Checked, again: str) -> None:
    if not ((generation := generations.latest(job)) and _is_ours(generation, checked)):
        raise ChangedError("A later run or submission gave this job another worker.")
    status, output = report.gather(job), flags["output"]
    if status["state"] != "done":
        raise IncompleteError(
            f"The jobs have ended with shards missing.\n{report.render(status)}\n"
            f"The logs are in {job.logs}. This submits only what is missing: {again}"
        )
    if output and not merging.is_merged(job, Path(output), merge_options(flags)):
        raise IncompleteError(
            f"Every shard is done, but the merge job did not write {output}. Its log is in "
            f"{job.logs}. Try `{job.command('merge')} -o {shlex.quote(output)}`."
        )
    console.say("Done.")
