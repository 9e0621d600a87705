"""`gpus`: show the GPUs that this process was given, and try them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpushard.base import Error, console
from gpushard.models.runtimes.runtime_table import RUNTIMES
from gpushard.runner.gpus import devices, gpu_check
from gpushard.runner.gpus.devices import AvailableGpus, Gpu

_WORKS = "works"


def gather(wanted: str | None, *, check: bool) -> list[dict[str, Any]]:
    """The GPUs that a run would choose. docs/gpus.md lists the keys."""
    return _gather(devices.select(devices.available_gpus(), wanted), check)


def _gather(chosen: Sequence[Gpu], check: bool) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(len(chosen) or 1) as threads:
        return list(threads.map(lambda gpu: _facts(gpu, check), chosen))


def show(wanted: str | None) -> None:
    offered = devices.available_gpus()
    if offered.gpus or not offered.driver.fault:
        print(f"On offer: {console.count(len(offered.gpus), 'GPU')}, {_basis(offered)}.")
    for gpu in offered.gpus:
        facts = _facts(gpu, check=False)
        fault = f"unusable: {gpu.fault}" if gpu.fault else ""
        print(f"  --gpus {gpu.number}:", *filter(None, (gpu.entry, _card(facts), fault)))
    chosen = ", ".join(gpu.entry for gpu in devices.usable(offered, wanted))
    print(f"`run{f' --gpus {wanted}' if wanted else ''}` would use {chosen or 'the CPU'}.")


def show_check(wanted: str | None) -> None:
    offered = devices.available_gpus()
    found = _gather(devices.select(offered, wanted), check=True)
    if not found:
        print(f"There is no GPU, {_basis(offered)}. On the CPU:")
        _show_runtimes(_tried(""))
    for facts in found:
        verdict = _WORKS if facts["usable"] else f"unusable: {facts['fault']}"
        print(", ".join(filter(None, (f"GPU {facts['gpu']}", _card(facts)))) + f": {verdict}")
        _show_runtimes(facts["runtimes"])
    if broken := [f"GPU {facts['gpu']}" for facts in found if not facts["usable"]]:
        raise Error(f"{', '.join(broken)} cannot be used.")


def _basis(offered: AvailableGpus) -> str:
    return f"by {offered.origin}" if offered.known else f"as there is {offered.origin}"


def _facts(gpu: Gpu, check: bool) -> dict[str, Any]:
    tried = _tried(gpu.entry) if check and not gpu.fault else {}
    none_works = check and _WORKS not in tried.values()
    fault = gpu.fault or ("no installed runtime can use it" if none_works else None)
    return {
        "gpu": gpu.label,
        "entry": gpu.entry,
        "name": (gpu.card and gpu.card.name) or None,
        "memory": gpu.card and gpu.card.memory,
        "usable": not fault,
        "fault": fault,
        "runtimes": tried,
    }


def _tried(visible: str) -> dict[str, str]:
    """One after another, as a card may admit only one process."""
    installed = [runtime for runtime in RUNTIMES if runtime.is_installed()]
    return {runtime.name: gpu_check.fault(runtime, visible) or _WORKS for runtime in installed}


def _card(facts: dict[str, Any]) -> str:
    return ", ".join(
        filter(None, (facts["name"], facts["memory"] and console.size(facts["memory"])))
    )


def _show_runtimes(tried: dict[str, str]) -> None:
    for name, verdict in tried.items():
        print(f"  {name}: {verdict}", flush=True)
