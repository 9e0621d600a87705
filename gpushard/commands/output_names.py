"""Work out the name of each dataset's output, and check the names before any computing.

With --each, the output is a pattern such as `calls/{name}.tsv`.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import UsageError
from gpushard.job import Job, Plan, datasets, plan as plans
from gpushard.merger import destination, merging
from gpushard.merger.options import MergeOptions

NAME = "{name}"


def output_for(pattern: str, dataset: Job) -> str:
    """Return a dataset's output, with {name} replaced if the dataset is a sample."""
    if not dataset.sample:
        return pattern
    return fill_in(pattern, dataset.sample)


def fill_in(pattern: str, sample: str) -> str:
    """Return a sample's output, as an absolute path."""
    # A sample's name has no slash, so it cannot lead into another folder.
    path = pattern.replace(NAME, sample)
    # As a relative path, the output of a sample named "-" would mean standard output.
    return os.path.join(os.getcwd(), path)


def options_for(options: MergeOptions, dataset: Job) -> MergeOptions:
    """Return the merge options for one dataset, with {name} replaced in --preview."""
    if not options.preview:
        return options
    return replace(options, preview=output_for(options.preview, dataset))


def check_pattern(pattern: str, options: MergeOptions, *, each: bool) -> None:
    """Require {name} in -o and --preview if `each` is True. Otherwise reject {name} in them."""
    for flag, path in (("-o", pattern), ("--preview", options.preview)):
        if path is None:
            continue
        if each:
            require_name_placeholder(flag, path)
        else:
            reject_name_placeholder(flag, path)


def require_name_placeholder(flag: str, path: str) -> None:
    """Raise unless a path contains {name}."""
    if NAME not in os.path.normpath(path):
        raise UsageError(
            f"With --each every sample has its own output, so {flag} needs {NAME}, as in "
            f"'calls/{NAME}.tsv'."
        )


def has_name_placeholder(path: str) -> bool:
    """Return whether a path contains {name}, other than in the current directory's own path."""
    return NAME in path.removeprefix(os.getcwd())


def reject_name_placeholder(flag: str, path: str | None) -> None:
    """Raise if a path contains {name}."""
    if path and has_name_placeholder(path):
        raise UsageError(
            f"{flag} contains {NAME}, which is filled in only for a job that was split with "
            "--each. Give the output a plain name, or add --each to get a separate output for "
            "each input."
        )


def check_sample_outputs(
    job: Job,
    plan: Plan,
    pattern: str,
    options: MergeOptions,
    *,
    writes_folders: bool,
    worker_files: Sequence[str],
) -> None:
    """Raise if a sample's output cannot be written, or would replace an input or another output."""
    samples = datasets.list_datasets(job, plan)
    inputs = {os.path.realpath(path) for path in worker_files}
    for sample in samples:
        inputs.update(map(os.path.realpath, plans.load(sample.job).paths))
    folders_with_inputs = {str(folder) for path in inputs for folder in Path(path).parents}
    protected = inputs | folders_with_inputs
    sample_by_output: dict[Path, str] = {}
    for sample in samples:
        output = output_for(pattern, sample.job)
        path = destination.resolve(output)
        if str(path) in protected:
            raise UsageError(
                f"The output {path} is or holds an input. Choose another output with -o."
            )
        first_name = sample_by_output.setdefault(path, sample.name)
        if first_name != sample.name:
            raise UsageError(f"{first_name} and {sample.name} would both be merged into {path}.")
        sample_options = options_for(options, sample.job)
        if sample_options.preview and not Path(sample_options.preview).parent.exists():
            sample_options = replace(sample_options, preview=None)  # the merge creates the folder
        is_folder = merging.check_options(
            sample.job,
            [],
            output,
            sample_options,
            tiled=plan.is_tiled,
            writes_folders=writes_folders,
        )
        merging.check_name(plans.load(sample.job), output, writes_folders=writes_folders)
        if path.parent.exists():
            destination.check(sample.job, [], output, force=options.force, folder=is_folder)
        else:
            # The merge creates the missing folders, so check that the outermost can be created.
            outermost = next(folder for folder in path.parents if folder.parent.exists())
            destination.check(sample.job, [], str(outermost), force=options.force, folder=True)
