"""`train` from end to end: check, find the devices, and run a script or the built-in trainer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from gpushard.base import Error, UsageError, console, flags
from gpushard.commands import output_names
from gpushard.job import Job
from gpushard.job.leases import taking_turns
from gpushard.runner import run as running
from gpushard.runner.gpus import devices
from gpushard.runner.gpus.devices import DeviceOptions, Placement
from gpushard.runner.scheduling.slots import Slot
from gpushard.training import builtin, folder, scripts
from gpushard.training.options import GangOptions, TrainerSettings

_OPEN_PORTS = (
    "these processes listen on the network without authentication, and whoever can reach them can "
    "run code as you. Use a network that you trust."
)


def train(command: Sequence[str], keywords: Mapping[str, Any]) -> None:
    options, recipe = flags.build(GangOptions, keywords), TrainerSettings.of(keywords)
    on_ray_cpus = None
    if keywords.get("ray") is not None:
        on_ray_cpus = flags.build(DeviceOptions, {"cpu": keywords.get("cpu")}).cpu
    wanted = flags.build(DeviceOptions, {**keywords, "cpu": None} if on_ray_cpus else keywords)
    output_names.refuse_name("-o", recipe.training.output)
    job = Job.at(options.job)
    home = folder.training_dir(job)
    if command:
        if stray := next(flags.changed(*recipe.groups), None):
            raise UsageError(
                f"{stray[0].spelled} is not for a script. Give its own flags after --."
            )
        scripts.check(command, elsewhere=wanted.ray is not None)
        with _turn(job, home), _slots(home, wanted, on_ray_cpus) as slots:
            if len(slots) + options.parameter_servers > 1:
                console.warn(f"if they use TensorFlow's or PyTorch's means to talk, {_OPEN_PORTS}")
            scripts.train(home, command, slots, options)
        return
    if options.parameter_servers or wanted.gpus_per_worker > 1:
        raise UsageError("--parameter-servers and --gpus-per-worker are for a script.")
    if wanted.workers_per_gpu > 1 and wanted.ray is None:
        raise UsageError("On one host the trainer is one process, so leave out --workers-per-gpu.")
    identity = builtin.check(home, recipe)
    placements = devices.placements(wanted) if wanted.ray is None else None
    with _turn(job, home):
        training_run = builtin.prepare(home, recipe, identity)
        if builtin.is_done(training_run, recipe):
            console.info("Nothing to train: the job has done all of these steps.")
        elif placements:
            with _one_seat(*placements) as slots:
                builtin.train(
                    home, training_run, recipe, slots, len(placements[0]), options.retries
                )
        else:
            with _slots(home, wanted, on_ray_cpus) as slots:
                if len(slots) > 1:
                    console.warn(_OPEN_PORTS)
                builtin.train(home, training_run, recipe, slots, 1, options.retries)
        builtin.deliver(home, training_run, recipe)


@contextmanager
def _turn(job: Job, home: Job) -> Iterator[None]:
    """One training at a time, whose end is noted for `status`."""
    for one in (job, home):
        one.create()
    for path in (home.logs, home.runs):
        path.mkdir(exist_ok=True)
    with taking_turns(home.lock("train"), "training"):
        before = folder.status(job)
        folder.note_end(home, None)
        try:
            yield
        except UsageError as error:  # a command that is refused leaves the job as it was
            folder.note_end(
                home, *(before["state"], before["cause"]) if before else ("failed", str(error))
            )
            raise
        except Error as error:
            with suppress(OSError):  # on a full disk, the first error says more
                folder.note_end(home, "failed", str(error))
            raise
        folder.note_end(home, "done")


@contextmanager
def _slots(home: Job, wanted: DeviceOptions, on_ray_cpus: int | None) -> Iterator[list[Slot]]:
    """One for each process."""
    if wanted.ray is None:
        with running.local_slots(*devices.placements(wanted)) as slots:
            yield slots
        return
    from gpushard.runner.clusters.ray import cluster

    with (
        cluster.connected(wanted.ray),
        cluster.slots(home, os.getcwd(), wanted, on_cpus=on_ray_cpus, all_or_none=True) as slots,
    ):
        yield slots


@contextmanager
def _one_seat(placements: list[Placement], origin: str) -> Iterator[list[Slot]]:
    """For one process that drives all of the devices."""
    visible = ",".join(placement.visible for placement in placements if placement.visible)
    if len(placements) > 1 and "MIG-" in visible:
        raise UsageError("A process can use only one MIG instance. Choose one with --gpus.")
    named = ", ".join(placement.device for placement in placements)
    if visible:
        console.info(f"Training on {named}, with CUDA_VISIBLE_DEVICES={visible} ({origin}).")
    else:
        console.info(
            f"Training on {console.count(len(placements), 'logical device')} of the CPU ({origin})."
        )
    whole = Placement(named if visible else devices.CPU, visible)
    with ExitStack() as stack:
        with console.captured():
            slots = stack.enter_context(running.local_slots([whole], origin))
        yield slots
