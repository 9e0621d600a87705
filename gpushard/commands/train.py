"""`train` from end to end: check, find the devices, and run a script or the built-in trainer."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from gpushard.base import Error, UsageError, console, flags
from gpushard.base.flags import Keywords
from gpushard.commands import output_names
from gpushard.job import Job, WorkerSpec
from gpushard.job.dependencies import Dependency
from gpushard.job.leases import hold_lease
from gpushard.runner import run as running
from gpushard.runner.gpus import devices
from gpushard.runner.gpus.devices import DeviceOptions, Placement
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.scheduling.slots import Slot
from gpushard.runner.workers.discovery import command_files
from gpushard.training import builtin, folder, scripts, task_table
from gpushard.training.options import GangOptions, TrainerSettings

_OPEN_PORTS = (
    "these processes listen on the network without authentication, and whoever can reach them can "
    "run code as you. Use a network that you trust."
)


def train_job(command: Sequence[str], keywords: Keywords) -> None:
    """Run the user's training script if `command` is given, and otherwise the built-in trainer."""
    options = flags.build(GangOptions, keywords)
    settings = TrainerSettings.from_keywords(keywords)
    # With --ray, --cpu N asks for N processes on the cluster's CPUs. `run` has no such combination,
    # so `DeviceOptions` would reject it.
    ray_cpus = None
    if keywords.get("ray") is not None:
        ray_cpus = flags.build(DeviceOptions, {"cpu": keywords.get("cpu")}).cpu
        keywords = {**keywords, "cpu": None}
    device_options = flags.build(DeviceOptions, keywords)
    output_names.reject_name_placeholder("-o", settings.training.output)
    job = Job.at(options.job)
    groups = (options, device_options, *settings.groups)
    arguments = ["train", *flags.to_arguments(*groups, include_applied=True)]
    if ray_cpus:
        arguments.append(f"--cpu={ray_cpus}")
    if command:
        recorder = Recorder([*arguments, flags.REST, *command])
        if flag := flags.first_changed(*settings.groups):
            raise UsageError(
                f"{flag.spelled} cannot be used with a script. Give the script's own flags after "
                "--."
            )
        _train_with_script(job, command, options, device_options, ray_cpus, recorder)
    else:
        settings = task_table.with_implied_flags(settings)
        _train_built_in(job, settings, options, device_options, ray_cpus, Recorder(arguments))


def _train_with_script(
    job: Job,
    command: Sequence[str],
    options: GangOptions,
    device_options: DeviceOptions,
    ray_cpus: int | None,
    recorder: Recorder,
) -> None:
    training_dir = folder.training_dir(job)
    has_one_gpu_each = device_options.gpus_per_worker == device_options.workers_per_gpu == 1
    if options.torchrun and (options.parameter_servers or not has_one_gpu_each):
        raise UsageError(
            "--torchrun starts one process for each GPU, so it cannot be used with "
            "--gpus-per-worker, --workers-per-gpu or --parameter-servers."
        )
    scripts.check_program(command, elsewhere=device_options.ray is not None)
    is_local = device_options.ray is None
    script_files = command_files.find(WorkerSpec(os.getcwd()), command, look_up=is_local).files
    with (
        _training_lock(job),
        recorder.saving(job, script_files),
        _slot_per_process(training_dir, device_options, ray_cpus) as slots,
        recorder.computing(slots),
    ):
        if len(slots) + options.parameter_servers > 1:
            console.warn(
                f"if the script uses TensorFlow's or PyTorch's distributed training, {_OPEN_PORTS}"
            )
        scripts.train(training_dir, command, slots, options)


def _train_built_in(
    job: Job,
    settings: TrainerSettings,
    options: GangOptions,
    device_options: DeviceOptions,
    ray_cpus: int | None,
    recorder: Recorder,
) -> None:
    is_local = device_options.ray is None
    if options.parameter_servers or options.torchrun or device_options.gpus_per_worker > 1:
        raise UsageError(
            "--torchrun, --parameter-servers and --gpus-per-worker can be used only with a script."
        )
    if device_options.workers_per_gpu > 1 and is_local:
        raise UsageError("On one host the trainer is one process, so leave out --workers-per-gpu.")
    training_dir = folder.training_dir(job)
    identity = builtin.check(training_dir, settings)
    if is_local:  # before the lock, so that a wrong --gpus leaves no job folder behind
        placements, origin = devices.place_workers(device_options)
    model_files = task_table.kind_of(settings).model_files(settings)
    recorder.note(libraries=builtin.library_versions())
    with (
        _training_lock(job),
        recorder.saving(job, [Dependency.from_paths("the model", model_files)]),
    ):
        training_run = builtin.prepare(training_dir, settings, identity)
        recorder.note(training_run=training_run.root.name)
        train_on = partial(builtin.train, training_dir, training_run, settings)
        if builtin.is_done(training_run, settings):
            console.info("Nothing to train: the job has done all of these steps.")
        elif is_local:
            with _slot_for_all_devices(placements, origin) as slots, recorder.computing(slots):
                train_on(slots, len(placements), options)
        else:
            with (
                _slot_per_process(training_dir, device_options, ray_cpus) as slots,
                recorder.computing(slots),
            ):
                if len(slots) > 1:
                    console.warn(_OPEN_PORTS)
                train_on(slots, 1, options)
        builtin.deliver(training_dir, training_run, settings)


@contextmanager
def _training_lock(job: Job) -> Iterator[None]:
    """Allow one training at a time in a job folder, and record the outcome for `status`."""
    training_dir = folder.training_dir(job)
    job.create()
    training_dir.create()
    training_dir.logs.mkdir(exist_ok=True)
    training_dir.runs.mkdir(exist_ok=True)
    with hold_lease(training_dir.lock("train"), "training"):
        status_before = folder.status(job)
        folder.record_end_state(training_dir, None)
        try:
            yield
        except UsageError as error:
            if status_before:  # a rejected command leaves the job's state as it was
                folder.record_end_state(
                    training_dir, status_before["state"], status_before["cause"]
                )
            else:
                folder.record_end_state(training_dir, "failed", str(error))
            raise
        except Error as error:
            with suppress(OSError):  # on a full disk, the original error is the more useful one
                folder.record_end_state(training_dir, "failed", str(error))
            raise
        folder.record_end_state(training_dir, "done")


@contextmanager
def _slot_per_process(
    training_dir: Job, options: DeviceOptions, ray_cpus: int | None
) -> Iterator[list[Slot]]:
    """Open one slot for each training process, on this host or on a Ray cluster."""
    if options.ray is None:
        with running.local_slots(*devices.place_workers(options)) as slots:
            yield slots
        return
    from gpushard.runner.clusters.ray import cluster

    with (
        cluster.connected(options.ray),
        cluster.slots(
            training_dir, os.getcwd(), options, on_cpus=ray_cpus, all_or_none=True
        ) as slots,
    ):
        yield slots


@contextmanager
def _slot_for_all_devices(placements: list[Placement], origin: str) -> Iterator[list[Slot]]:
    """Open a single slot, for one process that uses all of the devices."""
    visible = ",".join(placement.visible for placement in placements if placement.visible)
    if len(placements) > 1 and "MIG-" in visible:
        raise UsageError("A process can use only one MIG instance. Choose one with --gpus.")
    device_names = ", ".join(placement.device for placement in placements)
    if visible:
        console.info(f"Training on {device_names}, with CUDA_VISIBLE_DEVICES={visible} ({origin}).")
    else:
        console.info(
            f"Training on {console.count(len(placements), 'logical device')} of the CPU ({origin})."
        )
    combined = Placement(device_names if visible else devices.CPU, visible)
    with ExitStack() as stack:
        with console.captured():  # the message above replaces the usual one about workers
            slots = stack.enter_context(running.local_slots([combined], origin))
        yield slots
