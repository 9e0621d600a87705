"""Generations, which tie results to one worker identity so that two models' results never mix.

A job gets a new generation whenever the job is restarted or its worker changes. The generation with
the highest number is current. A run stops when it finds that its generation is no longer current.
"""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace

from gpushard.base import ChangedError, InputError, console, storage
from gpushard.base.json_types import JsonObject
from gpushard.job import baselines, datasets, dependencies, heartbeats, plan as plans
from gpushard.job.dependencies import Change, Decision, Dependencies, Identity, Policy, Role
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.results import Receipt, ResultFolder
from gpushard.job.worker_spec import WorkerSpec

#: The JSON key under which `Generation.folder` is saved, as it was in job format 1.
_FOLDER_KEY = "store"
#: A part of the error for a changed worker. A command that lacks the flag removes this part.
KEEP_RESULTS_ADVICE = "or --keep-results to keep them, "


@dataclass(frozen=True)
class Generation:
    """A period in a job's life during which the worker has one identity."""

    number: int
    #: The number of the result folder. This equals `number`, unless --keep-results carried an
    #: earlier generation's folder over.
    folder: int
    identity: Identity
    worker: JsonObject  # The saved `WorkerSpec` with which the generation was opened.
    #: The array job that opened the generation. The array's other tasks must not restart it again.
    opened_by: str | None = None

    def results(self, job: Job) -> ResultFolder:
        """Return the folder that holds this generation's results."""
        return ResultFolder(job, self.folder)


@dataclass(frozen=True)
class IncomingWorker:
    """A worker that is about to run, with the current state of its files."""

    spec: WorkerSpec
    identity: Identity
    dependencies: Dependencies = field(default_factory=Dependencies)
    #: The names of the dependencies that this run does not compare.
    ignored: frozenset[str] = frozenset()
    #: Whether this process finds the same files as the worker will. It is False on a login node if
    #: the tasks will run in another environment.
    sees_all_files: bool = True
    #: The array job that this run is a task of, if any.
    array: str | None = None
    #: Whether other live runs are taken into account. See `has_peers` in `dependencies.decide`.
    defers_to_peers: bool = True


def latest(job: Job) -> Generation | None:
    """Return the current generation, or None if the job has no generation yet."""
    numbers = _saved_numbers(job)
    return _load(job, max(numbers)) if numbers else None


def identities(job: Job) -> list[Identity]:
    """Return the identity of every generation that shares the current result folder."""
    current = latest(job)
    if current is None:
        return []
    numbers = (number for number in _saved_numbers(job) if number >= current.folder)
    return [_load(job, number).identity for number in numbers]


def _saved_numbers(job: Job) -> list[int]:
    """Return the numbers of all of the job's generations, in no particular order."""
    stems = [name.removesuffix(".json") for name in storage.names(job.generations)]
    return [int(stem) for stem in stems if stem.isdigit()]


def _load(job: Job, number: int) -> Generation:
    path = job.generation(number)
    try:
        saved = storage.read_json(path)
        saved["identity"] = Identity(**saved["identity"])
        saved["worker"] = _validate_worker(saved["worker"])
        folder = saved.pop(_FOLDER_KEY)
        return Generation(folder=folder, **saved)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}), so gpushard cannot tell which worker made the results. "
            "Restore the file from a copy, or split again into a new folder with --job."
        ) from error


def last_worker(job: Job, generation: Generation) -> JsonObject:
    """Return the generation's saved worker, with the settings (such as --expect) last used."""
    try:
        return _validate_worker(storage.read_json(job.last_worker(generation.number)))
    except (FileNotFoundError, ValueError):
        return generation.worker


def kept_shards(generation: Generation, receipts: Iterable[Receipt]) -> list[int]:
    """Return the shards whose results were kept from an earlier generation."""
    shards: list[int] = []
    for receipt in receipts:
        if receipt.generation != generation.number:
            shards.extend(receipt.span)
    return shards


def kept_results_note(generation: Generation, receipts: Iterable[Receipt]) -> str | None:
    """Return a note for the user if --keep-results kept an earlier worker's results, else None."""
    shards = kept_shards(generation, receipts)
    if not shards:
        return None
    return (
        f"the results of {console.shards(shards)} come from an earlier worker or model, "
        "and were kept by --keep-results."
    )


def check_current(job: Job, number: int) -> None:
    """Raise ChangedError if another run has opened a later generation or made a later plan."""
    if storage.exists(job.generation(number + 1)):
        raise ChangedError(
            "Another run restarted this job or gave it a different worker, so this run has "
            "stopped. To run two workers on one input, give each its own --job."
        )
    if storage.exists(job.next.plan):
        raise plans.replanned_error()


def enter(
    job: Job,
    plan: Plan | None,
    incoming: IncomingWorker,
    policy: Policy,
    check: Callable[[Generation], None] = lambda _: None,
) -> Generation:
    """Join the current generation if it belongs to this worker, or else open the next generation.

    Args:
        job: The job folder.
        plan: The job's plan. It may be None unless the job has samples.
        incoming: The worker that is about to run.
        policy: What the user wants done with existing results.
        check: Called first with the current generation. It may raise to reject that generation.
    """
    job.generations.mkdir(exist_ok=True)
    generation = None
    # Try again whenever another run opens a generation first.
    while generation is None:
        if current := latest(job):
            check(current)
            generation = _join_or_replace(job, plan, current, incoming, policy)
        else:
            generation = _try_open(job, incoming, number=1, folder=1)
    settings = incoming.spec.to_json()
    if storage.digest(last_worker(job, generation)) != storage.digest(settings):
        storage.replace_json(job.last_worker(generation.number), settings)
    if incoming.sees_all_files:
        baselines.save_if_missing(job, generation.number, incoming.dependencies)
    _make_folders(job, generation)
    generation.results(job).remove_earlier()
    return generation


def list_changes(job: Job, generation: Generation, incoming: IncomingWorker) -> list[Change]:
    """List how the incoming worker differs from the generation's worker.

    The watched files are compared only if the identities are the same.
    """
    if identity_changes := incoming.identity.changes_since(generation.identity):
        return identity_changes
    file_changes = baselines.list_changes(job, generation.number, incoming.dependencies)
    if not incoming.sees_all_files:
        visible = incoming.dependencies.checksums
        file_changes = [change for change in file_changes if change.name in visible]
    return [change for change in file_changes if change.name not in incoming.ignored]


def _join_or_replace(
    job: Job, plan: Plan | None, current: Generation, incoming: IncomingWorker, policy: Policy
) -> Generation | None:
    """Return the current generation if the worker may join it, or else open the next generation.

    Return None if another run opened the next generation first.
    """
    differences = list_changes(job, current, incoming)
    is_same_array = incoming.array is not None and current.opened_by == incoming.array
    if is_same_array and all(change.role is Role.DATA for change in differences):
        # Another task of the same array job has already carried out the restart.
        policy = replace(policy, restart=False)
    done: set[int] = set()
    has_peers = False
    if differences:
        results = datasets.open_results(job, plan, current.folder) if plan else current.results(job)
        done = results.list().done
        has_peers = incoming.defers_to_peers and bool(heartbeats.read_live(job, current.number))
    decision = dependencies.decide(differences, policy, has_results=bool(done), has_peers=has_peers)
    if decision is Decision.RESUME:
        return current
    if decision is Decision.REFUSE:
        raise _worker_changed_error(differences, len(done))
    number = current.number + 1
    if decision is Decision.KEEP_RESULTS:
        return _try_open(job, incoming, number=number, folder=current.folder)
    if policy.rerun_changed and not policy.restart:
        console.notice(
            f"Computing everything again, because {dependencies.describe_changes(differences)}."
        )
    return _try_open(job, incoming, number=number, folder=number)


def _try_open(job: Job, incoming: IncomingWorker, *, number: int, folder: int) -> Generation | None:
    """Save and return a new generation. Return None if another run has taken that number."""
    generation = Generation(
        number, folder, incoming.identity, incoming.spec.to_json(), incoming.array
    )
    saved = asdict(generation)
    saved[_FOLDER_KEY] = saved.pop("folder")
    return generation if storage.create_json(job.generation(number), saved) else None


def _worker_changed_error(differences: list[Change], done_count: int) -> ChangedError:
    message = (
        f"The worker is not the one that made this job's {done_count:,} finished shards: "
        f"{dependencies.describe_changes(differences)}. Use --restart to discard those results, "
        f"{KEEP_RESULTS_ADVICE}or use another --job."
    )
    if all(change.role is Role.DATA for change in differences):
        message += (
            f" If the results do not depend on that file, add --no-track {differences[0].name}."
        )
    return ChangedError(message)


def _validate_worker(worker: object) -> JsonObject:
    """Return `worker` if it looks like a saved `WorkerSpec`, and raise ValueError otherwise."""
    if not isinstance(worker, dict) or "directory" not in worker:
        raise ValueError("it does not describe a worker")
    return worker


def _make_folders(job: Job, generation: Generation) -> None:
    number = generation.number
    for folder in (job.results(generation.folder), job.claims(number), job.failures(number)):
        folder.mkdir(parents=True, exist_ok=True)
    for folder in (job.logs, job.runs):
        folder.mkdir(exist_ok=True)
