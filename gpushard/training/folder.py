"""The files of a training, which lie apart in the job folder. docs/training.md describes them."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpushard.base import ChangedError, UsageError, console, storage
from gpushard.job import Identity, Job, dependencies, heartbeats
from gpushard.job.dependencies import Decision, Policy

_CHECKPOINT = re.compile(r"checkpoint-(\d+)\.npz")
_FORMAT = 1


@dataclass(frozen=True)
class TrainingProgress:
    step: int
    steps: int
    epoch: int  # from 1
    loss: float | None  # the mean of this epoch so far
    best_step: int | None
    best_validation_loss: float | None
    records_per_second: float | None = None
    seconds_left: float | None = None

    def __str__(self) -> str:
        text = f"step {self.step:,}/{self.steps:,}, epoch {self.epoch}, loss {self.loss:.4g}"
        if self.records_per_second and self.seconds_left is not None:
            text += f", {console.rate(self.records_per_second)} records/s"
            text += f", {console.duration(self.seconds_left)} left"
        return text


@dataclass(frozen=True)
class TrainingRun:
    """One training from its first step. A restart begins the next."""

    root: Path

    @property
    def identity(self) -> Path:
        return self.root / "identity.json"

    @property
    def progress(self) -> Path:
        return self.root / "progress.json"

    @property
    def history(self) -> Path:
        return self.root.parent / "history.tsv"

    @property
    def patch(self) -> Path:
        return self.root / "patch.npy"

    @property
    def data(self) -> Job:
        return Job(self.root / "data")

    @property
    def validation(self) -> Job:
        return Job(self.root / "validation")

    def checkpoint(self, step: int) -> Path:
        return self.root / f"checkpoint-{step}.npz"

    def checkpoints(self) -> list[int]:
        """Their steps, in order."""
        names = map(_CHECKPOINT.fullmatch, storage.names(self.root))
        return sorted(int(name[1]) for name in names if name)

    def model(self, length: str) -> Path:
        """What training for that length has made."""
        return self.root / f"model-{length}"

    def fault(self, start: str) -> Path:
        return self.root / f"fault-{start}.json"

    def read_progress(self) -> TrainingProgress | None:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return TrainingProgress(**storage.read_json(self.progress))
        return None


def training_dir(job: Job) -> Job:
    """It has the logs and the courses, so that `run` can use the same job folder."""
    return Job(job.root / "training")


def latest(home: Job) -> TrainingRun | None:
    numbers = sorted(int(name) for name in storage.names(home.root) if name.isdecimal())
    courses = (TrainingRun(home.root / str(number)) for number in reversed(numbers))
    return next(
        (training_run for training_run in courses if storage.exists(training_run.identity)), None
    )


def enter(home: Job, identity: Identity, *, restart: bool) -> TrainingRun:
    """The present course if it has these settings and a checkpoint, or else a new one."""
    old = latest(home)
    if old and old.checkpoints():
        changes = [] if restart else identity.changes_since(_saved_identity(old))
        decision = dependencies.decide(changes, Policy(restart=restart), has_results=True)
        if decision is Decision.RESUME:
            return old
        if decision is Decision.REFUSE:
            raise ChangedError(
                "This is not the training that made the job's checkpoints: "
                f"{dependencies.listed(changes)}. Use --restart to discard them, or another --job."
            )
    numbers = [int(name) for name in storage.names(home.root) if name.isdecimal()]
    training_run = TrainingRun(home.root / str(max(numbers, default=0) + 1))
    training_run.root.mkdir()
    return training_run


def _saved_identity(training_run: TrainingRun) -> Identity:
    saved = storage.read_json(training_run.identity)
    if saved.pop("format") > _FORMAT:
        raise UsageError(f"{training_run.root} was written by a newer gpushard. Upgrade to use it.")
    return Identity(**saved)


def settle(home: Job, training_run: TrainingRun, identity: Identity) -> None:
    """Make a new course the present one, once its data have proved sound."""
    storage.create_json(training_run.identity, {"format": _FORMAT, **asdict(identity)})
    for name in storage.names(home.root):
        if name.isdecimal() and int(name) < int(training_run.root.name):
            storage.remove(home.root / name)
    storage.sweep(training_run.root)


def note_end(home: Job, state: str | None, cause: str | None = None) -> None:
    storage.replace_json(home.root / "end.json", {"state": state, "cause": cause}, durable=False)


def status(job: Job) -> dict[str, Any] | None:
    """None if the job has no training. docs/training.md describes the keys."""
    home = training_dir(job)
    try:
        end = storage.read_json(home.root / "end.json")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        end = {"state": None, "cause": None}
    state = "running" if heartbeats.live(home, 0) else end["state"] or "stopped"
    training_run = latest(home)
    progress = training_run.read_progress() if training_run else None
    found = asdict(progress) if progress else dict.fromkeys(TrainingProgress.__annotations__)
    if state != "running":
        found |= {"records_per_second": None, "seconds_left": None}
    checkpoint = max(training_run.checkpoints(), default=None) if training_run else None
    return {"state": state, "cause": end["cause"], **found, "checkpoint_step": checkpoint}
