"""Work out the name of each dataset's output, and check the names before any computing.

With --each, the output is a pattern such as `calls/{name}.tsv`.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import UsageError, console
from gpushard.base.remote import files, urls
from gpushard.job import Job, Plan, datasets, plan as plans, sheet_rows
from gpushard.job.datasets import Dataset
from gpushard.merger import destination, merging
from gpushard.merger.options import MergeOptions
from gpushard.splitter.input_names import real_name

NAME = "{name}"


def output_for(pattern: str, dataset: Job) -> str:
    """Return a dataset's output, with its placeholders filled in if the dataset is a sample."""
    if not dataset.sample:
        return pattern
    row = sheet_rows.row_of(plans.load(dataset)) if sheet_rows.PLACEHOLDER.search(pattern) else None
    return fill_in(pattern, dataset.sample, row)


def fill_in(pattern: str, sample: str, row: sheet_rows.Row | None = None) -> str:
    """Return a sample's output, as an absolute path or a URL. `row` is its row of --sheet."""

    def cell_for(match: re.Match[str]) -> str:
        cell = sheet_rows.cell(row, match["column"])
        if not files.stays_inside(cell):
            raise UsageError(
                f"For the sample {sample}, {match[0]} is {console.excerpt(cell)}, which cannot be "
                "part of an output's path."
            )
        return cell

    # A sample's name has no slash, so it cannot lead into another folder.
    path = sample.join(sheet_rows.PLACEHOLDER.sub(cell_for, part) for part in pattern.split(NAME))
    if urls.is_url(pattern):
        return path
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
    if not has_name_placeholder(os.path.normpath(path)):
        raise UsageError(
            f"With --each every sample has its own output, so {flag} needs {NAME}, as in "
            f"'calls/{NAME}.tsv'."
        )


def has_name_placeholder(path: str) -> bool:
    """Return whether a path has a placeholder, other than in the current directory's path."""
    own_part = path.removeprefix(os.getcwd())
    return NAME in own_part or sheet_rows.PLACEHOLDER.search(own_part) is not None


def reject_name_placeholder(flag: str, path: str | None) -> None:
    """Raise if a path contains {name}."""
    if path and has_name_placeholder(path):
        raise UsageError(
            f"{flag} contains {NAME} or a column of a sheet, which are filled in only with --each "
            "or --sheet. Give the output a plain name, or add --each to get a separate output for "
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
    inputs = set(map(real_name, [*worker_files, *plan.paths]))
    for sample in samples:
        inputs.update(map(real_name, plans.load(sample.job).paths))
    protected = {name for path in inputs for name in _with_folders(path)}
    sample_by_output: dict[str, str] = {}
    for sample in samples:
        output = real_name(output_for(pattern, sample.job))
        if output in protected:
            raise UsageError(
                f"The output {output} is or holds an input. Choose another output with -o."
            )
        first_name = sample_by_output.setdefault(output, sample.name)
        if first_name != sample.name:
            raise UsageError(f"{first_name} and {sample.name} would both be merged into {output}.")
    for output, name in sample_by_output.items():
        for folder in _with_folders(output)[1:]:
            if folder in sample_by_output:
                raise UsageError(
                    f"The output of {name} would lie within that of {sample_by_output[folder]}."
                )

    def check(sample: Dataset) -> None:
        _check_sample_output(sample.job, plan, pattern, options, writes_folders=writes_folders)

    for _ in files.map_files(check, samples, are_remote=urls.is_url(pattern)):
        pass


def _with_folders(name: str) -> list[str]:
    """Return a path or URL, followed by the folders above it."""
    parts = name.split("/")
    return ["/".join(parts[:length]) or "/" for length in range(len(parts), 0, -1)]


def _check_sample_output(
    sample: Job, job_plan: Plan, pattern: str, options: MergeOptions, *, writes_folders: bool
) -> None:
    output = output_for(pattern, sample)
    sample_options = options_for(options, sample)
    if sample_options.preview and not Path(sample_options.preview).parent.exists():
        sample_options = replace(sample_options, preview=None)  # the merge creates the folder
    is_folder = merging.check_options(
        sample, [], output, sample_options, tiled=job_plan.is_tiled, writes_folders=writes_folders
    )
    merging.check_name(plans.load(sample), output, writes_folders=writes_folders)
    path = destination.resolve(output)
    if urls.is_url(output) or path.parent.exists():
        destination.check(sample, [], output, force=options.force, folder=is_folder)
    else:
        # The merge creates the missing folders, so check that the outermost can be created.
        outermost = next(folder for folder in path.parents if folder.parent.exists())
        destination.check(sample, [], str(outermost), force=options.force, folder=True)
