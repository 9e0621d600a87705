"""`run` from end to end: sort its flags, refuse what cannot work, then split, compute and merge."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from gpushard import arguments, console, generations, inputs
from gpushard import plan as plans
from gpushard.errors import DamagedError, UsageError
from gpushard.generations import Generation
from gpushard.job import Job
from gpushard.leases import lease_seconds
from gpushard.merger import destination, merging
from gpushard.plan import Plan
from gpushard.runner import devices, identity, running
from gpushard.runner.devices import DeviceOptions
from gpushard.runner.running import RunOptions
from gpushard.spec import WorkerSpec
from gpushard.splitter import planning
from gpushard.splitter.options import SplitOptions, parse_size

Flags = Mapping[str, Any]  # by the names of the API's arguments


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    generation: Generation
    worker: WorkerSpec
    parts: list[identity.Part]


def split_options(flags: Flags) -> SplitOptions:
    arguments.at_least(1, shards=flags["shards"])
    values = {field.name: flags[field.name] for field in fields(SplitOptions)}
    values["group_by"] = arguments.text(values["group_by"])
    if values["shard_size"] is not None:
        values["shard_size"] = parse_size(values["shard_size"])
    return SplitOptions(**values)


def run_options(flags: Flags) -> RunOptions:
    arguments.at_least(0, retries=flags["retries"])
    arguments.seconds(stall_timeout=flags["stall_timeout"])
    lease_seconds()
    scratch = os.path.abspath(flags["scratch"]) if flags["scratch"] else None
    return RunOptions(flags["retries"], flags["stall_timeout"], scratch)


def device_options(flags: Flags) -> DeviceOptions:
    counts = {name: flags[name] for name in ("cpu", "workers_per_gpu", "gpus_per_worker")}
    arguments.at_least(1, **counts)
    return DeviceOptions(arguments.comma_list(flags["gpus"]), **counts)


def run(job: Job, flags: Flags) -> None:
    options = run_options(flags)
    slots, origin = devices.slots(device_options(flags))
    ready = prepare(job, flags, options)
    # Results that turn out to be damaged when merging are computed once more.
    for last_round in (False, True):
        seating = running.local_seats(slots, origin)
        finished = running.run(
            job, ready.plan, ready.generation, ready.worker, ready.parts, options, seating
        )
        if not finished or flags["output"] is None:
            return
        try:
            merging.merge(
                job,
                ready.plan,
                os.fspath(flags["output"]),
                force=flags["force"],
                clean=flags["clean"],
                partial=False,
                generation=ready.generation,
            )
            return
        except DamagedError as error:
            if last_round:
                raise
            console.warn(str(error).rpartition("\n")[0])


def prepare(job: Job, flags: Flags, options: RunOptions | None) -> Prepared:
    """Every check comes before the generation is entered, as that may discard results."""
    if flags["restart"] and flags["keep_results"]:
        raise UsageError("--restart discards the results and --keep-results keeps them. Give one.")
    if flags["output"] is None and (flags["force"] or flags["clean"]):
        raise UsageError("--force and --clean apply to the output, so they need -o.")
    if flags["clean"] and flags["output"] == destination.STDOUT:
        raise UsageError("--clean needs an output in a file, not -o -.")
    names, how = arguments.paths(flags["input"]), split_options(flags)
    plan = None if names else plans.load(job)
    worker = _worker(job, flags)
    who, parts = identity.identify(worker)
    if flags["output"] is not None:
        protected = [entry.path for entry in plan.inputs] if plan else list(names)
        protected += [path for part in parts for path in part.paths]
        destination.check(job, protected, os.fspath(flags["output"]), force=flags["force"])
    if plan is None:
        plan = planning.split(job, names, how, resuming=True, accept_input=flags["accept_input"])
    else:
        planning.check_options(job, plan, how, resuming=True)
        plan = replace(plan, inputs=inputs.verify(job, plan.inputs, accept=flags["accept_input"]))
    if options:
        running.check_scratch(job, plan, worker, options.scratch)
    generation = running.enter(
        job, worker, who, restart=flags["restart"], keep_results=flags["keep_results"]
    )
    return Prepared(plan, generation, worker, parts)


def _worker(job: Job, flags: Flags) -> WorkerSpec:
    arguments.at_least(1, batch_size=flags["batch_size"])
    arguments.at_least(0, output_header=flags["output_header"])
    values = {field.name: flags.get(field.name) for field in fields(WorkerSpec)}
    values["command"] = arguments.command(flags["command"])
    values["model"] = arguments.text(flags["model"])
    values["track"] = arguments.paths(flags["track"])
    given: dict[str, Any] = {
        name: value
        for name, value in values.items()
        if value is not None and value is not False and value != ()
    }
    last = None if given.keys() & {"model", "python", "command"} else generations.latest(job)
    if last is None:
        return WorkerSpec(directory=os.getcwd(), **given)
    worker = generations.last_worker(job, last)
    if "track" in given and os.getcwd() != worker.directory:
        given["track"] = tuple(map(os.path.abspath, given["track"]))
    console.say(f"Using the job's last worker, in {worker.directory}: {worker}")
    return replace(worker, **given)
