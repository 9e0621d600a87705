"""The files of a training, in a subfolder of the job folder. See docs/training.md."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from gpushard.base import ChangedError, UsageError, console, storage
from gpushard.base.json_types import JsonObject
from gpushard.job import Identity, Job, dependencies, heartbeats
from gpushard.job.dependencies import Decision, Policy

_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)\.npz")
#: The version of a training run's files.
_FORMAT = 1
#: The file that says how the last `train` command ended.
_END_FILE = "end.json"


@dataclass(frozen=True)
class TrainingProgress:
    """The contents of progress.json, which the trainer writes and `status` reports."""

    #: The number of finished steps.
    step: int
    #: The total number of steps.
    steps: int
    #: The current epoch, counted from 1.
    epoch: int
    #: The mean loss of the current epoch so far.
    loss: float | None
    #: The last step of the epoch with the lowest validation loss.
    best_step: int | None
    best_validation_loss: float | None
    records_per_second: float | None = None
    seconds_left: float | None = None
    # The accuracy and the AUC in the validation at `best_step`, for deepsignal.
    best_validation_accuracy: float | None = None
    best_validation_auc: float | None = None

    @property
    def best_figures(self) -> str:
        """The outcome of the validation at `best_step`, as a phrase."""
        text = f"validation loss {self.best_validation_loss:.6g}"
        if self.best_validation_accuracy is not None:
            text += f", accuracy {self.best_validation_accuracy:.4f}"
            text += f", AUC {self.best_validation_auc:.4f}"
        return text

    def __str__(self) -> str:
        text = f"step {self.step:,}/{self.steps:,}, epoch {self.epoch}, loss {self.loss:.4g}"
        if self.records_per_second and self.seconds_left is not None:
            text += f", {console.rate(self.records_per_second)} records/s"
            text += f", {console.duration(self.seconds_left)} left"
        return text


@dataclass(frozen=True)
class TrainingRun:
    """The numbered folder of one training, from its first step. --restart begins a new folder."""

    root: Path

    @property
    def identity(self) -> Path:
        """The file with the run's settings. A run without this file is not yet in use."""
        return self.root / "identity.json"

    @property
    def progress(self) -> Path:
        """The file that holds a `TrainingProgress`."""
        return self.root / "progress.json"

    @property
    def history(self) -> Path:
        """The table of each epoch's losses. Its path is the same for all training runs."""
        return self.root.parent / "history.tsv"

    @property
    def patch(self) -> Path:
        """The file with a denoiser's example patch, for the preview."""
        return self.root / "patch.npy"

    @property
    def data(self) -> Job:
        """The job folder with the plan of the training data."""
        return Job(self.root / "data")

    @property
    def validation(self) -> Job:
        """The job folder with the plan of a separate --validation input."""
        return Job(self.root / "validation")

    def checkpoint(self, step: int) -> Path:
        """Return the path of the checkpoint after `step` steps."""
        return self.root / f"checkpoint-{step}.npz"

    def checkpoints(self) -> list[int]:
        """Return the steps of the existing checkpoints, in ascending order."""
        matches = map(_CHECKPOINT_NAME.fullmatch, storage.names(self.root))
        return sorted(int(match[1]) for match in matches if match)

    def model(self, length: str) -> Path:
        """Return the path of the finished model for a `length` of the form "EPOCHS-STEPS"."""
        return self.root / f"model-{length}"

    def fault(self, unique_name: str) -> Path:
        """Return the file in which a trainer reports an error that a restart would not fix."""
        return self.root / f"fault-{unique_name}.json"

    def read_progress(self) -> TrainingProgress | None:
        """Return the saved progress, or None if the file is missing or damaged."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return TrainingProgress(**storage.read_json(self.progress))
        return None


def training_dir(job: Job) -> Job:
    """Return the subfolder for a job's training runs and their logs.

    Training has a subfolder of its own so that `run` can use the same job folder.
    """
    return Job(job.root / "training")


def current_run(directory: Job) -> TrainingRun | None:
    """Return the newest training run that has an identity, or None if no run has one."""
    for number in sorted(_run_numbers(directory), reverse=True):
        training_run = TrainingRun(directory.root / str(number))
        if storage.exists(training_run.identity):
            return training_run
    return None


def resume_or_create(directory: Job, identity: Identity, *, restart: bool) -> TrainingRun:
    """Return the current training run if it can be resumed, and otherwise create a new one.

    Raise ChangedError if the current run has checkpoints but its identity differs, unless `restart`
    is set.
    """
    current = current_run(directory)
    if current and current.checkpoints():
        changes = [] if restart else identity.changes_since(_saved_identity(current))
        decision = dependencies.decide(changes, Policy(restart=restart), has_results=True)
        if decision is Decision.RESUME:
            return current
        if decision is Decision.REFUSE:
            raise ChangedError(
                "This is not the training that made the job's checkpoints: "
                f"{dependencies.describe_changes(changes)}. Use --restart to discard the "
                "checkpoints, or use another --job."
            )
    number = max(_run_numbers(directory), default=0) + 1
    training_run = TrainingRun(directory.root / str(number))
    training_run.root.mkdir()
    return training_run


def make_current(directory: Job, training_run: TrainingRun, identity: Identity) -> None:
    """Save a training run's identity, which makes it the current run, and delete all older runs.

    Call this function only after the run's data have been checked.
    """
    storage.create_json(training_run.identity, {"format": _FORMAT, **asdict(identity)})
    for name in storage.names(directory.root):
        if name.isdecimal() and int(name) < int(training_run.root.name):
            storage.remove(directory.root / name)
    storage.sweep(training_run.root)


def record_end_state(directory: Job, state: str | None, cause: str | None = None) -> None:
    """Record how the `train` command ended. A `state` of None means that it has not ended."""
    storage.replace_json(
        directory.root / _END_FILE, {"state": state, "cause": cause}, durable=False
    )


def status(job: Job) -> JsonObject | None:
    """Return the training's part of `status --json`, or None if the job has no training.

    docs/training.md describes the keys.
    """
    directory = training_dir(job)
    try:
        end = storage.read_json(directory.root / _END_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        end = {"state": None, "cause": None}
    is_running = bool(heartbeats.read_live(directory, 0))
    final_state = end["state"] or "stopped"
    progress_values: JsonObject = {field.name: None for field in fields(TrainingProgress)}
    checkpoint_step = None
    if training_run := current_run(directory):
        if progress := training_run.read_progress():
            progress_values = asdict(progress)
        checkpoint_step = max(training_run.checkpoints(), default=None)
    if not is_running:
        progress_values |= {"records_per_second": None, "seconds_left": None}
    return {
        "state": "running" if is_running else final_state,
        "cause": end["cause"],
        **progress_values,
        "checkpoint_step": checkpoint_step,
    }


def _run_numbers(directory: Job) -> list[int]:
    return [int(name) for name in storage.names(directory.root) if name.isdecimal()]


def _saved_identity(training_run: TrainingRun) -> Identity:
    saved = storage.read_json(training_run.identity)
    if saved.pop("format") > _FORMAT:
        raise UsageError(f"{training_run.root} was written by a newer gpushard. Upgrade to use it.")
    return Identity(**saved)
