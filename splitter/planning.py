"""`split`: make the job's plan, or confirm that the one it has is the one asked for."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpushard import console, inputs, storage
from gpushard import plan as plans
from gpushard.errors import InputError, UsageError
from gpushard.job import Job
from gpushard.leases import taking_turns
from gpushard.plan import Plan
from gpushard.splitter import kinds
from gpushard.splitter.options import SplitOptions


def split(
    job: Job,
    names: Sequence[str],
    options: SplitOptions,
    *,
    resuming: bool = False,
    accept_input: bool = False,
) -> Plan:
    """With `resuming`, as for `run -i`, flags that are left out need not match the plan's."""
    paths = locate(names)
    if not job.plan.exists():
        job.create()
        with taking_turns(job.lock("split"), "splitting"):
            if not job.plan.exists():
                storage.sweep(job.root)
                plan = kinds.make_plan(job, paths, options)
                inputs.verify(job, plan.inputs)  # not still being written
                if plans.save(job, plan):
                    _announce(job, plan, options)
                    return plan
    plan = _confirm(job, paths, options, resuming, accept_input)
    if not resuming:
        console.say(
            f"{job.root} already has this plan: {console.count(len(plan.shards), 'shard')}."
        )
    return plan


def locate(names: Sequence[str]) -> list[Path]:
    if not names:
        raise UsageError("Name an input to split.")
    paths = [_existing(name) for name in names]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise UsageError("An input is named twice, which would repeat its records.")
    return paths


def _existing(name: str) -> Path:
    path = Path(name).absolute()
    if not path.exists():
        raise InputError(f"The input {name} does not exist.")
    if not path.is_file():
        raise InputError(f"The input {name} is not a regular file.")
    if not os.access(path, os.R_OK):
        raise InputError(f"The input {name} cannot be read. Check its permissions.")
    return path


def _confirm(
    job: Job, paths: list[Path], options: SplitOptions, resuming: bool, accept_input: bool
) -> Plan:
    plan = plans.load(job)
    same_files = [os.path.realpath(path) for path in paths] == [
        os.path.realpath(entry.path) for entry in plan.inputs
    ]
    if not same_files and not (accept_input and len(paths) == len(plan.inputs)):
        planned = ", ".join(entry.path for entry in plan.inputs[:3])
        raise UsageError(
            f"{job.root} already holds a job for {planned}. Name a new folder with --job; or, if "
            "this is the same data moved or copied, use `run -i` with --accept-input."
        )
    check_options(job, plan, options, resuming=resuming)
    known = [replace(entry, path=str(path)) for entry, path in zip(plan.inputs, paths, strict=True)]
    return replace(plan, inputs=inputs.verify(job, known, accept=accept_input))


def check_options(job: Job, plan: Plan, options: SplitOptions, *, resuming: bool) -> None:
    given = options.given()
    for name in sorted(given if resuming else given.keys() | plan.options.keys()):
        if given.get(name) != plan.options.get(name):
            raise UsageError(
                f"{job.root} already holds a different split: --{name.replace('_', '-')} was "
                f"{plan.options.get(name, 'not given')}. Name a new folder with --job."
            )


def _announce(job: Job, plan: Plan, options: SplitOptions) -> None:
    total = console.size(sum(entry.size for entry in plan.inputs))
    console.say(f"Split {total} into {console.count(len(plan.shards), 'shard')} in {job.root}.")
    if options.shards and len(plan.shards) < options.shards:
        what = "groups" if options.group_by else "records"
        console.say(f"That is fewer than the {options.shards:,} asked for, as {what} stay whole.")
