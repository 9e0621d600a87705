"""Implement --rerun-changed: keep a plan that is still valid, or make the next plan version."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.base import ChangedError, UsageError, console, storage
from gpushard.job import Job, Plan, checksums, plan as plans, plan_versions
from gpushard.job.plan_details import TileDetails
from gpushard.splitter import dispatch, planning
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class RerunPolicy:
    """The settings that decide whether a dataset's existing plan is kept."""

    #: Whether --accept-input was given.
    accept_input: bool = False
    #: Returns whether a dataset's results and output are both gone. Such a dataset is replanned.
    is_spent: Callable[[Job], bool] = lambda _: False
    #: Whether to read the inputs in full and save their checksums. A later run needs the checksums
    #: to tell a file that was only touched from a file that was edited.
    saves_checksums: bool = True


def reusable_plan(
    job: Job, names: list[NamedInput], options: SplitOptions, rerun: RerunPolicy
) -> Plan | None:
    """Return the dataset's plan. Return None if there is none, or if it is no longer valid."""
    if not storage.exists(job.plan):
        return None
    plan = plans.load(job)
    if plan.has_samples or any(named.kind == "pipe" for named in names) or rerun.is_spent(job):
        return None
    names = [_with_planned_folder(named, plan) for named in names]
    if _needs_other_tiles(plan, options):
        return None
    try:
        plan = _confirm_allowing_touch(job, plan, names, options, rerun)
        source = dispatch.open_source(job, plan)
        if source.is_outdated():
            return None
    except UsageError:
        return None
    if planning.new_input_files(source):
        return None
    _adopt(job, plan, rerun)
    return plan


def replan(
    job: Job, names: list[NamedInput], options: SplitOptions, rerun: RerunPolicy
) -> tuple[Job, Plan]:
    """Make the dataset's next plan version. Return the job at that version, and the plan."""
    job = plan_versions.prepare_next(job)
    job.create()
    if job.plan_version:
        console.notice("The job's last plan is out of date, so the job is being planned again.")
    options = replace(options, exclude=(*options.exclude, *planning.written_outputs(job)))
    plan = planning.make_and_save(job, names, options)
    if plan is None:  # Another process saved a plan first.
        plan = planning.confirm(job, names, options, resuming=False, accept_input=False)
    _adopt(job, plan, rerun)
    return job, plan


def _needs_other_tiles(plan: Plan, options: SplitOptions) -> bool:
    """Return whether the model's tile requirements have changed, and flags do not override them."""
    if options.tile and options.halo and options.align:
        return False
    needs = [options.needs.halo, options.needs.align] if options.needs else None
    planned_needs = plan.details.needs if isinstance(plan.details, TileDetails) else None
    return planned_needs != needs


def _confirm_allowing_touch(
    job: Job, plan: Plan, names: list[NamedInput], options: SplitOptions, rerun: RerunPolicy
) -> Plan:
    """Call `planning.confirm`, but accept an input if only its modification time changed."""
    accept_input = rerun.accept_input
    try:
        return planning.confirm(job, names, options, resuming=False, accept_input=accept_input)
    except ChangedError:
        if not checksums.accept_touched(job, plan):
            raise
        return planning.confirm(job, names, options, resuming=False, accept_input=accept_input)


def _adopt(job: Job, plan: Plan, rerun: RerunPolicy) -> None:
    """Discard the earlier plan versions, and save the inputs' checksums if `rerun` asks for it."""
    plan_versions.discard_earlier(job)
    if rerun.saves_checksums:
        checksums.save_if_missing(job, plan)


def _with_planned_folder(named: NamedInput, plan: Plan) -> NamedInput:
    """Replace an input folder by one of the plan's folders, if both lead to the same files.

    Workflow managers stage a new folder of links for each attempt, which is not a real change.
    """
    if named.kind != "folder" or named.remote or str(named) in plan.paths:
        return named
    for entry in planning.named_inputs(plan):
        if entry.url:
            continue
        if entry.kind == "folder" and _real_files(Path(entry.path)) == _real_files(named.path):
            return replace(named, path=Path(entry.path))
    return named


def _real_files(folder: Path) -> dict[Path, Path]:
    """Map the relative path of each file or link under `folder` to its resolved path."""
    real_paths = {}
    for root, folders, files in os.walk(folder):
        linked_folders = [name for name in folders if os.path.islink(os.path.join(root, name))]
        for name in [*files, *linked_folders]:
            path = Path(root, name)
            real_paths[path.relative_to(folder)] = path.resolve()
    return real_paths
