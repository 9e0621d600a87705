"""Generations tie results to one worker identity, so that two models' results never mix.

A job gets a new generation whenever it is restarted or its worker changes. Only the one with the
highest number is current, and a run that finds its own outdated stops.
"""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace

from gpushard.base import ChangedError, InputError, console, storage
from gpushard.job import baselines, datasets, dependencies, heartbeats, plan as plans
from gpushard.job.dependencies import Change, Decision, Dependencies, Identity, Policy, Role
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.results import Receipt, ResultFolder
from gpushard.job.worker_spec import Saved, WorkerSpec

_FOLDER_KEY = "store"  # what format 1 calls `Generation.folder`


@dataclass(frozen=True)
class Generation:
    number: int
    folder: int  # the number of its result folder: its own, or an earlier one after --keep-results
    identity: Identity
    worker: Saved
    opened_by: str | None = None  # the array job, whose other tasks must not restart it again

    def results(self, job: Job) -> ResultFolder:
        return ResultFolder(job, self.folder)


@dataclass(frozen=True)
class IncomingWorker:
    """A worker that is about to run, as it is now."""

    spec: WorkerSpec
    identity: Identity
    dependencies: Dependencies = field(default_factory=Dependencies)
    ignored: frozenset[str] = (
        frozenset()
    )  # the names of dependencies that this run does not compare
    #: False on a login node, if the tasks will have another environment and may find other files.
    sees_all_files: bool = True
    array: str | None = None  # the array job that the run is a task of
    defers_to_peers: bool = True  # see `has_peers` in dependencies.decide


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
    plan: Plan | None,
    incoming: IncomingWorker,
    policy: Policy,
    check: Callable[[Generation], None] = lambda _: None,
) -> Generation:
    """Join the current generation if it is this worker's, or open the next.

    `plan` is needed if it has samples.
    `check` is shown the current generation first, and may refuse it by raising.
    """
    job.generations.mkdir(exist_ok=True)
    generation = None
    while generation is None:  # until no other run has opened a generation in the meantime
        if old := latest(job):
            check(old)
            generation = _follow(job, plan, old, incoming, policy)
        else:
            generation = _open(job, incoming, number=1, folder=1)
    settings = incoming.spec.to_json()
    if storage.digest(last_worker(job, generation)) != storage.digest(settings):
        storage.replace_json(job.last_worker(generation.number), settings)
    if incoming.sees_all_files:
        baselines.remember(job, generation.number, incoming.dependencies)
    _make_folders(job, generation)
    generation.results(job).remove_earlier()
    return generation


def changes(job: Job, generation: Generation, incoming: IncomingWorker) -> list[Change]:
    """List how a worker and its files differ from those of a generation."""
    if found := incoming.identity.changes_since(generation.identity):
        return found
    found = baselines.changes(job, generation.number, incoming.dependencies)
    if not incoming.sees_all_files:
        found = [change for change in found if change.name in incoming.dependencies.checksums]
    return [change for change in found if change.name not in incoming.ignored]


def _follow(
    job: Job, plan: Plan | None, old: Generation, incoming: IncomingWorker, policy: Policy
) -> Generation | None:
    """Decide what becomes of the current generation, and do it. None if another run was first."""
    found = changes(job, old, incoming)
    is_same_array = incoming.array is not None and old.opened_by == incoming.array
    if is_same_array and all(change.role is Role.DATA for change in found):
        policy = replace(policy, restart=False)  # another of its tasks has done that
    done, has_peers = set(), False
    if found:
        results = datasets.results(job, plan, old.folder) if plan else old.results(job)
        done = results.list().done
        has_peers = incoming.defers_to_peers and bool(heartbeats.live(job, old.number))
    decision = dependencies.decide(found, policy, has_results=bool(done), has_peers=has_peers)
    if decision is Decision.RESUME:
        return old
    if decision is Decision.REFUSE:
        raise _refusal(found, len(done))
    if decision is Decision.KEEP_RESULTS:
        return _open(job, incoming, number=old.number + 1, folder=old.folder)
    if policy.rerun_changed and not policy.restart:
        console.info(f"Computing afresh, as {dependencies.listed(found)}.")
    return _open(job, incoming, number=old.number + 1, folder=old.number + 1)


def _open(job: Job, incoming: IncomingWorker, *, number: int, folder: int) -> Generation | None:
    generation = Generation(
        number, folder, incoming.identity, incoming.spec.to_json(), incoming.array
    )
    saved = asdict(generation)
    saved[_FOLDER_KEY] = saved.pop("folder")
    return generation if storage.create_json(job.generation(number), saved) else None


def _refusal(found: list[Change], done: int) -> ChangedError:
    message = (
        f"The worker is not the one that made this job's {done:,} finished shards: "
        f"{dependencies.listed(found)}. Use --restart to discard those results, --keep-results to "
        "keep them, or another --job."
    )
    if all(change.role is Role.DATA for change in found):
        message += f" If results do not depend on that, say --no-track {found[0].name}."
    return ChangedError(message)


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
