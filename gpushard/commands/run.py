"""`run` from end to end: sort its flags, refuse what cannot work, then split, compute and merge."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from gpushard.base import console
from gpushard.base.errors import DamagedError, UsageError
from gpushard.commands import options as arguments
from gpushard.job import generations, inputs
from gpushard.job import plan as plans
from gpushard.job.generations import Generation, Identity
from gpushard.job.leases import lease_seconds
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.job.worker_spec import WorkerSpec
from gpushard.merger import destination, merging
from gpushard.merger.options import MergeOptions, merge_options
from gpushard.runner import devices, identity
from gpushard.runner import run as running
from gpushard.runner.clusters import environment
from gpushard.runner.devices import DeviceOptions
from gpushard.runner.identity import WorkerFile
from gpushard.runner.run import RunOptions
from gpushard.splitter import planning
from gpushard.splitter.input_names import locate
from gpushard.splitter.options import SplitOptions, parse_lengths, parse_size

Flags = Mapping[str, Any]  # by the names of the API's arguments


@dataclass(frozen=True)
class Checked:
    worker: WorkerSpec
    identity: Identity
    files: list[WorkerFile]


def split_options(flags: Flags) -> SplitOptions:
    arguments.at_least(1, shards=flags["shards"])
    values: dict[str, Any] = {field.name: flags.get(field.name) for field in fields(SplitOptions)}
    values |= {name: arguments.paths(flags[name]) or None for name in ("dataset", "glob")}
    for name, least in (("tile", 1), ("halo", 0), ("align", 1)):
        values[name] = parse_lengths(name, arguments.comma_list(flags[name]), least)
    values["exclude"] = arguments.paths(flags.get("output"))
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
    return DeviceOptions(arguments.comma_list(flags.get("gpus")), **counts)


def run(job: Job, flags: Flags) -> None:
    """Every check comes before the generation is entered, as that may discard results."""
    options, wanted = run_options(flags), device_options(flags)
    checked = check(job, flags)
    with ExitStack() as stack:
        if flags["ray"] is None:
            seating = partial(running.local_seats, *devices.slots(wanted))
        elif wanted.gpus or wanted.cpu:
            raise UsageError("--ray uses every GPU of the cluster, so leave out --gpus and --cpu.")
        else:
            from gpushard.runner.clusters.ray import cluster as ray_cluster

            stack.enter_context(ray_cluster.connected(flags["ray"]))
            seating = partial(ray_cluster.seats, job, checked.worker.directory, wanted)
        plan = planned(job, flags)
        if flags["ray"] is None:
            running.check_scratch(job, plan, checked.worker, options.scratch)
        generation = enter(job, flags, checked)
        # Results that turn out to be damaged when merging are computed once more.
        for last_round in (False, True):
            finished = running.run(
                job, plan, generation, checked.worker, checked.files, options, seating()
            )
            inputs.verify(
                job, [entry for entry in plan.inputs if entry.kind == inputs.ARRAY_FOLDER]
            )
            try:
                if finished and flags["output"] is not None:
                    merging.merge(
                        job, plan, os.fspath(flags["output"]), merge_options(flags), generation
                    )
                return
            except DamagedError as error:
                if last_round:
                    raise
                console.warn(str(error).rpartition("\n")[0])


def check(job: Job, flags: Flags, *, elsewhere: bool = False) -> Checked:
    """Refuse what can be refused without changing anything."""
    if flags["restart"] and flags["keep_results"]:
        raise UsageError("--restart discards the results and --keep-results keeps them. Give one.")
    merging_options = merge_options(flags)
    if flags["output"] is None and merging_options != MergeOptions():
        raise UsageError(
            "--force, --clean, --blend, --labels and --preview are for merging, so they need -o."
        )
    split_options(flags)
    names = arguments.paths(flags["input"])
    plan = plans.load(job) if job.plan.exists() or not names else None
    protected = [*map(str, locate(names))] if names else plan.paths if plan else []
    worker = _worker(job, flags)
    who, files = identity.identify(worker, elsewhere=elsewhere)
    if flags["output"] is not None:
        protected += [path for file in files for path in file.paths]
        output = os.fspath(flags["output"])
        tiled = plan.kind == "tiles" if plan else flags["tile"] is not None
        folder = merging.check(
            job, protected, output, merging_options, tiled=tiled, gathers=worker.gathers
        )
        destination.check(job, protected, output, force=flags["force"], folder=folder)
    return Checked(worker, who, files)


def planned(job: Job, flags: Flags) -> Plan:
    how, accept = split_options(flags), flags["accept_input"]
    if names := arguments.paths(flags["input"]):
        return planning.split(job, names, how, resuming=True, accept_input=accept)
    plan = plans.load(job)
    planning.check_options(job, plan, how, resuming=True)
    return replace(plan, inputs=inputs.verify(job, plan.inputs, accept=accept))


def enter(job: Job, flags: Flags, checked: Checked) -> Generation:
    task = environment.array_task()
    return generations.enter(
        job,
        checked.worker,
        checked.identity,
        restart=flags["restart"],
        keep_results=flags["keep_results"],
        opened_by=task.array if task else None,
    )


def _worker(job: Job, flags: Flags) -> WorkerSpec:
    arguments.at_least(
        1, **{name: flags[name] for name in ("batch_size", "kmer_len", "cent_signals_len")}
    )
    arguments.at_least(0, output_header=flags["output_header"], mod_loc=flags["mod_loc"])
    values = {field.name: flags.get(field.name) for field in fields(WorkerSpec)}
    values["command"] = arguments.command(flags["command"])
    values |= {name: arguments.text(flags[name]) for name in ("model", "reference", "positions")}
    values |= {
        name: arguments.comma_list(flags[name]) for name in ("columns", "keep_columns", "motifs")
    }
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
    if os.getcwd() != worker.directory:
        given |= {
            name: os.path.abspath(given[name]) for name in given.keys() & {"reference", "positions"}
        }
        given |= {"track": tuple(map(os.path.abspath, given["track"]))} if "track" in given else {}
    console.say(f"Using the job's last worker, in {worker.directory}: {worker}")
    return replace(worker, **given)
