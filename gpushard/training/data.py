"""Plan a training's data as a job's inputs are planned, so that a change in them is refused."""

import os
from collections.abc import Sequence
from dataclasses import replace

from gpushard.base import ChangedError, InputError, UsageError, console, flags
from gpushard.formats import format_table
from gpushard.job import Job, datasets
from gpushard.splitter import input_names, planning
from gpushard.splitter.datasets import splitting
from gpushard.splitter.datasets.source import open_job
from gpushard.splitter.options import SplitOptions
from gpushard.training.folder import TrainingRun
from gpushard.training.options import TrainerSettings

_WHOLE = 999_999_999  # as a tile's side
_SHARD_BYTES = 1 << 19
_MOST_SHARDS = 100_000


def plan(training_run: TrainingRun, recipe: TrainerSettings) -> None:
    training = recipe.training
    if recipe.denoising.denoise:
        _split(training_run.data, training.input, _for_volumes(recipe), training.accept_input)
        return
    _split(
        training_run.data, training.input, _for_rows(recipe, training.input), training.accept_input
    )
    if isinstance(training.validation, str):
        names = [training.validation]
        _split(training_run.validation, names, _for_rows(recipe, names), training.accept_input)


def _for_rows(recipe: TrainerSettings, names: Sequence[str]) -> SplitOptions:
    """Small shards, as they are what the shuffling mixes."""
    found = input_names.locate(names)
    if any(named.kind == "pipe" for named in found):
        raise UsageError("Training reads its data again on resuming, so save them into a file.")
    size = sum(os.path.getsize(named.path) for named in found)
    table = "parquet" if any(named.kind == "folder" for named in found) else None
    shards = min(_MOST_SHARDS, max(16, size // _SHARD_BYTES))
    given = vars(recipe.keras) | {"format": recipe.keras.format or table}
    return replace(flags.build(SplitOptions, given), usual_shards=shards)


def _for_volumes(recipe: TrainerSettings) -> SplitOptions:
    found, options = input_names.locate(recipe.training.input), recipe.denoising
    if len(found) > 2:
        raise UsageError(
            "--denoise takes one or two inputs. Put many volumes into one or two folders."
        )
    each = any(one.kind == "folder" and not format_table.of_folder(one.path) for one in found)
    is_paired = len(found) == 2 or (each and len(options.glob) == 2)
    given = {"axes": options.axes, "glob": options.glob, "each": each, "paired": is_paired}
    return flags.build(SplitOptions, given | {"tile": _WHOLE})


def _split(job: Job, names: Sequence[str], options: SplitOptions, accept: bool) -> None:
    is_new = not job.plan.exists()
    try:
        with console.captured() as messages:
            found = splitting.split(job, names, options, resuming=True, accept_input=accept)
    except UsageError as error:
        if is_new:
            raise
        cause = (
            str(error).replace(f"{job.root} already holds a job", "They were").partition(". ")[0]
        )
        accepting = ", or --accept-input if they were only touched or moved"
        raise ChangedError(
            f"The data are not those that the checkpoints were trained on. {cause}. Say --restart "
            f"to begin again{accepting * ('--accept-input' in str(error))}."
        ) from None
    for name, cause in datasets.refused(found).items():
        raise InputError(f"The volume {name} cannot be used. {cause}")
    for message in messages:
        if message.startswith(("Pair ", "These lines")) or (
            not found.is_tiled and "Read as" in message
        ):
            console.info(message)
    if not is_new and (new := planning.arrived(open_job(job, found))):
        console.warn(f"{new[0]} came after training began, and is left out until --restart.")
