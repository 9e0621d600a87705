"""Join a run's worker to a generation of the job, and report which of its files are watched."""

import os
from collections.abc import Sequence
from dataclasses import replace

from gpushard.base import UsageError, console, flags, storage
from gpushard.base.remote import urls
from gpushard.commands import output_names
from gpushard.commands.options import RunRequest
from gpushard.job import (
    Generation,
    Job,
    Plan,
    WorkerSpec,
    baselines,
    datasets,
    generations,
    skipped,
)
from gpushard.job.dependencies import Policy, Role
from gpushard.runner import batch_systems, identity
from gpushard.runner.identity import IdentifiedWorker
from gpushard.splitter import planning

_STANDARD_STREAMS = ("/proc/self/fd/1", "/proc/self/fd/2")
_MAX_UNWATCHED_SHOWN = 10


def enter(
    job: Job,
    plan: Plan,
    worker: IdentifiedWorker,
    request: RunRequest,
    *,
    defers_to_peers: bool = True,
) -> Generation:
    """Join the worker's generation, or start a new one. With --restart, discard the results.

    With `defers_to_peers`, a changed file is tolerated for now if a worker of another live run
    may be writing that file.
    """
    identity.check_submitted(worker.digest)
    options = request.running
    task = batch_systems.array_task()
    own_files = _files_written_by_gpushard(job, plan, worker, request)
    incoming = replace(
        worker.incoming,
        ignored=frozenset(worker.untracked | own_files),
        array=task.array if task else None,
        defers_to_peers=defers_to_peers,
    )
    policy = Policy(options.restart, options.keep_results, options.rerun_changed)
    generation = generations.enter(job, plan, incoming, policy, _check_submitted)
    baselines.mark_written(job, generation.number, own_files)
    if "skip_bad" in worker.spec.common.given_names:
        results = datasets.open_results(job, plan, generation.folder)
        skipped.check_limit(results, worker.spec.common.skip_bad)
    return generation


def protected_paths(job: Job, worker: IdentifiedWorker) -> list[str]:
    """Return the paths of the worker's files, which no output may replace.

    An earlier output of this job is left out, even if the worker's command mentions it.
    """
    earlier_outputs = planning.written_outputs(job) if storage.exists(job.plan) else ()
    names_of_outputs = worker.dependencies.names_of(earlier_outputs)
    paths: list[str] = []
    for file in worker.files:
        is_earlier_output = file.role is Role.DATA and file.name in names_of_outputs
        if not is_earlier_output:
            paths += file.paths
    return paths


def check_tracked(job: Job, worker: WorkerSpec) -> None:
    """Raise if a --track folder contains the job folder, as every new result would change it."""
    for name in worker.common.track:
        if job.root.resolve().is_relative_to(worker.path(name).resolve()):
            raise UsageError(
                f"--track {name} holds the job folder {job.root}, so every result would change it. "
                "Track the files themselves, or name a --job elsewhere."
            )


def report_files(
    job: Job, worker: IdentifiedWorker, inputs: Sequence[str], output: str | None
) -> None:
    """Report each folder or pattern that the worker mentions but that gpushard does not watch.

    Inputs, the output, and paths given to --track or --no-track need no such notice. With
    --verbose, also list the files that are watched.
    """
    for file in worker.files:
        for path in file.paths:
            console.debug(f"The worker's files include {path}.")
    options = worker.spec.common
    covered = [str(worker.spec.path(name)) for name in (*options.track, *options.no_track)]
    covered += [str(job.root), *inputs]
    if output:
        covered.append(output)
    covered_paths = set(map(os.path.realpath, covered))
    unwatched = [
        (argument, path)
        for argument, path in worker.unwatched
        if os.path.realpath(worker.spec.path(path)) not in covered_paths
    ]
    for argument, path in unwatched[:_MAX_UNWATCHED_SHOWN]:
        subject = f"The folder {argument} is" if argument == path else f"The files {argument} are"
        console.notice(
            f"{subject} not watched. If the results depend on the content, add --track {path}."
        )
    named_urls = urls.storage_urls_in(" ".join(flags.to_arguments(*worker.spec.groups)))
    for url in list(dict.fromkeys(named_urls))[:_MAX_UNWATCHED_SHOWN]:
        console.warn(f"{url} is not watched. If it changes, use --restart.")


def _files_written_by_gpushard(
    job: Job, plan: Plan, worker: IdentifiedWorker, request: RunRequest
) -> set[str]:
    """Return the names of the worker's dependencies that are gpushard's own outputs or its log."""
    written = list(_STANDARD_STREAMS)
    if pattern := request.paths.output:
        for dataset in datasets.list_datasets(job, plan):
            written.append(output_names.output_for(pattern, dataset.job))
    names = worker.dependencies.names_of(written)
    current = generations.latest(job)
    if current and not request.running.restart and current.identity == worker.identity:
        baseline = baselines.load(job, current.number)
        if baseline is not None:
            # An earlier output is a real dependency only if it existed when the generation began.
            earlier_outputs = worker.dependencies.names_of(planning.written_outputs(job))
            names |= earlier_outputs - baseline.keys()
    return names


def _check_submitted(current: Generation) -> None:
    identity.check_submitted(identity.generation_digest(current))
