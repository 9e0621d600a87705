"""`split`: make the job's plan, or confirm that the one it has is the one asked for."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import ChangedError, Error, UsageError, console, flags, processes, storage
from gpushard.job import Input, Job, Plan, inputs, plan as plans
from gpushard.job.leases import taking_turns
from gpushard.job.plan_details import ArrayDetails, PairDetails, SampleDetails, TableDetails
from gpushard.splitter import kinds
from gpushard.splitter.input_names import Named, locate
from gpushard.splitter.options import SplitOptions, within_limit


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
    options = with_inner(options, found)
    if not storage.exists(job.plan):
        job.create()
        with taking_turns(job.lock("split"), "splitting"):
            if not storage.exists(job.plan) and (plan := make(job, found, options)):
                announce(job, plan, options)
                return plan
    plan = confirm(job, found, options, resuming, accept_input)
    if not resuming:
        shards = console.count(len(plan.shards), "shard")
        console.say(f"{job.root} already has this plan: {shards}.")
    return plan


def resume(job: Job, options: SplitOptions, *, accept_input: bool) -> Plan:
    """The plan that the job has, when no input is named."""
    plan = plans.load(job)
    check_options(job, plan, options, resuming=True)
    return _verified(job, plan, None, accept_input)


def with_inner(options: SplitOptions, names: Sequence[Named]) -> SplitOptions:
    inner = tuple(named.inner for named in names)
    return replace(options, inner=inner if any(inner) else None)


def named_in(plan: Plan) -> tuple[Input, ...]:
    """The inputs that the user named. The rest are files that those hold or link to."""
    if isinstance(plan.details, ArrayDetails | TableDetails | PairDetails | SampleDetails):
        return plan.inputs[: plan.details.named]
    return plan.inputs


def own_outputs(job: Job) -> list[str]:
    return list(storage.read_each(job.outputs, lambda path, **_: str(path)))


def arrived(job: Job, plan: Plan) -> list[str]:
    """The files that have come into an input folder since the split."""
    if not any(entry.kind == "folder" for entry in plan.inputs):
        return []
    outputs, found = own_outputs(job), kinds.open_source(job, plan).newcomers()
    return [path for path in found if not any(map(Path(path).resolve().is_relative_to, outputs))]


def newcomers(job: Job, plan: Plan) -> str | None:
    """A note for the user about such files."""
    try:
        found = arrived(job, plan)
    except (OSError, Error):  # the folder cannot be seen from here
        return None
    if not found:
        return None
    named = ", ".join(found[:10]) + (f" and {len(found) - 10:,} more" if found[10:] else "")
    return (
        f"{console.count(len(found), 'file')} came into the input after the split, and will not be "
        f"in the output: {named}. To include them, run with --rerun-changed."
    )


def check_options(job: Job, plan: Plan, options: SplitOptions, *, resuming: bool) -> None:
    given = options.given()
    for name in sorted(given if resuming else given.keys() | plan.options.keys()):
        if given.get(name) != plan.options.get(name):
            flag = "the dataset" if name == "inner" else flags.spelling(name)
            raise UsageError(
                f"{job.root} already holds a different split: {flag} was "
                f"{plan.options.get(name, 'not given')}. Name a new folder with --job."
            )


def make(job: Job, names: list[Named], options: SplitOptions) -> Plan | None:
    """Make the plan and save it. None if another split saved one first."""
    storage.sweep(job.root)
    # Clear up after splits that were killed. Their owners are checked before the plan is looked
    # for, as a split that is still alive could yet save a plan that needs its folder.
    abandoned = list(filter(processes.is_orphan, storage.names(job.all_prepared)))
    for name in [] if storage.exists(job.plan) else abandoned:
        storage.remove(job.prepared(name))
    folder = job.prepared(processes.unique())
    try:
        plan = kinds.make_plan(job, names, options, folder)
        within_limit(len(plan.shards))
        if not plan.has_samples:
            inputs.verify(job, plan.inputs)  # refuses an input that is still being written
        if folder.exists():
            storage.sync_contents(folder)
    except BaseException:
        storage.remove(folder)
        raise
    if plans.save(job, plan):
        return plan
    storage.remove(folder)
    return None


def confirm(
    job: Job, names: list[Named], options: SplitOptions, resuming: bool, accept_input: bool
) -> Plan:
    plan = plans.load(job)
    planned = named_in(plan)
    count = len(planned)
    if len(names) != count or not all(
        named.kind == entry.kind.replace(inputs.ARRAY_FOLDER, "folder")
        and (accept_input or os.path.realpath(str(named)) == os.path.realpath(entry.path))
        for named, entry in zip(names, planned, strict=True)
    ):
        raise UsageError(
            f"{job.root} already holds a job for {', '.join(plan.paths[: min(3, count)])}. Name a "
            "new folder with --job; or, if this is the same data moved or copied, use `run -i` "
            "with --accept-input."
        )
    check_options(job, plan, options, resuming=resuming)
    return _verified(job, plan, names, accept_input)


def _verified(job: Job, plan: Plan, names: list[Named] | None, accept: bool) -> Plan:
    """`names` says where the inputs are now."""
    if plan.has_samples:
        from gpushard.splitter.samples import plan as sample_plans

        sample_plans.verify(job, plan, names if accept else None, accept=accept)
        return plan
    known = [_as_named(job, *both) for both in zip(names or (), plan.inputs, strict=False)]
    known += plan.inputs[len(known) :]
    return replace(plan, inputs=inputs.verify(job, known, accept=accept))


def _as_named(job: Job, named: Named, entry: Input) -> Input:
    if named.kind == "pipe":
        from gpushard.splitter.text import gzip_copy

        if gzip_copy.checksum(named) != entry.sample:
            raise ChangedError(
                f"The piped data are not those that {job.root} was split from. Name a new folder "
                f"with --job, or resume without an input: `{job.command('run')}`."
            )
    return replace(entry, path=str(named))


def announce(job: Job, plan: Plan, options: SplitOptions) -> None:
    total = console.size(sum(entry.size for entry in plan.inputs))
    console.say(f"Split {total} into {console.count(len(plan.shards), 'shard')} in {job.root}.")
    if plan.has_samples:
        return
    if options.shards and len(plan.shards) < options.shards:
        what = "groups" if options.group_by else "records"
        console.say(f"That is fewer than the {options.shards:,} asked for, as {what} stay whole.")
    if options.shards and len(plan.shards) > options.shards:
        console.say(
            f"That is more than the {options.shards:,} asked for, as each input has its own."
        )
