"""Measure a worker's GPUs through NVML, from the time the worker has loaded until it ends.

The measuring thread is in the same process as the worker's `LocalChannel`. It therefore runs on the
worker's own host, even under Ray.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpushard.base.json_types import JsonObject
from gpushard.runner.gpus import nvml
from gpushard.runner.gpus.nvml import NvmlGpu
from gpushard.runner.messages import Exited, GpuLoad, Ready, Reply

#: The interval between measurements. NVML updates its figures between one and six times a second.
_INTERVAL_SECONDS = 0.25


def visible_gpus(visible: str) -> list[NvmlGpu]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES names.

    Return an empty list unless NVML can identify all of them.
    """
    if not visible:
        return []
    all_cards = nvml.query_driver().cards
    cards = []
    for entry in visible.split(","):
        card = nvml.find(all_cards, entry)
        if card is None:
            return []
        cards.append(card)
    return cards


def describe(cards: Sequence[NvmlGpu]) -> list[JsonObject]:
    """Describe GPUs for the record of a run."""
    return [
        {"name": card.name, "uuid": card.uuid, "bytes": card.memory, "driver": card.driver_version}
        for card in cards
    ]


def with_gpu_load(
    cards: Sequence[NvmlGpu], deliver: Callable[[Reply], None]
) -> Callable[[Reply], None]:
    """Wrap `deliver`, adding regular `GpuLoad` replies between `Ready` and `Exited`."""
    if not cards:
        return deliver
    exited = threading.Event()
    lock = threading.Lock()

    def measure_until_exit() -> None:
        import pynvml

        with suppress(pynvml.NVMLError), nvml.initialised():
            while not exited.wait(_INTERVAL_SECONDS):
                load = _measure(cards)
                with lock:
                    if not exited.is_set():  # `Exited` must be the last reply.
                        deliver(load)

    def forward(reply: Reply) -> None:
        with lock:
            if isinstance(reply, Exited):
                exited.set()
            deliver(reply)
        if isinstance(reply, Ready):
            threading.Thread(target=measure_until_exit, daemon=True).start()

    return forward


def _measure(cards: Sequence[NvmlGpu]) -> GpuLoad:
    """Return the GPUs' mean utilisation, and the memory of the fullest GPU.

    NVML reports no utilisation for a MIG instance, and no memory for a GPU that shares the host's
    memory.
    """
    import pynvml

    handles = [nvml.handle(card) for card in cards]
    rates = [nvml.try_query(pynvml.nvmlDeviceGetUtilizationRates, handle) for handle in handles]
    memories = [nvml.try_query(pynvml.nvmlDeviceGetMemoryInfo, handle) for handle in handles]
    busy = sum(rate.gpu for rate in rates) / 100 / len(rates) if all(rates) else None
    reported = [memory for memory in memories if memory]
    if not reported:
        return GpuLoad(busy)
    fullest = max(reported, key=lambda memory: memory.used)
    return GpuLoad(busy, fullest.used, fullest.total)
