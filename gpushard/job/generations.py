"""Generations tie results to one worker identity, so that two models never mix."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from gpushard.base import console, storage
from gpushard.base.errors import ChangedError, InputError
from gpushard.job.paths import Job
from gpushard.job.results import Receipt, ResultFolder
from gpushard.job.worker_spec import WorkerSpec

#: The variable through which a batch script names its worker.
SUBMITTED = "GPUSHARD_SUBMITTED_WORKER"
_FOLDER_KEY = "store"  # what format 1 calls `Generation.folder`


@dataclass(frozen=True)
class Identity:
    arguments: dict[str, Any]
    files: dict[str, str]  # the role or name of each script and model, and its checksum

    def portable(self, worker: WorkerSpec) -> str:
        """A digest that a login node and a compute node agree on, whatever their set-up."""
        files = {name: value for name, value in self.files.items() if name != worker.looked_up}
        return storage.digest([self.arguments, files])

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
    worker: WorkerSpec
    opened_by: str | None = None  # the array job, whose other tasks must not restart it again

    def results(self, job: Job) -> ResultFolder:
        return ResultFolder(job, self.folder)


def latest(job: Job) -> Generation | None:
    stems = [name.removesuffix(".json") for name in storage.names(job.generations)]
    numbers = [int(stem) for stem in stems if stem.isdigit()]
    if not numbers:
        return None
    path = job.generation(max(numbers))
    try:
        saved = storage.read_json(path)
        saved["identity"] = Identity(**saved["identity"])
        saved["worker"] = WorkerSpec.from_json(saved["worker"])
        return Generation(folder=saved.pop(_FOLDER_KEY), **saved)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}), so the results cannot be tied to a worker. "
            "Restore it from a copy, or split again into a new folder with --job."
        ) from error


def last_worker(job: Job, generation: Generation) -> WorkerSpec:
    """The generation's worker with the settings, such as --expect, that it last ran with."""
    try:
        return WorkerSpec.from_json(storage.read_json(job.last_worker(generation.number)))
    except (FileNotFoundError, ValueError, TypeError):
        return generation.worker


def mixture(generation: Generation, receipts: Iterable[Receipt]) -> str | None:
    """A note for the user, if --keep-results left results by an earlier worker."""
    kept = [receipt.shard for receipt in receipts if receipt.generation != generation.number]
    if not kept:
        return None
    return (
        f"the results of {console.shards(kept)} come from an earlier worker or model, "
        "and were kept by --keep-results."
    )


def check_submitted(identity: Identity, worker: WorkerSpec) -> None:
    """A queued task or merge must not serve another worker than the one that it was queued for."""
    if os.environ.get(SUBMITTED) not in (None, identity.portable(worker)):
        raise ChangedError(
            "The job's worker has been changed or replaced since this was submitted, so it stops. "
            "If no later submission is queued, submit again."
        )


def check_current(job: Job, number: int) -> None:
    if job.generation(number + 1).exists():
        raise ChangedError(
            "Another run restarted this job or gave it a different worker, so this one stops. "
            "To run two workers on one input, give each its own --job."
        )


def enter(
    job: Job,
    worker: WorkerSpec,
    identity: Identity,
    *,
    restart: bool = False,
    keep_results: bool = False,
    opened_by: str | None = None,
) -> Generation:
    """Join the current generation if it is this worker's, or open the next."""
    job.generations.mkdir(exist_ok=True)
    check_submitted(identity, worker)
    while True:
        if old := latest(job):
            check_submitted(old.identity, old.worker)
        if old and old.identity == identity:
            restarted_by_peer = opened_by is not None and old.opened_by == opened_by
            if not restart or restarted_by_peer:
                generation = old
                break
        number = folder = old.number + 1 if old else 1
        if old and not restart and (done := old.results(job).list().done):
            if not keep_results:
                raise ChangedError(
                    f"The worker is not the one that made this job's {len(done):,} finished "
                    f"shards: {'; '.join(identity.differences(old.identity))}. Use --restart to "
                    "discard those results, --keep-results to keep them, or another --job."
                )
            folder = old.folder
        generation = Generation(number, folder, identity, worker, opened_by)
        saved = {
            _FOLDER_KEY if key == "folder" else key: value
            for key, value in asdict(generation).items()
        }
        if storage.create_json(job.generation(number), saved):
            break
    if last_worker(job, generation) != worker:
        storage.replace_json(job.last_worker(generation.number), asdict(worker))
    _make_folders(job, generation)
    return generation


def _make_folders(job: Job, generation: Generation) -> None:
    number = generation.number
    for folder in (job.results(generation.folder), job.claims(number), job.failures(number)):
        folder.mkdir(parents=True, exist_ok=True)
    for folder in (job.logs, job.runs):
        folder.mkdir(exist_ok=True)
    for name in storage.names(job.all_results):
        if name.isdigit() and int(name) < generation.folder:
            with suppress(OSError):
                storage.remove(job.results(int(name)))
