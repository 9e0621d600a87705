"""A simulated NVIDIA driver, behind pynvml's functions. It raises the real library's errors."""

from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pynvml
from pynvml import NVMLError

from gpushard.runner.gpus import nvml

#: For `patch_python`.
NO_DRIVER = """
    import pynvml
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    pynvml.nvmlInit = fail
"""


@dataclass
class FakeCard:
    uuid: str
    name: str = "Simulated"
    error: int | None = None  # of every call about it, as for a card that is lost
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    mig: list | None = None  # with MIG on: each place's instance, or None
    holders: dict = field(default_factory=dict)  # each process, and its memory or None
    busy: int = 0
    used: int = 10**9


def cards(count, **changes):
    return [FakeCard(f"GPU-{number}abc", **changes) for number in range(count)]


class FakeNvml:
    def __init__(self, cards, error):
        self.cards, self.error, self.users = cards, error, 0

    def require(self, condition, code):
        if not condition:
            raise NVMLError(code)

    def reach(self, card=None):
        self.require(self.users, pynvml.NVML_ERROR_UNINITIALIZED)
        self.require(not (card and card.error), card and card.error)
        return card

    def nvmlInit(self):
        self.require(not self.error, self.error)
        self.users += 1

    def nvmlShutdown(self):
        self.reach()
        self.users -= 1

    def nvmlSystemGetDriverVersion(self):
        self.reach()
        return "550.54.15"

    def nvmlDeviceGetCount(self):
        self.reach()
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        self.require(index < len(self.cards), pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return self.reach(self.cards[index])

    def nvmlDeviceGetUUID(self, card):
        return self.reach(card).uuid

    def nvmlDeviceGetName(self, card):
        return self.reach(card).name

    def nvmlDeviceGetComputeMode(self, card):
        return self.reach(card).mode

    def nvmlDeviceGetMemoryInfo(self, card):
        self.require(self.reach(card).used is not None, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=16 * 10**9, used=card.used)

    def nvmlDeviceGetUtilizationRates(self, card):
        self.require(self.reach(card).uuid.startswith("GPU"), pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=card.busy)

    def nvmlDeviceGetComputeRunningProcesses(self, card):
        held = self.reach(card).holders.items()
        return [SimpleNamespace(pid=pid, usedGpuMemory=memory) for pid, memory in held]

    def nvmlDeviceGetMigMode(self, card):
        self.require(self.reach(card).mig is not None, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def nvmlDeviceGetMaxMigDeviceCount(self, card):
        return 0 if self.reach(card).mig is None else 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, card, index):
        (found,) = self.reach(card).mig[index : index + 1] or [None]
        self.require(found, pynvml.NVML_ERROR_NOT_FOUND)
        return found


def install(monkeypatch, cards=(), error=None, bus=()):
    """Only in this process, which is where a run asks. `bus` has each card's kernel driver."""
    fake = FakeNvml(cards, error)
    for name in dir(fake):
        if name.startswith("nvml"):
            monkeypatch.setattr(pynvml, name, getattr(fake, name))
    monkeypatch.setattr(nvml, "_PCI_DEVICES", Path("bus").absolute())
    for number, driver in enumerate(bus):
        (folder := Path("bus", str(number))).mkdir(parents=True)
        (folder / "vendor").write_text("0x10de\n"), (folder / "class").write_text("0x030200\n")
        if driver:
            (folder / "driver").symlink_to(f"../drivers/{driver}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
