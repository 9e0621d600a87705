"""Generations tie results to one worker identity, so that two models' results never mix.

A job gets a new generation whenever it is restarted or its worker changes. Only the one with the
highest number is current, and a run that finds its own outdated stops.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from gpushard.base import ChangedError, InputError, console, storage
from gpushard.job import datasets, plan as plans, watched
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.results import Receipt, ResultFolder
from gpushard.job.worker_spec import Saved, WorkerSpec

_FOLDER_KEY = "store"  # what format 1 calls `Generation.folder`


@dataclass(frozen=True)
class Identity:
    """All that decides a worker's results, as far as gpushard can tell."""

    arguments: dict[str, Any]
    files: dict[str, str]  # the role or name of each script and model, and its checksum

    def differences(self, old: "Identity") -> list[str]:
        changes = [
            f"{name} was {old.arguments.get(name)!r} and is now {self.arguments.get(name)!r}"
            for name in sorted(self.arguments.keys() | old.arguments.keys())
            if self.arguments.get(name) != old.arguments.get(name)
        ]
        for name in sorted(self.files.keys() | old.files.keys()):
            if name in self.files and name in old.files:
                if self.files[name] != old.files[name]:
                    changes.append(f"the content of {name} differs")
            elif not changes:
                changes.append(f"{name} is {'now' if name in self.files else 'no longer'} used")
        return changes


@dataclass(frozen=True)
class Generation:
    number: int
    folder: int  # the number of its result folder: its own, or an earlier one after --keep-results
    identity: Identity
    worker: Saved
    opened_by: str | None = None  # the array job, whose other tasks must not restart it again

    def results(self, job: Job) -> ResultFolder:
        return ResultFolder(job, self.folder)


def latest(job: Job) -> Generation | None:
    numbers = _numbers(job)
    return _load(job, max(numbers)) if numbers else None


def identities(job: Job) -> list[Identity]:
    """Return those of the current generation, and of any earlier one whose results it kept."""
    if (current := latest(job)) is None:
        return []
    numbers = (number for number in _numbers(job) if number >= current.folder)
    return [_load(job, number).identity for number in numbers]


def _numbers(job: Job) -> list[int]:
    stems = [name.removesuffix(".json") for name in storage.names(job.generations)]
    return [int(stem) for stem in stems if stem.isdigit()]


def _load(job: Job, number: int) -> Generation:
    path = job.generation(number)
    try:
        saved = storage.read_json(path)
        saved["identity"], saved["worker"] = Identity(**saved["identity"]), _sound(saved["worker"])
        return Generation(folder=saved.pop(_FOLDER_KEY), **saved)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}), so the results cannot be tied to a worker. "
            "Restore it from a copy, or split again into a new folder with --job."
        ) from error


def last_worker(job: Job, generation: Generation) -> Saved:
    """The generation's worker with the settings, such as --expect, that it last ran with."""
    try:
        return _sound(storage.read_json(job.last_worker(generation.number)))
    except (FileNotFoundError, ValueError):
        return generation.worker


def kept(generation: Generation, receipts: Iterable[Receipt]) -> list[int]:
    """The shards whose results an earlier worker made."""
    return [shard for one in receipts if one.generation != generation.number for shard in one.span]


def mixture(generation: Generation, receipts: Iterable[Receipt]) -> str | None:
    """A note for the user, if --keep-results left results by an earlier worker."""
    if not (shards := kept(generation, receipts)):
        return None
    return (
        f"the results of {console.shards(shards)} come from an earlier worker or model, "
        "and were kept by --keep-results."
    )


def check_current(job: Job, number: int) -> None:
    if storage.exists(job.generation(number + 1)):
        raise ChangedError(
            "Another run restarted this job or gave it a different worker, so this one stops. "
            "To run two workers on one input, give each its own --job."
        )
    if storage.exists(job.next.plan):
        raise plans.replanned()


def enter(
    job: Job,
    worker: WorkerSpec,
    identity: Identity,
    *,
    restart: bool = False,
    keep_results: bool = False,
    rerun_changed: bool = False,
    plan: Plan | None = None,
    opened_by: str | None = None,
    watching: Mapping[str, str | None] | None = None,
    check: Callable[[Generation], None] = lambda _: None,
) -> Generation:
    """Join the current generation if it is this worker's, or open the next.

    `plan` is needed if it has samples.
    `watching` has the checksums of the files that `watched` describes.
    `check` is shown the current generation first, and may refuse it by raising.
    """
    job.generations.mkdir(exist_ok=True)
    settings = worker.to_json()
    while True:  # until this run has opened a generation, or has joined another run's
        if old := latest(job):
            check(old)
        changes = identity.differences(old.identity) if old else []
        if old and old.identity == identity:
            changes = watched.changes(job, old.number, watching or {})
        if old and old.identity == identity and not changes:
            restarted_by_peer = opened_by is not None and old.opened_by == opened_by
            if not restart or restarted_by_peer:
                generation = old
                break
        number = folder = old.number + 1 if old else 1
        discards = restart or (rerun_changed and not keep_results)
        if old and not discards and (done := _results(job, plan, old).list().done):
            if not keep_results:
                raise ChangedError(
                    f"The worker is not the one that made this job's {len(done):,} finished "
                    f"shards: {'; '.join(changes)}. Use --restart to "
                    "discard those results, --keep-results to keep them, or another --job."
                )
            folder = old.folder
        elif old and rerun_changed and not restart:
            console.say(f"Computing afresh, as {'; '.join(changes)}.")
        generation = Generation(number, folder, identity, settings, opened_by)
        saved = asdict(generation)
        saved[_FOLDER_KEY] = saved.pop("folder")
        if storage.create_json(job.generation(number), saved):
            break
    if storage.digest(last_worker(job, generation)) != storage.digest(settings):
        storage.replace_json(job.last_worker(generation.number), settings)
    watched.remember(job, generation.number, {k: v for k, v in (watching or {}).items() if v})
    _make_folders(job, generation)
    generation.results(job).remove_earlier()
    return generation


def _results(
    job: Job, plan: Plan | None, generation: Generation
) -> datasets.Results | ResultFolder:
    return datasets.results(job, plan, generation.folder) if plan else generation.results(job)


def _sound(worker: object) -> Saved:
    if not isinstance(worker, dict) or "directory" not in worker:
        raise ValueError("it does not describe a worker")
    return worker


def _make_folders(job: Job, generation: Generation) -> None:
    number = generation.number
    for folder in (job.results(generation.folder), job.claims(number), job.failures(number)):
        folder.mkdir(parents=True, exist_ok=True)
    for folder in (job.logs, job.runs):
        folder.mkdir(exist_ok=True)
