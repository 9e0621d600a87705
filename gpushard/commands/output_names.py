"""The name of each dataset's output, and the checks on it that come before any computing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import UsageError
from gpushard.job import Job, Plan, datasets, plan as plans
from gpushard.merger import destination, merging
from gpushard.merger.options import MergeOptions

NAME = "{name}"


def output_of(pattern: str, dataset: Job) -> str:
    """Fill in a sample's name. A name holds no slash, so it cannot lead into another folder."""
    if not dataset.sample:
        return pattern
    return os.path.join(os.getcwd(), pattern.replace(NAME, dataset.sample))


def options_of(options: MergeOptions, dataset: Job) -> MergeOptions:
    """Return the options with the name of the dataset's own preview."""
    return replace(options, preview=options.preview and output_of(options.preview, dataset))


def check_pattern(pattern: str, options: MergeOptions, *, each: bool) -> None:
    """Refuse a {name} that is missing with --each, or that nothing would fill without it."""
    for flag, given in (("-o", pattern), ("--preview", options.preview)):
        if given is None:
            continue
        if not each:
            refuse_name(flag, given)
        elif NAME not in os.path.normpath(given):
            raise UsageError(
                f"With --each every sample has an output of its own, so {flag} needs {NAME}, as in "
                f"'calls/{NAME}.tsv'."
            )


def refuse_name(flag: str, path: str | None) -> None:
    if path and NAME in path.removeprefix(os.getcwd()):
        raise UsageError(
            f"{flag} has {NAME}, which is filled in only for a job that was split with --each. "
            "Give the output a plain name, or add --each for one output for each input."
        )


def check_samples(
    job: Job,
    plan: Plan,
    pattern: str,
    options: MergeOptions,
    *,
    writes_folders: bool,
    own: Sequence[str],
) -> None:
    """Refuse, before any computing, what their merges would. `own` has the worker's files."""
    listed = datasets.of(job, plan)
    taken = {os.path.realpath(path) for path in own}
    for sample in listed:
        taken.update(map(os.path.realpath, plans.load(sample.job).paths))
    held = {str(above) for path in taken for above in Path(path).parents}
    seen: dict[Path, str] = {}
    for sample in listed:
        output, how = output_of(pattern, sample.job), options_of(options, sample.job)
        if str(path := destination.resolve(output)) in taken or str(path) in held:
            raise UsageError(f"The output {path} is or holds an input. Name another with -o.")
        if seen.setdefault(path, sample.name) != sample.name:
            raise UsageError(f"{seen[path]} and {sample.name} would both be merged into {path}.")
        if how.preview and not Path(how.preview).parent.exists():
            how = replace(how, preview=None)
        folder = merging.check(
            sample.job, [], output, how, tiled=plan.is_tiled, writes_folders=writes_folders
        )
        merging.check_name(plans.load(sample.job), output, writes_folders=writes_folders)
        # A folder that is missing is made at the merge, so the place where that begins is checked.
        place = next(above for above in (path, *path.parents) if above.parent.exists())
        named, is_folder = (output, folder) if place == path else (str(place), True)
        destination.check(sample.job, [], named, force=options.force, folder=is_folder)
