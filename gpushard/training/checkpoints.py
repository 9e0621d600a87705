"""A checkpoint: one file of plain arrays that holds all that training needs to go on."""

import json
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpushard.base import console, storage
from gpushard.training.folder import TrainingRun

_KEPT = 2


class Epoch(NamedTuple):
    epoch: int
    step: int
    loss: float
    validation_loss: float | None


@dataclass
class State:
    step: int = 0
    loss_sum: float = 0.0  # over the records of this epoch so far
    records: int = 0
    history: list[Epoch] = field(default_factory=list)
    values: list[Any] = field(
        default_factory=list
    )  # of the model's variables, then the optimiser's
    best_values: list[Any] = field(default_factory=list)  # of the model's, at `best`

    @property
    def best(self) -> Epoch | None:
        """The first with the lowest validation loss."""
        rated = [one for one in self.history if one.validation_loss is not None]
        return min(rated, key=lambda one: one.validation_loss or 0, default=None)


def save(training_run: TrainingRun, state: State) -> None:
    about = [state.step, state.loss_sum, state.records, state.history, len(state.values)]
    with storage.drafting(training_run.root) as draft:
        with open(draft, "xb") as file:
            np.savez(file, json.dumps(about), *state.values, *state.best_values)
        storage.sync(draft)
        draft.replace(training_run.checkpoint(state.step))
    storage.sync(training_run.root)
    for step in training_run.checkpoints()[:-_KEPT]:
        training_run.checkpoint(step).unlink(missing_ok=True)


def load(path: Path) -> State:
    with np.load(path, allow_pickle=False) as saved:
        about, *arrays = (saved[f"arr_{number}"] for number in range(len(saved.files)))
    step, loss_sum, records, history, count = json.loads(str(about))
    return State(
        step, loss_sum, records, [Epoch(*one) for one in history], arrays[:count], arrays[count:]
    )


def hold_latest(training_run: TrainingRun, link: Path) -> int:
    """Link the checkpoint to go on from, and return its step; 0 if there is none.

    The link keeps it from a killed run's trainer, which may save and tidy for a moment more.
    """
    while steps := training_run.checkpoints():
        path = training_run.checkpoint(steps[-1])
        link.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            os.link(path, link)
            with suppress(zipfile.BadZipFile, EOFError), zipfile.ZipFile(link) as archive:
                if archive.testzip() is None:
                    return steps[-1]
            console.warn(f"{path} is damaged, so training goes back to before it.")
            path.replace(path.with_suffix(".damaged"))
    return 0


def write_history(training_run: TrainingRun, history: list[Epoch]) -> None:
    rows = [Epoch._fields, *(["" if v is None else str(v) for v in one] for one in history)]
    with storage.drafting(training_run.root) as draft:
        draft.write_text("".join("\t".join(row) + "\n" for row in rows))
        draft.replace(training_run.history)
