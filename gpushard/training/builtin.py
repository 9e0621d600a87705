"""Check the built-in training, have a gang run it, and put its model in place."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from gpushard.base import UsageError, console, errors, extras, flags, processes, storage
from gpushard.job import Identity, Job
from gpushard.job.dependencies import Dependency
from gpushard.merger import destination
from gpushard.models import files
from gpushard.runner.progress.display import open_display
from gpushard.runner.scheduling.slots import Slot
from gpushard.splitter import input_names
from gpushard.training import checkpoints, data, folder, gang, trainer
from gpushard.training.folder import TrainingRun
from gpushard.training.gang import Gang, Member
from gpushard.training.logs import Follower
from gpushard.training.options import TrainerSettings


def check(home: Job, recipe: TrainerSettings) -> Identity:
    """Refuse what can be refused at once, and say what decides the model."""
    training, model, denoises = recipe.training, recipe.keras.model, recipe.denoising.denoise
    if bool(model) == denoises:
        raise UsageError("Name one thing to train: --model, --denoise, or a script after --.")
    if stray := next(flags.changed(recipe.keras if denoises else recipe.denoising), None):
        raise UsageError(
            f"{stray[0].spelled} applies only to {'--model' if denoises else '--denoise'}."
        )
    if not training.input or training.output in (None, destination.STDOUT):
        raise UsageError("Name the data with -i, and the model to write with -o.")
    if denoises and isinstance(training.validation, str):
        raise UsageError("With --denoise, --validation takes a share.")
    if model:
        if not os.path.isfile(model) or not files.keras_file(Path(model)):
            raise UsageError(f"--model {model} is not a Keras model's file.")
        if not recipe.keras.targets:
            raise UsageError("Name what the model is to predict, with --targets.")
        if not str(training.output).endswith(".keras"):
            raise UsageError(f"The model is written as .keras, so -o cannot be {training.output}.")
    extras.require("volumes", *["PIL"] * bool(training.preview))
    names = [*training.input, *[training.validation] * isinstance(training.validation, str)]
    used = [*(str(one) for name in names for one in input_names.locate([str(name)])), model or ""]
    for output, is_folder in ((training.output, denoises), (training.preview, False)):
        if output:
            destination.check(
                home, list(filter(None, used)), output, force=training.force, folder=is_folder
            )
    given = {
        one.spelled: value for one, value in flags.changed(*recipe.groups) if one.changes_results
    }
    if isinstance(training.validation, str):
        given["--validation"] = "an input"  # which its plan watches
    checksums = {"the model": storage.measure(Path(model))[1]} if model else {}
    return Identity(json.loads(json.dumps(given)), checksums)


def prepare(home: Job, recipe: TrainerSettings, identity: Identity) -> TrainingRun:
    training_run = folder.enter(home, identity, restart=recipe.training.restart)
    data.plan(training_run, recipe)
    folder.settle(home, training_run, identity)
    return training_run


def train(
    home: Job,
    training_run: TrainingRun,
    recipe: TrainerSettings,
    slots: Sequence[Slot],
    devices: int,
    retries: int,
) -> None:
    """`devices` is the number that each seat has."""
    model, fault, log = (
        _model(training_run, recipe),
        training_run.fault(processes.unique()),
        Follower(),
    )
    shared = len({slot.device for slot in slots}) < len(slots)
    first_model = recipe.keras.model
    needed = [Dependency.of("the model", [Path(first_model)])] if first_model else []
    steps: list[int] = []  # from which each start went on

    def words(member: Member) -> list[str]:
        if member.rank == 0:
            steps.append(checkpoints.hold_latest(training_run, held))
            training_run.progress.unlink(missing_ok=True)
            if steps[-1]:
                console.info(f"Resuming from step {steps[-1]:,}.")
        places = str(held) if steps[-1] else None, str(model), str(fault)
        orders = trainer.TrainerConfig(
            str(training_run.root), recipe.to_json(), *places, devices, shared, member.rank
        )
        return [sys.executable, "-P", "-u", "-m", trainer.__name__, json.dumps(asdict(orders))]

    with open_display() as display, storage.drafting(training_run.root) as held:

        def watch(path: Path) -> None:
            for line in log.new_lines(path):
                if line.startswith(trainer.NOTE):
                    console.info(line.removeprefix(trainer.NOTE))
            if storage.exists(fault):
                kind, message = storage.read_json(fault)
                fault.unlink()
                raise getattr(errors, kind, errors.Error)(message)
            if progress := training_run.read_progress():
                display(progress.step / progress.steps, str(progress))

        members = gang.members_of(slots, 0)
        talk = len(slots) > 1
        team = Gang(home, members, words, watch, model.exists, talk, needed, trainer.CANNOT_WRITE)
        team.run(retries)
    if not model.exists():
        raise errors.IncompleteError(
            f"The trainer ended without a model. Its logs are in {home.logs}."
        )


def is_done(training_run: TrainingRun, recipe: TrainerSettings) -> bool:
    """A model of another length is removed, so that the history and the progress are this one's."""
    for path in training_run.root.glob(training_run.model("*").name):
        if path != _model(training_run, recipe):
            storage.remove(path)
    return _model(training_run, recipe).exists()


def deliver(home: Job, training_run: TrainingRun, recipe: TrainerSettings) -> None:
    model, options = _model(training_run, recipe), recipe.training
    copy = shutil.copytree if model.is_dir() else shutil.copyfile
    path = _put(home, str(options.output), lambda draft: copy(model, draft), options.force)
    progress, which = training_run.read_progress(), "the last step"
    if progress and progress.best_step:
        which = f"step {progress.best_step:,}, whose validation loss of "
        which += f"{progress.best_validation_loss:.6g} is the lowest"
    console.info(f"Wrote {path}, from {which}. The history is in {training_run.history}.")
    if options.preview:
        from gpushard.training import preview

        path = _put(
            home, options.preview, lambda draft: preview.draw(training_run, draft), options.force
        )
        console.info(f"Wrote the preview {path}.")


def _model(training_run: TrainingRun, recipe: TrainerSettings) -> Path:
    return training_run.model(f"{recipe.training.epochs or 0}-{recipe.training.steps or 0}")


def _put(home: Job, name: str, write: Callable[[Path], object], force: bool) -> Path:
    path = destination.resolve(name)
    if destination.is_taken(path) and not (force or destination.contents(home, path)):
        raise destination.foreign(home, path)
    storage.sweep(path.parent)
    with destination.drafting(path) as draft:
        write(draft)
        storage.sync_contents(draft)
        destination.remember(home, path, *storage.measure(draft), "training")
        destination.put_in_place(home, draft, path)
    return path
