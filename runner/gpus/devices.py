"""Which GPUs this process was given, and which of them each worker gets."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import Error, UsageError, console, flags
from gpushard.base.flags import Options, Value, flag
from gpushard.runner import batch_systems
from gpushard.runner.gpus import nvml, visibility
from gpushard.runner.gpus.nvml import Card, Driver
from gpushard.runner.gpus.visibility import ENTRY, VISIBLE

CPU = "CPU"
MAX_WORKERS = 1024
_SHARING_SERVER = "nvidia-cuda-mps"  # it holds a GPU on behalf of the workers


@dataclass(frozen=True)
class Gpu:
    number: int  # what --gpus counts. A card's MIG instances share one.
    label: str  # what the user knows it by
    entry: str  # what goes into a worker's variable
    card: Card | None = None  # where NVML knows it

    @property
    def fault(self) -> str | None:
        return self.card.fault if self.card else None


@dataclass(frozen=True)
class AvailableGpus:
    gpus: tuple[Gpu, ...]
    origin: str
    driver: Driver
    variable: str | None = None  # that they were inherited through

    @property
    def known(self) -> bool:
        """False if there was nobody to ask."""
        return bool(self.variable) or not self.driver.absent


@dataclass(frozen=True)
class Placement:
    """The place of one worker. Slots with the same `device` stand or fall together."""

    device: str
    visible: str


@dataclass(frozen=True)
class DeviceOptions(Options):
    heading = "Devices"
    gpus: str | None = flag(
        flags.LIST,
        "Such as 0,1, counted within those on offer; by default all.",
        submit="not offered",
    )
    cpu: int | None = flag(flags.number(1), "Run N workers with no GPU.")
    workers_per_gpu: int = flag(flags.number(1), "Workers that share each GPU.", default=1)
    gpus_per_worker: int = flag(
        flags.number(1), "GPUs for each worker, if it drives several.", default=1
    )
    ray: str | None = flag(
        Value("ADDRESS"),
        "Use every GPU of a Ray cluster: auto, or HOST:PORT.",
        submit="not offered",
    )

    def __post_init__(self) -> None:
        if self.ray is not None and (self.gpus or self.cpu):
            raise UsageError("--ray uses every GPU of the cluster, so leave out --gpus and --cpu.")
        if self.cpu and (self.gpus, self.workers_per_gpu, self.gpus_per_worker) != (None, 1, 1):
            raise UsageError(
                "--cpu N runs N workers with no GPU, so it cannot be given with --gpus, "
                "--workers-per-gpu or --gpus-per-worker."
            )
        if max(self.cpu or 0, self.workers_per_gpu) > MAX_WORKERS:
            raise UsageError(f"--cpu and --workers-per-gpu are limited to {MAX_WORKERS:,}.")


def available_gpus() -> AvailableGpus:
    driver = nvml.ask()
    if name := visibility.inherited(nvidia=bool(driver.cards)):
        gpus = tuple(
            Gpu(number, entry, entry, nvml.find(driver.cards, entry))
            for number, entry in enumerate(visibility.entries(name))
        )
        return AvailableGpus(gpus, f"the inherited {name}={os.environ[name]}", driver, name)
    gpus = tuple(Gpu(card.number, _label(card), card.uuid, card) for card in driver.cards)
    return AvailableGpus(
        gpus, driver.absent or "the NVIDIA driver, numbered as by nvidia-smi", driver
    )


def _label(card: Card) -> str:
    return str(card.number) if card.instance is None else f"{card.number} MIG {card.instance}"


def select(offered: AvailableGpus, wanted: str | None) -> list[Gpu]:
    """The one rule: `--gpus` counts within the GPUs that this process was given."""
    if offered.driver.fault and (offered.gpus or not offered.variable):
        raise Error(f"{offered.driver.fault} To run without a GPU, use --cpu N.")
    if wanted is None and not offered.variable and (scheduler := batch_systems.enclosing()):
        raise UsageError(
            f"This is a {scheduler} job with no {VISIBLE}, so the node's GPUs may be someone "
            "else's. Ask the scheduler for a GPU, name yours with --gpus, or use --cpu N."
        )
    if wanted is None or wanted == "all":
        if wanted and not offered.gpus:
            raise UsageError(f"--gpus all: there are none, by {offered.origin}. Use --cpu N.")
        ours = [gpu for gpu in offered.gpus if not (gpu.card and gpu.card.withheld)]
        for gpu in offered.gpus if ours else ():
            if gpu not in ours:
                console.warn(f"GPU {gpu.label} is left out, as {gpu.fault}.")
        return ours or list(offered.gpus)
    words = [word.strip() for word in wanted.split(",")]
    if not all(map(ENTRY.fullmatch, words)):
        raise UsageError(
            f"--gpus takes a list such as 0,1, or all, not {wanted!r}. For no GPU, use --cpu N."
        )
    chosen = [gpu for word in words for gpu in _find(offered, word)]
    if len(set(chosen)) < len(chosen):
        raise UsageError(f"--gpus {wanted} names a GPU twice. To share one, use --workers-per-gpu.")
    if not offered.known:
        console.warn(f"there is {offered.origin}, so --gpus {wanted} is passed on unchecked.")
    return chosen


def usable(offered: AvailableGpus, wanted: str | None) -> list[Gpu]:
    """The GPUs for a run. One that does not work is an error, and what is in doubt a warning."""
    chosen = select(offered, wanted)
    if broken := [gpu for gpu in chosen if gpu.fault]:
        rest = ",".join(dict.fromkeys(str(gpu.number) for gpu in chosen if not gpu.fault))
        said = " ".join(f"GPU {gpu.label} cannot be used: {gpu.fault}." for gpu in broken)
        way = f"it, use --gpus {rest}" if rest else "a GPU, use --cpu N"
        raise (UsageError if wanted else Error)(f"{said} To run without {way}.")
    for doubt in _doubts(offered, chosen):
        console.warn(doubt)
    return chosen


def _find(offered: AvailableGpus, word: str) -> list[Gpu]:
    if not offered.known:
        return [Gpu(0, word, word)]
    if word.isdigit():
        found = [gpu for gpu in offered.gpus if gpu.number == int(word)]
    else:
        found = [gpu for gpu in offered.gpus if gpu.entry.startswith(word)]
    if len(found) == 1 or (found and word.isdigit()):
        return found
    if not offered.gpus:
        raise UsageError(f"--gpus {word}: there is no GPU, by {offered.origin}. Use --cpu N.")
    choices = ", ".join(f"{gpu.number} for {gpu.entry}" for gpu in offered.gpus if gpu.entry)
    raise UsageError(
        f"--gpus counts within the GPUs that this process was given, by {offered.origin}, "
        f"and {word} is not one of them. The choices are {choices}."
    )


def _doubts(offered: AvailableGpus, chosen: Sequence[Gpu]) -> list[str]:
    on_cpu = "so the run is on the CPU. If that is meant, say --cpu N."
    if chosen:
        return [doubt for gpu in chosen if (doubt := _doubt(gpu, offered.driver.cards))]
    if scheduler := batch_systems.enclosing():
        return [f"this {scheduler} job was given no GPU, by {offered.origin}, {on_cpu}"]
    if offered.variable and os.environ[offered.variable].strip() not in ("", "-1"):
        return [f"{offered.origin} names no GPU, {on_cpu}"]
    if offered.driver.doubt and not offered.variable:
        return [f"{offered.driver.doubt}, {on_cpu}"]
    return []


def _doubt(gpu: Gpu, cards: Sequence[Card]) -> str | None:
    if gpu.card is None:
        beyond = gpu.entry.isdigit() and 0 < len(cards) <= int(gpu.entry)
        return f"there is no GPU {gpu.entry}: the driver has {len(cards)}." if beyond else None
    holders = [
        f"process {pid}" + (f" with {console.size(memory)}" if memory else "")
        for pid, memory in gpu.card.holders
        if not _program(pid).startswith(_SHARING_SERVER)
    ]
    if not holders:
        return None
    return f"GPU {gpu.label} is already in use, by {', '.join(holders)}. Choose with --gpus."


def _program(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace")
    return ""


def placements(options: DeviceOptions) -> tuple[list[Placement], str]:
    """A placement for each worker, and where the devices came from."""
    if options.cpu:
        return [Placement(CPU, "")] * options.cpu, "--cpu"
    offered = available_gpus()
    gpus = usable(offered, options.gpus)
    if not gpus:
        return [Placement(CPU, "")], f"no GPU was found: {offered.origin}"
    size = options.gpus_per_worker
    if len(gpus) % size:
        raise UsageError(
            f"--gpus-per-worker {size} does not divide {console.count(len(gpus), 'GPU')}. "
            "Choose a multiple with --gpus."
        )
    if size > 1 and any(gpu.entry.startswith("MIG-") for gpu in gpus):
        raise UsageError("A process can use only one MIG instance, so leave out --gpus-per-worker.")
    groups = [gpus[start : start + size] for start in range(0, len(gpus), size)]
    found = [
        Placement(
            "GPU " + ",".join(gpu.label for gpu in group), ",".join(gpu.entry for gpu in group)
        )
        for group in groups
    ]
    return found * options.workers_per_gpu, f"from {offered.origin if offered.known else '--gpus'}"
