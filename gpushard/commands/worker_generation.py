"""Bring a run's worker into a generation of the job, and say what of its files is not watched."""

import os
from collections.abc import Sequence
from dataclasses import replace

from gpushard.base import UsageError, console, storage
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
from gpushard.runner.identity import Identified
from gpushard.splitter import planning

_STANDARD_STREAMS = ("/proc/self/fd/1", "/proc/self/fd/2")
_UNWATCHED_SHOWN = 10


def enter(
    job: Job, plan: Plan, worker: Identified, request: RunRequest, *, defers_to_peers: bool = True
) -> Generation:
    """Join the worker's generation or open one. With --restart, this discards the results."""
    identity.check_submitted(worker.digest)
    options, task = request.running, batch_systems.array_task()
    own_files = _own_files(job, plan, worker, request)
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
        results = datasets.results(job, plan, generation.folder)
        skipped.check_limit(results, worker.spec.common.skip_bad)
    return generation


def protected_paths(job: Job, worker: Identified) -> list[str]:
    """Return the worker's files, which no output may replace.

    An earlier output of the job is not among them, though one of the worker's words may name it.
    """
    outputs = worker.dependencies.names_of(
        planning.own_outputs(job) if storage.exists(job.plan) else ()
    )
    files = (one for one in worker.files if one.role is not Role.DATA or one.name not in outputs)
    return [path for file in files for path in file.paths]


def check_tracked(job: Job, worker: WorkerSpec) -> None:
    """Refuse a tracked folder that holds the job folder, as every result would change it."""
    for name in worker.common.track:
        if job.root.resolve().is_relative_to(worker.path(name).resolve()):
            raise UsageError(
                f"--track {name} holds the job folder {job.root}, so every result would change it. "
                "Track the files themselves, or name a --job elsewhere."
            )


def report_unwatched(
    job: Job, worker: Identified, inputs: Sequence[str], output: str | None
) -> None:
    """Point out each folder or pattern that the worker names, unless something else covers it."""
    common = worker.spec.common
    covered = [str(worker.spec.path(name)) for name in (*common.track, *common.no_track)]
    covered += [str(job.root), *inputs, *([output] if output else [])]
    places = set(map(os.path.realpath, covered))
    shown = 0
    for word, path in worker.unwatched:
        if os.path.realpath(worker.spec.path(path)) not in places and shown < _UNWATCHED_SHOWN:
            what = f"The folder {word} is" if word == path else f"The files {word} are"
            console.info(f"{what} not watched. If results depend on that, add --track {path}.")
            shown += 1


def _own_files(job: Job, plan: Plan, worker: Identified, request: RunRequest) -> set[str]:
    """Return the worker's words that name files which gpushard writes: its outputs and its log."""
    written = list(_STANDARD_STREAMS)
    if output := request.places.output:
        written += [output_names.output_of(output, one.job) for one in datasets.of(job, plan)]
    names = worker.dependencies.names_of(written)
    # An earlier output is a true dependency if it was there before the worker first ran.
    current = generations.latest(job)
    if current and not request.running.restart and current.identity == worker.identity:
        baseline = baselines.load(job, current.number)
        if baseline is not None:
            names |= worker.dependencies.names_of(planning.own_outputs(job)) - baseline.keys()
    return names


def _check_submitted(current: Generation) -> None:
    identity.check_submitted(identity.digest_of(current))
