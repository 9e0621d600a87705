"""Sample a worker's GPUs through NVML, from the time it has loaded until it ends.

This runs beside the worker's channel, so it is on the worker's own host under Ray too.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpushard.runner.gpus import nvml
from gpushard.runner.gpus.nvml import Card
from gpushard.runner.messages import Exited, GpuLoad, Ready, Reply

_SECONDS = 0.25  # NVML's own period is from a sixth of a second to a second


def cards_of(visible: str) -> list[Card]:
    """The cards that a worker's variable names; none unless NVML knows them all."""
    known = nvml.ask().cards if visible else ()
    found = [nvml.find(known, entry) for entry in visible.split(",")]
    return [card for card in found if card] if known and all(found) else []


def metered(cards: Sequence[Card], deliver: Callable[[Reply], None]) -> Callable[[Reply], None]:
    """Like `deliver`, but with a `GpuLoad` among the worker's replies now and then."""
    if not cards:
        return deliver
    ended, turn = threading.Event(), threading.Lock()

    def sample() -> None:
        import pynvml

        with suppress(pynvml.NVMLError), nvml.opened():
            while not ended.wait(_SECONDS):
                load = _load(cards)
                with turn:
                    if not ended.is_set():  # `Exited` must be the last
                        deliver(load)

    def passing(reply: Reply) -> None:
        with turn:
            if isinstance(reply, Exited):
                ended.set()
            deliver(reply)
        if isinstance(reply, Ready):
            threading.Thread(target=sample, daemon=True).start()

    return passing


def _load(cards: Sequence[Card]) -> GpuLoad:
    """NVML gives no utilisation for a MIG instance, and no memory where the host's is shared."""
    import pynvml

    devices = list(map(nvml.handle, cards))
    rates = [nvml.optional(pynvml.nvmlDeviceGetUtilizationRates, one) for one in devices]
    memories = [nvml.optional(pynvml.nvmlDeviceGetMemoryInfo, one) for one in devices]
    busy = sum(rate.gpu for rate in rates) / 100 / len(rates) if all(rates) else None
    fullest = max(filter(None, memories), key=lambda memory: memory.used, default=None)
    return GpuLoad(busy, fullest.used, fullest.total) if fullest else GpuLoad(busy)
