"""Save and load checkpoints. A checkpoint is one .npz file with all that is needed to resume.

The file's first array is a JSON text with the counters and the history. The values of the variables
follow, and then the model's values at the best epoch.
"""

import json
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpushard.base import console, storage
from gpushard.training.folder import TrainingRun

_CHECKPOINTS_KEPT = 2


class Epoch(NamedTuple):
    """One row of the history. The field names are the header of history.tsv."""

    epoch: int
    #: The epoch's last step.
    step: int
    #: The mean training loss of the epoch's records.
    loss: float
    #: None if there are no validation data.
    validation_loss: float | None
    # Only a classifier with two classes has these two.
    validation_accuracy: float | None = None
    validation_auc: float | None = None

    @property
    def cells(self) -> tuple[float | None, ...]:
        """The fields that are saved."""
        return self if self.validation_accuracy is not None else self[:-2]


@dataclass
class State:
    """The contents of a checkpoint."""

    #: The number of finished steps.
    step: int = 0
    #: The sum of the losses of the current epoch's records so far.
    loss_sum: float = 0.0
    #: The number of the current epoch's records so far.
    records: int = 0
    history: list[Epoch] = field(default_factory=list)
    #: The values of the model's variables, followed by the values of the optimiser's variables.
    values: list[np.ndarray] = field(default_factory=list)
    #: The values that the model's variables had at the end of the `best` epoch.
    best_values: list[np.ndarray] = field(default_factory=list)

    @property
    def best(self) -> Epoch | None:
        """The first epoch with the lowest validation loss, or None if no epoch was validated."""
        validated = [epoch for epoch in self.history if epoch.validation_loss is not None]
        return min(validated, key=lambda epoch: epoch.validation_loss or 0, default=None)


def save(training_run: TrainingRun, state: State) -> None:
    """Write a checkpoint atomically, and delete all but the newest few checkpoints."""
    history = [epoch.cells for epoch in state.history]
    header = [state.step, state.loss_sum, state.records, history, len(state.values)]
    with storage.drafting(training_run.root) as temporary:
        with open(temporary, "xb") as file:
            np.savez(file, json.dumps(header), *state.values, *state.best_values)
        storage.sync(temporary)
        temporary.replace(training_run.checkpoint(state.step))
    storage.sync(training_run.root)
    for step in training_run.checkpoints()[:-_CHECKPOINTS_KEPT]:
        training_run.checkpoint(step).unlink(missing_ok=True)


def load(path: Path) -> State:
    """Read a checkpoint."""
    with np.load(path, allow_pickle=False) as saved:
        header, *arrays = (saved[f"arr_{number}"] for number in range(len(saved.files)))
    step, loss_sum, records, history, value_count = json.loads(str(header))
    return State(
        step,
        loss_sum,
        records,
        history=[Epoch(*row) for row in history],
        values=arrays[:value_count],
        best_values=arrays[value_count:],
    )


def link_latest(training_run: TrainingRun, link: Path) -> int:
    """Make `link` a hard link to the newest intact checkpoint, and return that checkpoint's step.

    Return 0 if there is no such checkpoint. A damaged checkpoint is renamed, with a warning.

    The link protects the checkpoint from the trainer of a killed run. That trainer may go on for a
    moment, and may delete old checkpoints.
    """
    while steps := training_run.checkpoints():
        path = training_run.checkpoint(steps[-1])
        link.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            os.link(path, link)
            if _is_intact(link):
                return steps[-1]
            console.warn(f"{path} is damaged, so training resumes from an earlier point.")
            path.replace(path.with_suffix(".damaged"))
    return 0


def _is_intact(path: Path) -> bool:
    """Return whether a checkpoint is a complete zip archive whose checksums are right."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False


def write_history(training_run: TrainingRun, history: list[Epoch]) -> None:
    """Replace history.tsv atomically."""
    lines = ["\t".join(Epoch._fields[: len(history[0].cells)]) + "\n"]
    for epoch in history:
        cells = ["" if value is None else str(value) for value in epoch.cells]
        lines.append("\t".join(cells) + "\n")
    with storage.drafting(training_run.root) as temporary:
        temporary.write_text("".join(lines))
        temporary.replace(training_run.history)
