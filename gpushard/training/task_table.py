"""The table of what the built-in trainer can train. A new task needs a module and a row."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.base import UsageError, flags, reading
from gpushard.base.flags import Options
from gpushard.models import files
from gpushard.splitter.options import SplitOptions
from gpushard.training import data
from gpushard.training.folder import TrainingRun
from gpushard.training.options import (
    DeepsignalOptions,
    DenoiseOptions,
    KerasOptions,
    TrainerSettings,
)
from gpushard.training.task import Task


@dataclass(frozen=True)
class TaskKind:
    """One row of the table. Only `create` is called in the trainer's process."""

    #: The kind's name in messages.
    title: str
    options: type[Options]
    #: Raises UsageError if the flags do not suit this kind.
    check_flags: Callable[[TrainerSettings], None]
    #: Returns the options with which to plan the named inputs.
    split_options: Callable[[TrainerSettings, Sequence[str]], SplitOptions]
    #: Returns the files of the model that the training starts from.
    model_files: Callable[[TrainerSettings], list[Path]]
    #: Imports the kind's module, and creates its task.
    create: Callable[[TrainingRun, TrainerSettings], Task]
    #: Whether the trained model is a folder.
    writes_folder: bool
    #: Whether the task can build its model with float64 weights.
    has_float64: bool = False


def _check_keras_flags(settings: TrainerSettings) -> None:
    training = settings.training
    model = str(training.model)
    if not os.path.isfile(model) or not files.read_keras_metadata(Path(model)):
        raise UsageError(
            f"--model {model} is not a Keras model's file, or a deepsignal checkpoint."
        )
    if not settings.keras.targets:
        raise UsageError("Use --targets to name what the model should predict.")
    if not str(training.output).endswith(".keras"):
        raise UsageError(f"The model is written as .keras, so -o cannot be {training.output}.")


def _keras_task(training_run: TrainingRun, settings: TrainerSettings) -> Task:
    from gpushard.training.supervised import Supervised

    return Supervised(training_run, settings)


def _check_denoiser_flags(settings: TrainerSettings) -> None:
    if isinstance(settings.training.validation, str):
        raise UsageError("With --denoise, --validation must be a fraction such as 0.1.")


def _denoiser_task(training_run: TrainingRun, settings: TrainerSettings) -> Task:
    from gpushard.training.denoising import Denoising

    return Denoising(training_run, settings)


def _check_deepsignal_flags(settings: TrainerSettings) -> None:
    from gpushard.training.deepsignal import setup

    setup.check_flags(settings)


def _deepsignal_files(settings: TrainerSettings) -> list[Path]:
    from gpushard.training.deepsignal import setup

    return setup.model_files(settings)


def _deepsignal_task(training_run: TrainingRun, settings: TrainerSettings) -> Task:
    from gpushard.training.deepsignal.task import Deepsignal

    return Deepsignal(training_run, settings)


KERAS = TaskKind(
    "a Keras --model",
    KerasOptions,
    _check_keras_flags,
    data.options_for_rows,
    model_files=lambda settings: [Path(str(settings.training.model))],
    create=_keras_task,
    writes_folder=False,
)
DENOISER = TaskKind(
    "--denoise",
    DenoiseOptions,
    _check_denoiser_flags,
    data.options_for_volumes,
    model_files=lambda _settings: [],
    create=_denoiser_task,
    writes_folder=True,
)
DEEPSIGNAL = TaskKind(
    "--deepsignal",
    DeepsignalOptions,
    _check_deepsignal_flags,
    data.options_for_features,
    model_files=_deepsignal_files,
    create=_deepsignal_task,
    writes_folder=True,
    has_float64=True,
)
KINDS = (KERAS, DENOISER, DEEPSIGNAL)


def with_implied_flags(settings: TrainerSettings) -> TrainerSettings:
    """Return the settings with --deepsignal added if --model names such a model."""
    if not settings.training.model:
        return settings
    path = Path(settings.training.model).absolute()
    with reading(path):
        is_checkpoint = not files.saved_models(path) and files.checkpoints(path)
        if not is_checkpoint and not files.folded_models(path):
            return settings
    return replace(settings, deepsignal=replace(settings.deepsignal, deepsignal=True))


def kind_of(settings: TrainerSettings) -> TaskKind:
    """Return the kind that the flags select. Raise UsageError if a flag belongs to another kind."""
    selected = []
    if settings.denoising.denoise:
        selected.append(DENOISER)
    if settings.deepsignal.deepsignal:
        selected.append(DEEPSIGNAL)
    elif settings.training.model:
        selected.append(KERAS)
    if len(selected) != 1:
        raise UsageError(
            "Name exactly one thing to train: --model, --denoise, --deepsignal, or a script "
            "after --."
        )
    (kind,) = selected
    applicable = (type(settings.training), kind.options)
    if inapplicable := flags.find_inapplicable(settings.groups, applicable):
        flag, group = inapplicable
        (other,) = (other for other in KINDS if other.options is group)
        raise UsageError(f"{flag.spelled} applies only to {other.title}.")
    if settings.training.precision == "float64" and not kind.has_float64:
        raise UsageError(f"--precision float64 cannot be used with {kind.title}.")
    return kind
