"""Make one dataset's plan, or confirm that the plan it has is the one asked for."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard.base import ChangedError, UsageError, console, flags, permissions, processes, storage
from gpushard.base.errors import reading
from gpushard.formats import inspection
from gpushard.interfaces.source import Source
from gpushard.job import Input, Job, Plan, inputs, plan as plans
from gpushard.job.plan_details import (
    ArrayDetails,
    PairDetails,
    SampleDetails,
    TableDetails,
    TileDetails,
)
from gpushard.splitter import dispatch
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, within_limit

_NAMED = 10  # inputs, in an error that may be about any of them


def with_inner(options: SplitOptions, names: Sequence[Named]) -> SplitOptions:
    inner = tuple(named.inner for named in names)
    return replace(options, inner=inner if any(inner) else None)


def named_in(plan: Plan) -> tuple[Input, ...]:
    """The inputs that the user named. The rest are files that those hold or link to."""
    if isinstance(
        plan.details, ArrayDetails | TableDetails | PairDetails | SampleDetails | TileDetails
    ):
        return plan.inputs[: plan.details.named]
    return plan.inputs


def own_outputs(job: Job) -> list[str]:
    return list(storage.read_each(job.outputs, lambda path, **_: str(path)))


def arrived(source: Source) -> list[str]:
    """The files that have come into an input folder since the split."""
    if not any(entry.kind == "folder" for entry in source.plan.inputs):
        return []
    outputs, found = own_outputs(source.job), source.new_files()
    return [path for path in found if not any(map(Path(path).resolve().is_relative_to, outputs))]


def check_options(job: Job, plan: Plan, options: SplitOptions, *, resuming: bool) -> None:
    given = options.given()
    for name in sorted(given if resuming else given.keys() | plan.options.keys()):
        if given.get(name) != plan.options.get(name):
            flag = "the dataset" if name == "inner" else flags.flag_name(name)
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
    # The job folder will hold results, and perhaps a copy of the input.
    originals = [named.path for named in names if named.kind != "pipe"]
    permissions.close_like(job.root, originals)
    try:
        for named in names:
            if named.kind == "file":
                inspection.check(named.path)
        with reading(" or ".join(map(str, names[:_NAMED]))):
            plan = dispatch.make_plan(job, names, options, folder)
        within_limit(len(plan.shards))
        inputs.verify(job, plan.inputs)  # refuses an input that is still being written
        permissions.close_like(job.root, [Path(one.path) for one in plan.inputs if one.size])
        if folder.exists():
            for copy in [folder, *storage.files_under(folder)]:
                permissions.close_like(copy, originals)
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
    """Return the dataset's plan, if it is for these inputs and flags and they have not changed."""
    plan = plans.load(job)
    check_names(job, plan, names, accept_input=accept_input)
    check_options(job, plan, options, resuming=resuming)
    return verified(job, plan, names, accept_input)


def check_names(job: Job, plan: Plan, names: list[Named], *, accept_input: bool) -> None:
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


def verified(job: Job, plan: Plan, names: list[Named] | None, accept: bool) -> Plan:
    """Refuse inputs that have changed. `names` says where the inputs are now."""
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
    console.info(f"Split {total} into {console.count(len(plan.shards), 'shard')} in {job.root}.")
    if plan.has_samples:
        return
    if options.shards and len(plan.shards) < options.shards:
        what = "groups" if options.group_by else "records"
        console.info(f"That is fewer than the {options.shards:,} asked for, as {what} stay whole.")
    if options.shards and len(plan.shards) > options.shards:
        console.info(
            f"That is more than the {options.shards:,} asked for, as each input has its own."
        )
