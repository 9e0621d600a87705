"""The process of the built-in trainer. If there are several, only rank 0 saves results."""

import json
import math
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from gpushard.base import Error, UsageError, storage, storage_errors
from gpushard.base.json_types import JsonObject
from gpushard.base.roc import AreaUnderCurve
from gpushard.training import checkpoints, task_table
from gpushard.training.checkpoints import Epoch, State
from gpushard.training.folder import TrainingProgress, TrainingRun
from gpushard.training.options import TrainerSettings
from gpushard.training.task import Arrays, Task

#: The time between two updates of progress.json.
_PROGRESS_SECONDS = 0.5
#: Keras seeds NumPy's global generator too, which takes only seeds below this limit.
_SEED_LIMIT = 2**32
#: The exit status if the process has failed and cannot even write the error to its fault file.
CANNOT_WRITE_STATUS = os.EX_IOERR
#: The start of each line in the log that is to be shown to the user.
NOTE_PREFIX = "gpushard: "
#: The same for a warning, which --quiet does not hide.
WARNING_PREFIX = "gpushard warns: "


@dataclass(frozen=True)
class TrainerConfig:
    """The instructions for one trainer process, which it gets as JSON on its command line."""

    #: The folder of the training run.
    training_run: str
    #: The `TrainerSettings`, as JSON.
    recipe: JsonObject
    #: The checkpoint to resume from, or None to begin at the first step.
    checkpoint: str | None
    #: The path at which the finished model is written.
    model: str
    #: The file in which to report an error that a restart would not fix.
    fault: str
    #: The number of devices in each process.
    devices: int
    #: Whether several processes use the same GPU.
    shared: bool
    rank: int


@dataclass
class _Throughput:
    """The work done after this process's first step. That step is slow, because it is traced."""

    start_time: float
    start_step: int
    records: int = 0


class Trainer:
    """The training loop, with its checkpoints, validation and progress reports."""

    def __init__(self, config: TrainerConfig) -> None:
        from gpushard.training.steps import StepRunner, strategy_for

        settings = TrainerSettings.from_keywords(config.recipe)
        precision = settings.training.precision
        strategy = strategy_for(config.devices, precision, shares_gpus=config.shared)
        self._config = config
        self._options = settings.training
        self._training_run = TrainingRun(Path(config.training_run))
        self._writes_files = config.rank == 0
        with strategy.scope():
            self._task = _create_task(self._training_run, settings)
            self._runner = StepRunner(strategy, self._task)
        self._state = checkpoints.load(Path(config.checkpoint)) if config.checkpoint else State()
        for variable, value in zip(self._runner.variables, self._state.values, strict=False):
            variable.assign(value)
        epochs = self._options.epochs or self._task.default_epochs
        self._total_steps = self._options.steps or epochs * self._task.steps_per_epoch
        self._checkpoint_step = self._state.step
        self._throughput: _Throughput | None = None
        self._next_report_time = 0.0
        print(f"{NOTE_PREFIX}{self._task.note}", flush=True)
        for warning in self._task.warnings:
            print(f"{WARNING_PREFIX}{warning}", flush=True)

    def run(self) -> None:
        """Train up to the requested step, and export the model."""
        state = self._state
        steps_per_epoch = self._task.steps_per_epoch
        if state.step > self._total_steps:
            raise UsageError(
                f"The job has trained for {state.step:,} steps, which is more than the "
                f"{self._total_steps:,} asked for. Ask for more steps, or use --restart."
            )
        batches = self._task.batches(state.step)
        next_save_time = time.monotonic() + self._options.checkpoint_seconds
        while state.step < self._total_steps:
            self._train_on(next(batches))
            if state.step % steps_per_epoch == 0:
                self._finish_epoch()
            if time.monotonic() >= next_save_time or state.step == self._total_steps:
                self._save_checkpoint()
                next_save_time = time.monotonic() + self._options.checkpoint_seconds
            self._report_progress_if_due()
        # An incomplete last epoch is finished only after the last checkpoint. A longer training
        # that resumes from that checkpoint then gives the same result as an uninterrupted training.
        if state.step % steps_per_epoch != 0:
            self._finish_epoch()
        self._report_progress()
        self._check_updates()
        self._export()
        self._runner.wait_for_all()

    @property
    def _epoch(self) -> int:
        """The epoch of the last finished step, counted from 1."""
        return math.ceil(self._state.step / self._task.steps_per_epoch)

    def _check_updates(self) -> None:
        """Raise if float16 overflowed in every step, and warn if it did in most."""
        steps = self._state.step
        skipped = steps - self._runner.updates
        problem = (
            f"{skipped:,} of the {steps:,} steps did not change the weights, because their "
            "gradients overflowed in float16. Train for longer, scale the targets down, or use "
            "--precision bfloat16."
        )
        if skipped == steps:
            raise UsageError(problem)
        if skipped > steps / 2:
            print(f"{WARNING_PREFIX}{problem}", flush=True)

    def _train_on(self, batch: Arrays) -> None:
        """Take one training step, and add it to the counters."""
        state = self._state
        records = len(batch[0])
        loss = self._runner.run(batch, training=True).mean_loss
        self._check_finite(loss, "loss")
        state.step += 1
        state.records += records
        state.loss_sum += loss * records
        if self._throughput is None:
            self._throughput = _Throughput(time.monotonic(), state.step)
        else:
            self._throughput.records += records

    def _finish_epoch(self) -> None:
        """Validate, add the epoch to the history, and keep the weights if they are the best yet."""
        state = self._state
        epoch = Epoch(self._epoch, state.step, state.loss_sum / state.records, *self._validate())
        state.history.append(epoch)
        if epoch.validation_accuracy is not None:
            print(
                f"{NOTE_PREFIX}Epoch {epoch.epoch}: loss {epoch.loss:.4g}, validation loss "
                f"{epoch.validation_loss:.4g}, accuracy {epoch.validation_accuracy:.4f}, AUC "
                f"{epoch.validation_auc:.4f}.",
                flush=True,
            )
        state.loss_sum = 0.0
        state.records = 0
        if self._writes_files:
            checkpoints.write_history(self._training_run, state.history)
            if state.best is state.history[-1]:
                state.best_values = [variable.numpy() for variable in self._task.model.variables]

    def _validate(self) -> tuple[float | None, float | None, float | None]:
        """Return the loss, accuracy and AUC on the validation data. Any of them may be None."""
        loss_sum = 0.0
        records = 0
        predictions = []
        for batch in self._task.validation_batches():
            result = self._runner.run(batch, training=False)
            loss_sum += result.mean_loss * len(batch[0])
            records += len(batch[0])
            predictions.append(result.predictions)
            self._report_progress_if_due()
        if not records:
            return None, None, None
        mean_loss = loss_sum / records
        self._check_finite(mean_loss, "validation loss")
        log_odds, classes = np.concatenate(predictions).T
        if not len(classes):
            return mean_loss, None, None
        area = AreaUnderCurve()
        area.add(log_odds, classes == 1, classes == 0)
        return mean_loss, float(np.mean((log_odds > 0) == classes)), area.value

    def _check_finite(self, value: float, name: str) -> None:
        if not math.isfinite(value):
            raise self._divergence_error(value, name)

    def _divergence_error(self, value: float, name: str) -> Error:
        """Return the error for a loss, or for weights, that became NaN or infinite."""
        if self._checkpoint_step:
            checkpoint_note = f"The checkpoint of step {self._checkpoint_step:,} is kept"
        else:
            checkpoint_note = "There is no checkpoint"
        return Error(
            f"The {name} became {value} after {self._state.step:,} steps, so training stopped. "
            f"{checkpoint_note}. Check the targets and the scale of the features, or use --restart "
            "with a lower --learning-rate."
        )

    def _save_checkpoint(self) -> None:
        """Write a checkpoint. Raise instead if a weight is not finite, or the data have changed."""
        state = self._state
        if self._writes_files:
            state.values = [np.asarray(variable.numpy()) for variable in self._runner.variables]
            for value in state.values:
                if value.dtype.kind == "f" and not np.isfinite(value).all():
                    raise self._divergence_error(math.nan, "weights")
            self._task.check_untouched()
            checkpoints.save(self._training_run, state)
        self._checkpoint_step = state.step

    def _report_progress_if_due(self) -> None:
        if time.monotonic() >= self._next_report_time:
            self._report_progress()
            self._next_report_time = time.monotonic() + _PROGRESS_SECONDS

    def _report_progress(self) -> None:
        """Write progress.json, whose changes also show that the trainer does not hang."""
        if not self._writes_files:
            return
        state = self._state
        records_per_second = None
        seconds_left = None
        throughput = self._throughput
        if throughput and state.step > throughput.start_step:
            seconds = time.monotonic() - throughput.start_time
            records_per_second = throughput.records / seconds
            seconds_per_step = seconds / (state.step - throughput.start_step)
            seconds_left = seconds_per_step * (self._total_steps - state.step)
        # Just after an epoch has finished, the new epoch has no records yet.
        loss = state.loss_sum / state.records if state.records else state.history[-1].loss
        best = state.best
        progress = TrainingProgress(
            step=state.step,
            steps=self._total_steps,
            epoch=self._epoch,
            loss=loss,
            best_step=best.step if best else None,
            best_validation_loss=best.validation_loss if best else None,
            records_per_second=records_per_second,
            seconds_left=seconds_left,
            best_validation_accuracy=best.validation_accuracy if best else None,
            best_validation_auc=best.validation_auc if best else None,
        )
        storage.replace_json(self._training_run.progress, asdict(progress), durable=False)

    def _export(self) -> None:
        """Write the model with the best epoch's weights.

        If there are no validation data, the model keeps the weights of the last step.
        """
        if not self._writes_files:
            return
        checkpoints.write_history(self._training_run, self._state.history)
        variables = self._task.model.variables
        for variable, value in zip(variables, self._state.best_values, strict=False):
            variable.assign(value)
        with storage.drafting(self._training_run.root) as temporary:
            self._task.export(temporary)
            storage.sync_contents(temporary)
            temporary.replace(self._config.model)


def _create_task(training_run: TrainingRun, settings: TrainerSettings) -> Task:
    """Seed Keras, and create the kind of task that the settings ask for."""
    import keras

    keras.utils.set_random_seed(settings.training.seed % _SEED_LIMIT)
    return task_table.kind_of(settings).create(training_run, settings)


def main(config: TrainerConfig) -> int:
    """Train, and return the exit status. An expected error is written to the fault file."""
    try:
        with storage_errors(config.training_run):
            Trainer(config).run()
    except Error as error:
        try:
            storage.create_json(Path(config.fault), [type(error).__name__, str(error)])
        except OSError:
            return CANNOT_WRITE_STATUS
        return error.exit_status
    return 0


if __name__ == "__main__":
    status = main(TrainerConfig(**json.loads(sys.argv[1])))
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # TensorFlow's exit handlers would wait for peers that may be gone.
