"""Find the GPUs that this process was given, and assign them to workers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import Error, UsageError, console, flags
from gpushard.base.flags import Options, Value, flag
from gpushard.runner import batch_systems
from gpushard.runner.gpus import nvml, visibility
from gpushard.runner.gpus.nvml import Driver, NvmlGpu
from gpushard.runner.gpus.visibility import ENTRY, VISIBLE

#: The device name of a worker that has no GPU.
CPU = "CPU"
MAX_WORKERS = 1024
#: NVIDIA's Multi-Process Service, which holds a GPU on behalf of the workers that share it.
_MPS_PROGRAM = "nvidia-cuda-mps"


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG instance of a GPU, that is available to this process."""

    number: int  # The number that --gpus uses. The MIG instances of a GPU share its number.
    label: str  # The name in messages.
    entry: str  # The value for a worker's CUDA_VISIBLE_DEVICES.
    card: NvmlGpu | None = None  # What NVML says about the GPU, if NVML can identify it.

    @property
    def fault(self) -> str | None:
        """The reason why the GPU cannot be used, if any is known."""
        return self.card.fault if self.card else None


@dataclass(frozen=True)
class AvailableGpus:
    """The GPUs that this process was given."""

    gpus: tuple[Gpu, ...]
    origin: str  # A phrase for messages that says where the list came from.
    driver: Driver
    variable: str | None = None  # The environment variable that lists the GPUs, if any does.

    @property
    def known(self) -> bool:
        """Whether the list can be trusted. False if there is neither a variable nor a driver."""
        return bool(self.variable) or not self.driver.absent


@dataclass(frozen=True)
class Placement:
    """The device of one worker."""

    device: str  # The name in messages. Workers on the same device are retired together.
    visible: str  # The value of the worker's CUDA_VISIBLE_DEVICES.


@dataclass(frozen=True)
class DeviceOptions(Options):
    """The options that choose the devices, and the number of workers on each."""

    heading = "Devices"
    gpus: str | None = flag(
        flags.LIST,
        "GPUs to use, such as 0,1, numbered within the available GPUs. The default is all.",
        submit="not offered",
    )
    cpu: int | None = flag(flags.number(1), "Run N workers with no GPU.")
    workers_per_gpu: int = flag(
        flags.number(1), "Number of workers that share each GPU.", default=1
    )
    gpus_per_worker: int = flag(
        flags.number(1), "Number of GPUs for each worker, if a worker uses several.", default=1
    )
    ray: str | None = flag(
        Value("ADDRESS", choices=("auto",)),
        "Use every GPU of the Ray cluster at this address: auto, or HOST:PORT.",
        submit="not offered",
    )

    def __post_init__(self) -> None:
        if self.ray is not None and (self.gpus or self.cpu):
            raise UsageError("--ray uses every GPU of the cluster, so leave out --gpus and --cpu.")
        has_gpu_flags = (
            self.gpus is not None or self.workers_per_gpu != 1 or self.gpus_per_worker != 1
        )
        if self.cpu and has_gpu_flags:
            raise UsageError(
                "--cpu N runs N workers with no GPU, so it cannot be given with --gpus, "
                "--workers-per-gpu or --gpus-per-worker."
            )
        if max(self.cpu or 0, self.workers_per_gpu) > MAX_WORKERS:
            raise UsageError(f"--cpu and --workers-per-gpu are limited to {MAX_WORKERS:,}.")


def available_gpus() -> AvailableGpus:
    """Return the GPUs that an inherited variable lists, or else all that the driver reports."""
    driver = nvml.query_driver()
    if variable := visibility.inherited_variable(has_nvidia=bool(driver.cards)):
        gpus = tuple(
            Gpu(number, label=entry, entry=entry, card=nvml.find(driver.cards, entry))
            for number, entry in enumerate(visibility.parse_entries(variable))
        )
        origin = f"the inherited {variable}={os.environ[variable]}"
        return AvailableGpus(gpus, origin, driver, variable)
    gpus = tuple(Gpu(card.number, _label(card), card.uuid, card) for card in driver.cards)
    origin = driver.absent or "the NVIDIA driver, numbered as by nvidia-smi"
    return AvailableGpus(gpus, origin, driver)


def _label(card: NvmlGpu) -> str:
    return str(card.number) if card.instance is None else f"{card.number} MIG {card.instance}"


def select(available: AvailableGpus, requested: str | None) -> list[Gpu]:
    """Return the GPUs that --gpus selects. `requested` is the value of that flag.

    The numbers in --gpus always count within the GPUs that this process was given.
    """
    given_no_gpus = bool(available.variable) and not available.gpus
    if available.driver.fault and not given_no_gpus:
        raise Error(f"{available.driver.fault} To run without a GPU, use --cpu N.")
    scheduler = batch_systems.enclosing_scheduler()
    if scheduler and requested is None and not available.variable:
        raise UsageError(
            f"This is a {scheduler} job with no {VISIBLE}, so the node's GPUs may be someone "
            "else's. Ask the scheduler for a GPU, name your GPUs with --gpus, or use --cpu N."
        )
    if requested == "all" and not available.gpus:
        raise UsageError(
            f"--gpus all: there are no GPUs (source: {available.origin}). Use --cpu N."
        )
    if requested is None or requested == "all":
        return _permitted_gpus(available.gpus)
    names = [name.strip() for name in requested.split(",")]
    if not all(map(ENTRY.fullmatch, names)):
        raise UsageError(
            f"--gpus takes a list such as 0,1, or all, not {requested!r}. To run without a GPU, "
            "use --cpu N."
        )
    selected = [gpu for name in names for gpu in _find(available, name)]
    if len(set(selected)) < len(selected):
        raise UsageError(
            f"--gpus {requested} names a GPU twice. To share a GPU, use --workers-per-gpu."
        )
    if not available.known:
        console.warn(
            f"there is {available.origin}, so --gpus {requested} is used without being checked."
        )
    return selected


def _permitted_gpus(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that this process has permission for, and warn about the others.

    If no GPU is permitted, return all of the GPUs, so that the caller can report their faults.
    """
    permitted = [gpu for gpu in gpus if not (gpu.card and gpu.card.withheld)]
    if not permitted:
        return list(gpus)
    for gpu in gpus:
        if gpu not in permitted:
            console.warn(f"GPU {gpu.label} is left out, because {gpu.fault}.")
    return permitted


def select_usable(available: AvailableGpus, requested: str | None) -> list[Gpu]:
    """Select the GPUs for a run. Raise if any has a fault, and warn about anything suspicious."""
    selected = select(available, requested)
    if broken := [gpu for gpu in selected if gpu.fault]:
        faults = " ".join(f"GPU {gpu.label} cannot be used: {gpu.fault}." for gpu in broken)
        working = ",".join(dict.fromkeys(str(gpu.number) for gpu in selected if not gpu.fault))
        if working:
            message = f"{faults} To run without it, use --gpus {working}."
        else:
            message = f"{faults} To run without a GPU, use --cpu N."
        raise UsageError(message) if requested else Error(message)
    if selected:
        warnings = [_gpu_warning(gpu, available.driver.cards) for gpu in selected]
    else:
        warnings = [_no_gpu_warning(available)]
    for warning in warnings:
        if warning:
            console.warn(warning)
    return selected


def _find(available: AvailableGpus, name: str) -> list[Gpu]:
    """Return the GPUs that one item of --gpus names.

    The item is either the start of one GPU's UUID, or a number. A number selects all MIG instances
    of that GPU.
    """
    if not available.known:
        return [Gpu(0, label=name, entry=name)]
    if name.isdigit():
        matches = [gpu for gpu in available.gpus if gpu.number == int(name)]
        if matches:
            return matches
    else:
        matches = [gpu for gpu in available.gpus if gpu.entry.startswith(name)]
        if len(matches) == 1:
            return matches
    if not available.gpus:
        raise UsageError(
            f"--gpus {name}: there is no GPU (source: {available.origin}). Use --cpu N."
        )
    choices = ", ".join(f"{gpu.number} for {gpu.entry}" for gpu in available.gpus if gpu.entry)
    raise UsageError(
        f"--gpus counts within the GPUs that this process was given, and {name} is not one of "
        f"them. The list of GPUs comes from {available.origin}. The choices are {choices}."
    )


def _no_gpu_warning(available: AvailableGpus) -> str | None:
    """Return a warning for a run without a GPU, if the user probably expected to have a GPU."""
    consequence = "so the run is on the CPU. If that is intended, use --cpu N."
    if scheduler := batch_systems.enclosing_scheduler():
        return f"this {scheduler} job was given no GPU ({available.origin}), {consequence}"
    if available.variable and os.environ[available.variable].strip() not in ("", "-1"):
        return f"{available.origin} names no GPU, {consequence}"
    if available.driver.doubt and not available.variable:
        return f"{available.driver.doubt}, {consequence}"
    return None


def _gpu_warning(gpu: Gpu, cards: Sequence[NvmlGpu]) -> str | None:
    """Return a warning if the driver does not have the GPU, or if the GPU is already in use."""
    if gpu.card is None:
        if cards and gpu.entry.isdigit() and int(gpu.entry) >= len(cards):
            return f"there is no GPU {gpu.entry}: the driver reports only {len(cards)}."
        return None
    users = []
    for pid, memory in gpu.card.holders:
        if not _program_name(pid).startswith(_MPS_PROGRAM):
            memory_note = f" with {console.size(memory)}" if memory else ""
            users.append(f"process {pid}{memory_note}")
    if not users:
        return None
    return f"GPU {gpu.label} is already in use, by {', '.join(users)}. Use --gpus to avoid it."


def _program_name(pid: int) -> str:
    """Return the name of a process's program, or an empty string if that cannot be read."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace")
    return ""


def place_workers(options: DeviceOptions) -> tuple[list[Placement], str]:
    """Return a placement for each worker, and a phrase that says how the devices were found."""
    if options.cpu:
        return [Placement(CPU, "")] * options.cpu, "--cpu"
    available = available_gpus()
    gpus = select_usable(available, options.gpus)
    if not gpus:
        return [Placement(CPU, "")], f"no GPU was found: {available.origin}"
    group_size = options.gpus_per_worker
    if len(gpus) % group_size:
        raise UsageError(
            f"--gpus-per-worker {group_size} does not divide {console.count(len(gpus), 'GPU')}. "
            f"Use --gpus to select a multiple of {group_size} GPUs."
        )
    if group_size > 1 and any(gpu.entry.startswith("MIG-") for gpu in gpus):
        raise UsageError("A process can use only one MIG instance, so leave out --gpus-per-worker.")
    group_placements = []
    for start in range(0, len(gpus), group_size):
        group = gpus[start : start + group_size]
        labels = ",".join(gpu.label for gpu in group)
        entries = ",".join(gpu.entry for gpu in group)
        group_placements.append(Placement(f"GPU {labels}", entries))
    origin = available.origin if available.known else "--gpus"
    return group_placements * options.workers_per_gpu, f"from {origin}"
