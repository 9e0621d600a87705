"""`split`: make the job's plan, confirm the one that it has, or bring that up to date."""

from collections.abc import Sequence
from dataclasses import replace

from gpushard.base import Error, console, storage
from gpushard.job import Job, Plan, datasets, plan as plans, plan_versions
from gpushard.job.leases import taking_turns
from gpushard.splitter import planning, replanning
from gpushard.splitter.datasets import plan as sample_plans
from gpushard.splitter.datasets.source import open_job
from gpushard.splitter.input_names import Named, locate
from gpushard.splitter.options import SplitOptions
from gpushard.splitter.replanning import Rerun

_NEWCOMERS_SHOWN = 10


def split(
    job: Job,
    names: Sequence[str],
    options: SplitOptions,
    *,
    resuming: bool = False,
    accept_input: bool = False,
) -> Plan:
    """With `resuming`, as for `run -i`, flags that are left out need not match the plan's."""
    found = locate(names)
    options = planning.with_inner(options, found)
    if not storage.exists(job.plan):
        job.create()
        with taking_turns(job.lock("split"), "splitting"):
            if not storage.exists(job.plan) and (plan := _make(job, found, options)):
                planning.announce(job, plan, options)
                return plan
    plan = plans.load(job)
    planning.check_names(job, plan, found, accept_input=accept_input)
    planning.check_options(job, plan, options, resuming=resuming)
    plan = _verified(job, plan, found, accept_input)
    if not resuming:
        shards = console.count(len(plan.shards), "shard")
        console.info(f"{job.root} already has this plan: {shards}.")
    return plan


def resume(job: Job, options: SplitOptions, *, accept_input: bool) -> Plan:
    """Return the plan that the job has, when no input is named."""
    plan = plans.load(job)
    planning.check_options(job, plan, options, resuming=True)
    return _verified(job, plan, None, accept_input)


def split_changed(
    job: Job, names: Sequence[str], options: SplitOptions, rerun: Rerun
) -> tuple[Job, Plan]:
    """Plan afresh each dataset that has changed. With no names, the job's own inputs stand."""
    if not names:
        plan = plans.load(job)
        if any(entry.kind == "pipe" for entry in plan.inputs):
            return job, resume(job, options, accept_input=rerun.accept_input)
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
        if kept := replanning.still_holding(job, found, options, rerun):
            return job, kept
        job, plan = replanning.afresh(job, found, options, rerun)
    planning.announce(job, plan, options)
    return job, plan


def check_listed_files(job: Job, plan: Plan) -> None:
    """Refuse edited files of an input folder, even those whose shards are done."""
    if any(entry.kind == "folder" for entry in plan.inputs):
        open_job(job, plan).check_listed_files()


def new_files(job: Job, plan: Plan) -> str | None:
    """Return a note about the files that have come into an input folder since the split."""
    if not any(entry.kind == "folder" for entry in plan.inputs):
        return None
    try:
        found = planning.arrived(open_job(job, plan))
    except (OSError, Error):  # the folder cannot be seen from here
        return None
    if not found:
        return None
    named = ", ".join(found[:_NEWCOMERS_SHOWN])
    if len(found) > _NEWCOMERS_SHOWN:
        named += f" and {len(found) - _NEWCOMERS_SHOWN:,} more"
    return (
        f"{console.count(len(found), 'file')} came into the input after the split, and will not be "
        f"in the output: {named}. To include them, run with --rerun-changed."
    )


def _make(job: Job, names: list[Named], options: SplitOptions) -> Plan | None:
    """Make the first plan and save it. None if another split saved one first."""
    if not options.each:
        return planning.make(job, names, options)
    storage.sweep(job.root)
    plan = sample_plans.plan_all(job, names, options, Rerun(remembers=False))
    return plan if plans.save(job, plan) else None


def _verified(job: Job, plan: Plan, names: list[Named] | None, accept: bool) -> Plan:
    if not plan.has_samples:
        return planning.verified(job, plan, names, accept)
    sample_plans.verify(job, plan, names if accept else None, accept=accept)
    return plan


def _catch_up(
    job: Job, names: list[Named], options: SplitOptions, rerun: Rerun
) -> tuple[Job, Plan]:
    """Each sample is planned afresh only if it has changed, and so keeps its results."""
    if storage.exists(job.plan) and datasets.allow_empty(plans.load(job)):
        options = replace(options, allow_empty=True)
    plan = sample_plans.plan_all(job, names, options, rerun)
    if not storage.exists(job.plan) or _digest(plans.load(job)) != _digest(plan):
        job = plan_versions.after(job)
        job.create()
        if not plans.save(job, plan) and _digest(plans.load(job)) != _digest(plan):
            raise plans.replanned()
        planning.announce(job, plan, options)
    plan_versions.discard_earlier(job)
    return job, plan


def _digest(plan: Plan) -> str:
    return storage.digest(plan.to_json())
