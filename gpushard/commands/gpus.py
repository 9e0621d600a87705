"""`gpus`: show the GPUs that this process may use, and check that they work."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from gpushard.base import Error, console
from gpushard.base.json_types import JsonObject
from gpushard.models.runtimes.runtime_table import RUNTIMES
from gpushard.runner.gpus import devices, gpu_check
from gpushard.runner.gpus.devices import AvailableGpus, Gpu

_WORKS = "works"


def describe_selected(selection: str | None, *, check: bool) -> list[JsonObject]:
    """Describe the GPUs that a run would choose for a value of --gpus.

    docs/gpus.md lists the keys.
    """
    return _describe_all(devices.select(devices.available_gpus(), selection), check=check)


def show(selection: str | None) -> None:
    """Print the available GPUs, and those that a run would choose for a value of --gpus."""
    available = devices.available_gpus()
    if available.gpus or not available.driver.fault:
        print(
            f"Available: {console.count(len(available.gpus), 'GPU')}, "
            f"{_describe_origin(available)}."
        )
    for gpu in available.gpus:
        details = [gpu.entry, _name_and_memory(_describe(gpu, check=False))]
        if gpu.fault:
            details.append(f"unusable: {gpu.fault}")
        print(f"  --gpus {gpu.number}:", *filter(None, details))
    chosen = ", ".join(gpu.entry for gpu in devices.select_usable(available, selection))
    command = f"run --gpus {selection}" if selection else "run"
    print(f"`{command}` would use {chosen or 'the CPU'}.")


def show_check(selection: str | None) -> None:
    """Try every runtime on each selected GPU, print the outcomes, and raise if one is unusable."""
    available = devices.available_gpus()
    descriptions = _describe_all(devices.select(available, selection), check=True)
    if not descriptions:
        print(f"There is no GPU, {_describe_origin(available)}. On the CPU:")
        _show_runtimes(_try_runtimes(""))
    unusable = []
    for description in descriptions:
        label = f"GPU {description['gpu']}"
        verdict = _WORKS
        if not description["usable"]:
            verdict = f"unusable: {description['fault']}"
            unusable.append(label)
        if hardware := _name_and_memory(description):
            label += f", {hardware}"
        print(f"{label}: {verdict}")
        _show_runtimes(description["runtimes"])
    if unusable:
        raise Error(f"{', '.join(unusable)} cannot be used.")


def _describe_origin(available: AvailableGpus) -> str:
    """Return a phrase that says where the list of GPUs came from."""
    if available.known:
        return f"according to {available.origin}"
    return f"as there is {available.origin}"


def _describe_all(gpus: Sequence[Gpu], *, check: bool) -> list[JsonObject]:
    with ThreadPoolExecutor(len(gpus) or 1) as threads:
        return list(threads.map(partial(_describe, check=check), gpus))


def _describe(gpu: Gpu, *, check: bool) -> JsonObject:
    fault = gpu.fault or None
    verdicts = {}
    if check and not fault:
        verdicts = _try_runtimes(gpu.entry)
        if _WORKS not in verdicts.values():
            fault = "no installed runtime can use it"
    name = None
    memory = None
    if gpu.card:
        name = gpu.card.name or None
        memory = gpu.card.memory
    return {
        "gpu": gpu.label,
        "entry": gpu.entry,
        "name": name,
        "memory": memory,
        "usable": not fault,
        "fault": fault,
        "runtimes": verdicts,
    }


def _try_runtimes(visible_devices: str) -> dict[str, str]:
    """Return, for each installed runtime, either "works" or the reason why it fails."""
    verdicts = {}
    for runtime in RUNTIMES:  # one at a time, because a GPU may admit only one process
        if runtime.is_installed():
            verdicts[runtime.name] = gpu_check.find_fault(runtime, visible_devices) or _WORKS
    return verdicts


def _name_and_memory(description: JsonObject) -> str:
    parts = []
    if description["name"]:
        parts.append(description["name"])
    if description["memory"]:
        parts.append(console.size(description["memory"]))
    return ", ".join(parts)


def _show_runtimes(verdicts: dict[str, str]) -> None:
    for name, verdict in verdicts.items():
        print(f"  {name}: {verdict}", flush=True)
