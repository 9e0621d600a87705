"""The built-in trainer's process. Of several, the first writes all files."""

import json
import math
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpushard.base import Error, UsageError, storage, storage_errors
from gpushard.training import checkpoints
from gpushard.training.checkpoints import Epoch, State
from gpushard.training.folder import TrainingProgress, TrainingRun
from gpushard.training.options import TrainerSettings
from gpushard.training.task import Task

_PROGRESS_SECONDS = 0.5
CANNOT_WRITE = os.EX_IOERR  # the exit status if not even the error can be written down
NOTE = "gpushard: "  # begins the lines of the log that are for the user


@dataclass(frozen=True)
class TrainerConfig:
    training_run: str
    recipe: dict[str, Any]
    checkpoint: str | None  # to go on from
    model: str  # where the result goes
    fault: str  # and an error that no further start would mend
    devices: int  # in each process
    shared: bool  # whether processes share GPUs
    rank: int


class Trainer:
    def __init__(self, orders: TrainerConfig) -> None:
        from gpushard.training.steps import Steps, strategy_for

        strategy = strategy_for(orders.devices, shared=orders.shared)
        recipe = TrainerSettings.of(orders.recipe)
        self._orders, self._options = orders, recipe.training
        self._training_run, self._writes = TrainingRun(Path(orders.training_run)), orders.rank == 0
        with strategy.scope():
            self._task = _task_for(self._training_run, recipe)
            self._steps = Steps(strategy, self._task, self._options.learning_rate)
        self._state = checkpoints.load(Path(orders.checkpoint)) if orders.checkpoint else State()
        for variable, value in zip(self._steps.variables, self._state.values, strict=False):
            variable.assign(value)
        epochs = self._options.epochs or self._task.usual_epochs
        self._last = self._options.steps or epochs * self._task.steps_per_epoch
        self._saved = self._state.step
        self._timed: tuple[float, int, int] | None = None  # a time, its step, and the records since
        print(f"{NOTE}{self._task.note}", flush=True)

    def run(self) -> None:
        state, per_epoch = self._state, self._task.steps_per_epoch
        if state.step > self._last:
            raise UsageError(
                f"The job has trained for {state.step:,} steps, which is more than the "
                f"{self._last:,} asked for. Ask for more, or say --restart."
            )
        batches, next_report = self._task.batches(state.step), 0.0
        next_save = time.monotonic() + self._options.checkpoint_seconds
        while state.step < self._last:
            self._learn(next(batches))
            if state.step % per_epoch == 0:
                self._close_epoch()
            if time.monotonic() >= next_save or state.step == self._last:
                self._save()
                next_save = time.monotonic() + self._options.checkpoint_seconds
            if time.monotonic() >= next_report:
                self._report()
                next_report = time.monotonic() + _PROGRESS_SECONDS
        if state.step % per_epoch:  # it is in no checkpoint, so that longer training is not changed
            self._close_epoch()
        self._report()
        self._export()
        self._steps.wait_for_all()

    def _learn(self, arrays: list[Any]) -> None:
        state, count = self._state, len(arrays[0])
        loss = self._checked(self._steps.loss(arrays, training=True), "loss")
        state.step, state.records = state.step + 1, state.records + count
        state.loss_sum += loss * count
        began, step, records = self._timed or (time.monotonic(), state.step, -count)
        self._timed = began, step, records + count

    def _close_epoch(self) -> None:
        state, total, count = self._state, 0.0, 0
        for arrays in self._task.validation():
            total += self._steps.loss(arrays, training=False) * len(arrays[0])
            count += len(arrays[0])
        validated = self._checked(total / count, "validation loss") if count else None
        state.history.append(
            Epoch(self._epoch, state.step, state.loss_sum / state.records, validated)
        )
        state.loss_sum, state.records = 0.0, 0
        if self._writes:
            checkpoints.write_history(self._training_run, state.history)
            if state.best is state.history[-1]:
                state.best_values = [variable.numpy() for variable in self._task.model.variables]

    @property
    def _epoch(self) -> int:
        return -(-self._state.step // self._task.steps_per_epoch)

    def _checked(self, value: float, what: str) -> float:
        if math.isfinite(value):
            return value
        kept = (
            f"The checkpoint of step {self._saved:,} is kept"
            if self._saved
            else "There is no checkpoint"
        )
        raise Error(
            f"The {what} became {value} after {self._state.step:,} steps, so training stopped. "
            f"{kept}. Check the targets and the scale of the features, or --restart with a lower "
            "--learning-rate."
        )

    def _save(self) -> None:
        if self._writes:
            self._state.values = [
                np.asarray(variable.numpy()) for variable in self._steps.variables
            ]
            floats = [value for value in self._state.values if value.dtype.kind == "f"]
            self._checked(
                0 if all(np.isfinite(one).all() for one in floats) else math.nan, "weights"
            )
            self._task.check_untouched()
            checkpoints.save(self._training_run, self._state)
        self._saved = self._state.step

    def _report(self) -> None:
        state, best = self._state, self._state.best
        rates: list[float | None] = [None, None]
        if self._timed and state.step > self._timed[1]:
            began, step, records = self._timed
            seconds = time.monotonic() - began
            rates = [records / seconds, seconds / (state.step - step) * (self._last - state.step)]
        loss = state.loss_sum / state.records if state.records else state.history[-1].loss
        marks = (best.step, best.validation_loss) if best else (None, None)
        if self._writes:
            progress = TrainingProgress(state.step, self._last, self._epoch, loss, *marks, *rates)
            storage.replace_json(self._training_run.progress, asdict(progress), durable=False)

    def _export(self) -> None:
        if not self._writes:
            return
        checkpoints.write_history(self._training_run, self._state.history)
        for variable, value in zip(
            self._task.model.variables, self._state.best_values, strict=False
        ):
            variable.assign(value)
        with storage.drafting(self._training_run.root) as draft:
            self._task.export(draft)
            storage.sync_contents(draft)
            draft.replace(self._orders.model)


def _task_for(training_run: TrainingRun, recipe: TrainerSettings) -> Task:
    import keras

    keras.utils.set_random_seed(recipe.training.seed % 2**32)
    if recipe.denoising.denoise:
        from gpushard.training.denoising import Denoising

        return Denoising(training_run, recipe)
    from gpushard.training.supervised import Supervised

    return Supervised(training_run, recipe)


def main(orders: TrainerConfig) -> int:
    try:
        with storage_errors(orders.training_run):
            Trainer(orders).run()
    except Error as error:
        try:
            storage.create_json(Path(orders.fault), [type(error).__name__, str(error)])
        except OSError:
            return CANNOT_WRITE
        return error.exit_status
    return 0


if __name__ == "__main__":
    status = main(TrainerConfig(**json.loads(sys.argv[1])))
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # TensorFlow's own ending would wait for peers that may be gone
