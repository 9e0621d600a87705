"""Plan a training's data in the same way as a job's inputs, so that any change is detected."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpushard.base import ChangedError, InputError, UsageError, console, flags
from gpushard.formats import format_table
from gpushard.interfaces.source import Source
from gpushard.job import Job, datasets
from gpushard.splitter import input_names, planning
from gpushard.splitter.datasets import splitting
from gpushard.splitter.datasets.source import open_job
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions
from gpushard.training.folder import TrainingRun
from gpushard.training.options import TrainerSettings

#: A tile side so large that each volume becomes a single tile.
_WHOLE_VOLUME = 999_999_999
#: Shards are small, because the shuffling mixes whole shards.
_SHARD_BYTES = 1 << 19
_MIN_SHARDS = 16
_MAX_SHARDS = 100_000


def plan(
    training_run: TrainingRun,
    settings: TrainerSettings,
    split_options: Callable[[TrainerSettings, Sequence[str]], SplitOptions],
) -> None:
    """Plan the training data and any validation input, or check them against their saved plans."""
    training = settings.training
    options = split_options(settings, training.input)
    _split(training_run.data, training.input, options, accept_input=training.accept_input)
    if isinstance(training.validation, str):
        names = [training.validation]
        options = split_options(settings, names)
        _split(training_run.validation, names, options, accept_input=training.accept_input)


def check_untouched(source: Source) -> None:
    """Raise if any of a source's files has changed since it was planned."""
    # The source checks the file that a shard belongs to, so one shard of each file is enough.
    shard_by_file = {shard.input: index for index, shard in enumerate(source.plan.shards)}
    for index in shard_by_file.values():
        source.check_untouched(index)


def options_for_features(_settings: TrainerSettings, names: Sequence[str]) -> SplitOptions:
    """Return the options that split files of deepsignal's features into small shards."""
    inputs = input_names.resolve_inputs(names)
    for located in inputs:
        if located.kind == "folder":
            raise UsageError(
                f"deepsignal is trained on files of features, and {located} is a folder. Give "
                "each file with -i. To make features from reads, use `gpushard extract`."
            )
    return SplitOptions(default_shards=_count_small_shards(inputs))


def _count_small_shards(inputs: Sequence[NamedInput]) -> int:
    if any(located.kind == "pipe" for located in inputs):
        raise UsageError(
            "Training cannot read from a pipe, because it reads the data again on resuming. Save "
            "the data into a file."
        )
    total_bytes = sum(os.path.getsize(located.path) for located in inputs)
    return min(_MAX_SHARDS, max(_MIN_SHARDS, total_bytes // _SHARD_BYTES))


def options_for_rows(settings: TrainerSettings, names: Sequence[str]) -> SplitOptions:
    """Return the options that split tables or arrays into small shards."""
    inputs = input_names.resolve_inputs(names)
    shard_count = _count_small_shards(inputs)
    format = settings.keras.format or None
    if format is None and any(located.kind == "folder" for located in inputs):
        format = "parquet"
    keywords = vars(settings.keras) | {"format": format}
    return replace(flags.build(SplitOptions, keywords), default_shards=shard_count)


def options_for_volumes(settings: TrainerSettings, names: Sequence[str]) -> SplitOptions:
    """Return the options that make each volume, or pair of volumes, a separate dataset."""
    inputs = input_names.resolve_inputs(names)
    options = settings.denoising
    if len(inputs) > 2:
        raise UsageError(
            "--denoise takes one or two inputs. To train on more volumes, put them into one or "
            "two folders."
        )
    # A folder is a collection of volumes, unless it is itself a volume in a format such as Zarr.
    has_many_volumes = any(
        located.kind == "folder" and not format_table.detect_folder(located.path)
        for located in inputs
    )
    is_paired = len(inputs) == 2 or (has_many_volumes and len(options.glob) == 2)
    keywords = {
        "axes": options.axes,
        "glob": options.glob,
        "each": has_many_volumes,
        "paired": is_paired,
        "tile": _WHOLE_VOLUME,
    }
    return flags.build(SplitOptions, keywords)


def _split(job: Job, names: Sequence[str], options: SplitOptions, *, accept_input: bool) -> None:
    """Split the inputs into `job`, or check them against the plan that `job` has already."""
    is_new = not job.plan.exists()
    try:
        with console.captured() as messages:
            job_plan = splitting.split(
                job, names, options, resuming=True, accept_input=accept_input
            )
    except UsageError as error:
        if is_new:
            raise
        raise _changed_data_error(job, str(error)) from None
    if rejected := datasets.rejected_samples(job_plan):
        name, cause = next(iter(rejected.items()))
        raise InputError(f"The volume {name} cannot be used. {cause}")
    # Most of the splitter's messages are about shards. Show only those that say how the data were
    # read: "Read as csv, ...", "Pair NAME: ..." and "These lines at the top ... are comments".
    for message in messages:
        is_about_format = not job_plan.is_tiled and "Read as" in message.text
        if is_about_format or message.text.startswith(("Pair ", "These lines")):
            console.show(message)
    if not is_new:
        new_files = planning.new_input_files(open_job(job, job_plan))
        if new_files:
            console.warn(
                f"{new_files[0]} was added after training began, so it is left out. To include it, "
                "use --restart."
            )


def _changed_data_error(job: Job, split_message: str) -> ChangedError:
    """Reword the splitter's message about changed inputs, because its advice is for `run`.

    For example, "JOB already holds a job for a.csv. Use another --job." becomes "... The
    checkpoints are for a.csv. Use --restart to begin again."
    """
    reworded = split_message.replace(f"{job.root} already holds a job", "The checkpoints are")
    first_sentence, _, _ = reworded.partition(". ")
    advice = "Use --restart to begin again"
    if "--accept-input" in split_message:
        advice += ", or --accept-input if the data files were only touched or moved"
    return ChangedError(
        f"The data are not those that the checkpoints were trained on. {first_sentence}. {advice}."
    )
