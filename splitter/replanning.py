"""--rerun-changed: keep a plan that still holds, and otherwise make a dataset's next edition."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.base import ChangedError, UsageError, console, storage
from gpushard.job import Job, Plan, checksums, plan as plans, plan_versions
from gpushard.job.plan_details import TileDetails
from gpushard.splitter import dispatch, planning
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class Rerun:
    accept_input: bool = False
    is_spent: Callable[[Job], bool] = lambda _: False  # whether its results and output are gone
    remembers: bool = True  # whether inputs are read through, to tell a later touch from an edit


def still_holding(job: Job, names: list[Named], options: SplitOptions, rerun: Rerun) -> Plan | None:
    """The job's plan, if it has one and nothing that it rests on has changed."""
    if not storage.exists(job.plan):
        return None
    plan = plans.load(job)
    if plan.has_samples or any(named.kind == "pipe" for named in names) or rerun.is_spent(job):
        return None
    names = [_as_planned(named, plan) for named in names]
    needs = options.needs and [options.needs.halo, options.needs.align]
    planned_needs = plan.details.needs if isinstance(plan.details, TileDetails) else None
    if planned_needs != needs and not (options.tile and options.halo and options.align):
        return None
    try:
        try:
            plan = planning.confirm(job, names, options, False, rerun.accept_input)
        except ChangedError:
            if not checksums.accept_touched(job, plan):
                raise
            plan = planning.confirm(job, names, options, False, rerun.accept_input)
        source = dispatch.open_source(job, plan)
        if source.is_outdated():
            return None
    except UsageError:
        return None
    return None if planning.arrived(source) else _settled(job, plan, rerun)


def afresh(job: Job, names: list[Named], options: SplitOptions, rerun: Rerun) -> tuple[Job, Plan]:
    job = plan_versions.after(job)
    job.create()
    if job.plan_version:
        console.info("The job's last plan no longer holds, so it is planned afresh.")
    options = replace(options, exclude=(*options.exclude, *planning.own_outputs(job)))
    plan = planning.make(job, names, options) or planning.confirm(job, names, options, False, False)
    return job, _settled(job, plan, rerun)


def _settled(job: Job, plan: Plan, rerun: Rerun) -> Plan:
    plan_versions.discard_earlier(job)
    if rerun.remembers:
        checksums.remember(job, plan)
    return plan


def _as_planned(named: Named, plan: Plan) -> Named:
    """Return the plan's folder in place of one that holds links to the very same files.

    Workflow managers stage such a folder anew for each attempt.
    """
    if named.kind != "folder" or str(named) in plan.paths:
        return named
    for entry in planning.named_in(plan):
        if entry.kind == "folder" and _real_files(Path(entry.path)) == _real_files(named.path):
            return replace(named, path=Path(entry.path))
    return named


def _real_files(folder: Path) -> dict[Path, Path]:
    found = {}
    for root, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(root, name))]
        for path in (Path(root, name) for name in [*files, *links]):
            found[path.relative_to(folder)] = path.resolve()
    return found
