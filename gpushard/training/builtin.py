"""Drive the built-in trainer: check its settings, run it in a gang, and deliver the model."""

import json
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

from gpushard.base import UsageError, console, errors, extras, flags, processes, storage
from gpushard.job import Identity, Job
from gpushard.job.dependencies import Dependency
from gpushard.merger import destination
from gpushard.runner.progress.display import open_display
from gpushard.runner.scheduling.slots import Slot
from gpushard.splitter import input_names
from gpushard.training import checkpoints, data, folder, gang, task_table, trainer
from gpushard.training.folder import TrainingRun
from gpushard.training.gang import Gang
from gpushard.training.logs import LogFollower
from gpushard.training.options import GangOptions, TrainerSettings
from gpushard.training.variables import Member


def check(training_dir: Job, settings: TrainerSettings) -> Identity:
    """Check the settings without reading the data, and return the training's identity."""
    kind = task_table.kind_of(settings)
    if not settings.training.input or settings.training.output in (None, destination.STDOUT):
        raise UsageError("Name the training data with -i, and the output model with -o.")
    kind.check_flags(settings)
    if settings.training.preview:
        extras.require("volumes", "PIL")
    _check_outputs(training_dir, settings)
    return _identity(settings)


def library_versions() -> dict[str, str]:
    """Return the installed versions of Python and of the libraries that the trainer uses."""
    versions = {"python": platform.python_version()}
    for name in ("keras", "numpy", "tensorflow"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _check_outputs(training_dir: Job, settings: TrainerSettings) -> None:
    """Raise if the model or the preview cannot be written, or would overwrite an input."""
    training = settings.training
    names = list(training.input)
    if isinstance(training.validation, str):
        names.append(training.validation)
    inputs = [str(located) for name in names for located in input_names.resolve_inputs([name])]
    kind = task_table.kind_of(settings)
    inputs += map(str, kind.model_files(settings))
    if training.output:
        destination.check(
            training_dir, inputs, training.output, force=training.force, folder=kind.writes_folder
        )
    if training.preview:
        destination.check(
            training_dir, inputs, training.preview, force=training.force, folder=False
        )


def _identity(settings: TrainerSettings) -> Identity:
    """Return the flags and the initial model, which together determine the trained model."""
    arguments = {
        flag.spelled: value
        for flag, value in flags.changed(*settings.groups)
        if flag.changes_results and value != flag.usual
    }
    if isinstance(settings.training.validation, str):
        # The path is left out, because the input's plan detects any change to the data.
        arguments["--validation"] = "an input"
    checksums = {}
    if model_files := task_table.kind_of(settings).model_files(settings):
        # A checkpoint's first file is its index, which holds a checksum of every variable.
        _, checksum = storage.measure(model_files[0])
        checksums["the model"] = checksum
    # The round trip turns tuples into lists, so that the result can equal a saved identity.
    return Identity(json.loads(json.dumps(arguments)), checksums)


def prepare(training_dir: Job, settings: TrainerSettings, identity: Identity) -> TrainingRun:
    """Resume or create a training run, plan its data, and delete its outdated models."""
    training_run = folder.resume_or_create(
        training_dir, identity, restart=settings.training.restart
    )
    data.plan(training_run, settings, task_table.kind_of(settings).split_options)
    folder.make_current(training_dir, training_run, identity)
    _remove_other_models(training_run, settings)
    return training_run


def _remove_other_models(training_run: TrainingRun, settings: TrainerSettings) -> None:
    """Delete any model that was trained for a different number of epochs or steps.

    The saved history and progress then always belong to the model that exists.
    """
    model = _model_path(training_run, settings)
    for path in training_run.root.glob(training_run.model("*").name):
        if path != model:
            storage.remove(path)


def train(
    training_dir: Job,
    training_run: TrainingRun,
    settings: TrainerSettings,
    slots: Sequence[Slot],
    devices_per_slot: int,
    options: GangOptions,
) -> None:
    """Run a trainer process in each slot, and show the progress until the model is written."""
    model = _model_path(training_run, settings)
    fault_file = training_run.fault(processes.unique())
    log = LogFollower()
    shares_gpus = len({slot.device for slot in slots}) < len(slots)
    dependencies = []
    if model_files := task_table.kind_of(settings).model_files(settings):
        dependencies.append(Dependency.from_paths("the model", model_files))
    resume_step = 0

    with open_display() as display, storage.drafting(training_run.root) as checkpoint_link:

        def command_for(member: Member) -> list[str]:
            nonlocal resume_step
            # Each time the gang starts, it calls this function for rank 0 first. The checkpoint is
            # chosen in that call, so that all ranks resume from the same checkpoint.
            if member.rank == 0:
                resume_step = checkpoints.link_latest(training_run, checkpoint_link)
                training_run.progress.unlink(missing_ok=True)
                if resume_step:
                    console.info(f"Resuming from step {resume_step:,}.")
            config = trainer.TrainerConfig(
                training_run=str(training_run.root),
                recipe=settings.to_json(),
                checkpoint=str(checkpoint_link) if resume_step else None,
                model=str(model),
                fault=str(fault_file),
                devices=devices_per_slot,
                shared=shares_gpus,
                rank=member.rank,
            )
            return [sys.executable, "-P", "-u", "-m", trainer.__name__, json.dumps(asdict(config))]

        def show_progress(log_path: Path) -> None:
            for line in log.new_lines(log_path):
                if line.startswith(trainer.NOTE_PREFIX):
                    console.info(line.removeprefix(trainer.NOTE_PREFIX))
                elif line.startswith(trainer.WARNING_PREFIX):
                    console.warn(line.removeprefix(trainer.WARNING_PREFIX))
            _raise_reported_error(fault_file)
            if progress := training_run.read_progress():
                display(progress.step / progress.steps, str(progress))

        Gang(
            training_dir,
            gang.members_of(slots, server_count=0),
            command_for,
            show_progress,
            is_done=model.exists,
            needs_addresses=len(slots) > 1,
            files=dependencies,
            full_disk_status=trainer.CANNOT_WRITE_STATUS,
            read_progress=training_run.read_progress,
            stall_timeout=options.stall_timeout,
        ).run(options.retries)
    if not model.exists():
        raise errors.IncompleteError(
            f"The trainer ended without a model. Its logs are in {training_dir.logs}."
        )


def _raise_reported_error(fault_file: Path) -> None:
    """Raise the error that a trainer process has written to `fault_file`, if there is one."""
    if storage.exists(fault_file):
        class_name, message = storage.read_json(fault_file)
        fault_file.unlink()
        error_class = getattr(errors, class_name, errors.Error)
        raise error_class(message)


def is_done(training_run: TrainingRun, settings: TrainerSettings) -> bool:
    """Return whether the model for the requested number of epochs or steps exists already."""
    return _model_path(training_run, settings).exists()


def deliver(training_dir: Job, training_run: TrainingRun, settings: TrainerSettings) -> None:
    """Copy the finished model to the output, and draw the preview if one was requested."""
    options = settings.training
    model = _model_path(training_run, settings)
    copy = shutil.copytree if model.is_dir() else shutil.copyfile
    path = _write_output(
        training_dir, str(options.output), partial(copy, model), force=options.force
    )
    progress = training_run.read_progress()
    if progress and progress.best_step:
        chosen_step = f"step {progress.best_step:,}, which had the lowest {progress.best_figures}"
    else:
        chosen_step = "the last step"
    console.info(f"Wrote {path}, from {chosen_step}. The history is in {training_run.history}.")
    if options.preview:
        from gpushard.training import preview

        path = _write_output(
            training_dir, options.preview, partial(preview.draw, training_run), force=options.force
        )
        console.info(f"Wrote the preview {path}.")


def _model_path(training_run: TrainingRun, settings: TrainerSettings) -> Path:
    """Return where the training run keeps the model for the requested epochs or steps."""
    return training_run.model(f"{settings.training.epochs or 0}-{settings.training.steps or 0}")


def _write_output(
    training_dir: Job, name: str, write: Callable[[Path], object], *, force: bool
) -> Path:
    """Write the output called `name` atomically, and return its real path.

    `write` is called with a temporary path, at which it must create the file or folder.
    An existing file that this job did not write is replaced only if `force` is True.
    """
    path = destination.resolve(name)
    if (
        destination.is_taken(path)
        and not force
        and not destination.recorded_digests(training_dir, path)
    ):
        raise destination.not_our_output_error(training_dir, path)
    storage.sweep(path.parent)
    with destination.temporary_output(path) as temporary:
        write(temporary)
        storage.sync_contents(temporary)
        size, checksum = storage.measure(temporary)
        destination.record_output(training_dir, path, size, checksum, "training")
        destination.put_in_place(training_dir, temporary, path)
    return path
