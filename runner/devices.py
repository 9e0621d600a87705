"""Which GPUs this process was given, and which of them each worker gets."""

import os
import re
from dataclasses import dataclass

from gpushard.base import UsageError, console, flags
from gpushard.base.flags import Options, Value, flag
from gpushard.runner.clusters import environment

VISIBLE = "CUDA_VISIBLE_DEVICES"
CPU = "CPU"
MAX_WORKERS = 1024
_ENTRY = re.compile(r"\d+|(?:GPU|MIG)-\S+")
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


@dataclass(frozen=True)
class Gpu:
    label: str  # what the user knows it by
    entry: str  # what goes into a worker's variable
    description: str = ""


@dataclass(frozen=True)
class Offer:
    gpus: tuple[Gpu, ...]
    origin: str
    inherited: bool = False
    known: bool = True  # False if there was nobody to ask


@dataclass(frozen=True)
class Slot:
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


def offer() -> Offer:
    value = os.environ.get(VISIBLE)
    if value is None:
        return _ask_driver()
    entries = []
    for entry in value.split(","):
        if not _ENTRY.fullmatch(entry.strip()):
            break  # as CUDA does, for example at -1
        entries.append(entry.strip())
    if len(set(entries)) < len(entries):
        raise UsageError(
            f"{VISIBLE}={value} names a GPU twice, for which CUDA hides them all. "
            "To share a GPU, use --workers-per-gpu."
        )
    gpus = tuple(Gpu(entry, entry) for entry in entries)
    return Offer(gpus, f"the inherited {VISIBLE}={value}", inherited=True)


def _ask_driver() -> Offer:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Offer((), f"no NVIDIA driver ({error})", known=False)
    try:
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
            except pynvml.NVMLError as error:
                uuid, name = "", f"unusable: {error}"  # it keeps its number, as in nvidia-smi
            gpus.append(Gpu(str(index), uuid, name))
        return Offer(tuple(gpus), "the NVIDIA driver, numbered as by nvidia-smi")
    finally:
        pynvml.nvmlShutdown()


def select(offered: Offer, wanted: str | None) -> list[Gpu]:
    """The one rule: `--gpus` counts within the GPUs that this process was given."""
    if wanted is None and not offered.inherited and (scheduler := environment.enclosing()):
        raise UsageError(
            f"This is a {scheduler} job with no {VISIBLE}, so the node's GPUs may be someone "
            "else's. Ask the scheduler for a GPU, name yours with --gpus, or use --cpu N."
        )
    if wanted is None or wanted == "all":
        chosen = [gpu for gpu in offered.gpus if gpu.entry]
        if wanted and not chosen:
            raise UsageError(f"--gpus all: there are none, by {offered.origin}. Use --cpu N.")
        return chosen
    words = [word.strip() for word in wanted.split(",")]
    if not all(map(_ENTRY.fullmatch, words)):
        raise UsageError(
            f"--gpus takes a list such as 0,1, or all, not {wanted!r}. For no GPU, use --cpu N."
        )
    chosen = [_find(offered, word) if offered.known else Gpu(word, word) for word in words]
    if len(set(chosen)) < len(chosen):
        raise UsageError(f"--gpus {wanted} names a GPU twice. To share one, use --workers-per-gpu.")
    if not offered.known:
        console.warn(f"there is {offered.origin}, so --gpus {wanted} is passed on unchecked.")
    return chosen


def _find(offered: Offer, word: str) -> Gpu:
    if word.isdigit():
        found = list(offered.gpus[int(word) : int(word) + 1])
    else:
        found = [gpu for gpu in offered.gpus if gpu.entry.startswith(word)]
    if len(found) == 1 and found[0].entry:
        return found[0]
    if len(found) == 1:
        raise UsageError(f"--gpus {word}: that GPU is {found[0].description}.")
    if not offered.gpus:
        raise UsageError(f"--gpus {word}: there is no GPU, by {offered.origin}. Use --cpu N.")
    choices = ", ".join(f"{number} for {gpu.entry}" for number, gpu in enumerate(offered.gpus))
    raise UsageError(
        f"--gpus counts within the GPUs that this process was given, by {offered.origin}, "
        f"and {word} is not one of them. The choices are {choices}."
    )


def slots(options: DeviceOptions) -> tuple[list[Slot], str]:
    """A slot for each worker, and where the devices came from."""
    if options.cpu:
        return [Slot(CPU, "")] * options.cpu, "--cpu"
    offered = offer()
    gpus = select(offered, options.gpus)
    if not gpus:
        return [Slot(CPU, "")], f"no GPU was found: {offered.origin}"
    size = options.gpus_per_worker
    if len(gpus) % size:
        raise UsageError(
            f"--gpus-per-worker {size} does not divide {console.count(len(gpus), 'GPU')}. "
            "Choose a multiple with --gpus."
        )
    groups = [gpus[start : start + size] for start in range(0, len(gpus), size)]
    found = [
        Slot("GPU " + ",".join(gpu.label for gpu in group), ",".join(gpu.entry for gpu in group))
        for group in groups
    ]
    return found * options.workers_per_gpu, f"from {offered.origin if offered.known else '--gpus'}"


def variables(visible: str, cores: int) -> dict[str, str]:
    """A worker's variables: its GPUs, its share of the cores, and whatever the user has set."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    share = int(threads) if threads.isascii() and threads.isdigit() else cores
    defaults = dict.fromkeys(_THREADS, str(max(1, share)))
    defaults["TF_NUM_INTEROP_THREADS"] = "2" if share > 1 else "1"
    defaults["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return {**defaults, **os.environ, VISIBLE: visible}
