"""--rerun-changed: keep a plan that still holds, and otherwise make the job's next edition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpushard.base import ChangedError, UsageError, console, storage
from gpushard.job import Job, Plan, checksums, editions, plan as plans, samples
from gpushard.job.leases import taking_turns
from gpushard.job.plan_details import TileDetails
from gpushard.splitter import kinds, planning
from gpushard.splitter.input_names import Named, locate
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class Rerun:
    accept_input: bool = False
    is_spent: Callable[[Job], bool] = lambda _: False  # whether its results and output are gone
    remembers: bool = True  # whether inputs are read through, to tell a later touch from an edit


def split(job: Job, names: Sequence[str], options: SplitOptions, rerun: Rerun) -> tuple[Job, Plan]:
    """With no names, the job's own inputs and options stand."""
    if not names:
        plan = plans.load(job)
        if any(entry.kind == "pipe" for entry in plan.inputs):
            return job, planning.resume(job, options, accept_input=rerun.accept_input)
        options = options.over(plan.options)
        paths = [entry.path for entry in planning.named_in(plan)]
        inner = options.inner or [None] * len(paths)
        names = [f"{path}:{own}" if own else path for path, own in zip(paths, inner, strict=True)]
    found = locate(names)
    options = planning.with_inner(options, found)
    job.create()
    with taking_turns(job.lock("split"), "splitting"):
        job = job.latest()
        if options.each:
            return _catch_up(job, found, options, rerun)
        if kept := still_holding(job, found, options, rerun):
            return job, kept
        job, plan = afresh(job, found, options, rerun)
    planning.announce(job, plan, options)
    return job, plan


def still_holding(job: Job, names: list[Named], options: SplitOptions, rerun: Rerun) -> Plan | None:
    """The job's plan, if it has one and nothing that it rests on has changed."""
    if not storage.exists(job.plan):
        return None
    plan = plans.load(job)
    if plan.has_samples or any(named.kind == "pipe" for named in names) or rerun.is_spent(job):
        return None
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
        if kinds.open_source(job, plan).is_outdated():
            return None
    except UsageError:
        return None
    return None if planning.arrived(job, plan) else _settled(job, plan, rerun)


def afresh(job: Job, names: list[Named], options: SplitOptions, rerun: Rerun) -> tuple[Job, Plan]:
    job = editions.after(job)
    job.create()
    if job.edition:
        console.say("The job's last plan no longer holds, so it is planned afresh.")
    options = replace(options, exclude=(*options.exclude, *planning.own_outputs(job)))
    plan = planning.make(job, names, options) or planning.confirm(job, names, options, False, False)
    return job, _settled(job, plan, rerun)


def _settled(job: Job, plan: Plan, rerun: Rerun) -> Plan:
    editions.discard_earlier(job)
    if rerun.remembers:
        checksums.remember(job, plan)
    return plan


def _catch_up(
    job: Job, names: list[Named], options: SplitOptions, rerun: Rerun
) -> tuple[Job, Plan]:
    """Each sample is planned afresh only if it has changed, and so keeps its results."""
    from gpushard.splitter.samples import plan as sample_plans

    if storage.exists(job.plan) and samples.allow_empty(plans.load(job)):
        options = replace(options, allow_empty=True)
    plan = sample_plans.plan_all(job, names, options, rerun)
    if not storage.exists(job.plan) or _digest(plans.load(job)) != _digest(plan):
        job = editions.after(job)
        job.create()
        if not plans.save(job, plan) and _digest(plans.load(job)) != _digest(plan):
            raise plans.replanned()
        planning.announce(job, plan, options)
    editions.discard_earlier(job)
    return job, plan


def _digest(plan: Plan) -> str:
    return storage.digest(plan.to_json())
