"""What NVIDIA's management library (NVML) says about this host's cards."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Card:
    """A GPU, or one MIG instance of it. Instances have the number of their GPU."""

    number: int  # as in nvidia-smi
    uuid: str = ""
    name: str = ""
    memory: int | None = None  # in bytes
    instance: int | None = None
    fault: str | None = None  # why it cannot be used
    withheld: bool = False  # this process has no permission for it, so it is someone else's
    holders: tuple[tuple[int, int | None], ...] = ()  # each process on it, and the memory it has


@dataclass(frozen=True)
class Driver:
    cards: tuple[Card, ...] = ()
    absent: str | None = None  # why there is nobody to ask
    doubt: str | None = None  # a sign that there may be a card all the same
    fault: str | None = None  # why no card can be used, although there is one


def ask() -> Driver:
    import pynvml

    try:
        with opened():
            numbers = range(pynvml.nvmlDeviceGetCount())
            return Driver(tuple(card for number in numbers for card in _cards(number)))
    except pynvml.NVMLError as error:
        return _explained(error)


@contextmanager
def opened() -> Iterator[None]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def handle(card: Card) -> Any:
    import pynvml

    whole = pynvml.nvmlDeviceGetHandleByIndex(card.number)
    if card.instance is None:
        return whole
    return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, card.instance)


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where the card, or a driver of its age, cannot answer."""
    import pynvml

    with suppress(pynvml.NVMLError):
        return query(*arguments)
    return None


def find(cards: Sequence[Card], entry: str) -> Card | None:
    """The card that an entry of CUDA_VISIBLE_DEVICES names, where that is certain."""
    ours = [card for card in cards if not card.withheld]
    if not entry.isdigit():
        found = [card for card in ours if card.uuid.startswith(entry)]
        return found[0] if len(found) == 1 else None
    # CUDA counts from the fastest card, and NVML by the bus.
    alike = len({card.name for card in ours if card.name}) <= 1
    if any(card.instance is not None for card in ours):
        return None
    if int(entry) < len(ours) and (alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"):
        return ours[int(entry)]
    return None


def _cards(number: int) -> list[Card]:
    """A GPU, or its instances if MIG is on. One that cannot be used keeps its number."""
    import pynvml

    try:
        whole = handle(Card(number))
        card = _described(Card(number), whole)
        if optional(pynvml.nvmlDeviceGetComputeMode, whole) == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return [replace(card, fault="its compute mode is Prohibited. See `nvidia-smi -c`")]
        if not (optional(pynvml.nvmlDeviceGetMigMode, whole) or [False])[0]:
            return [card]
        instances = [
            _described(Card(number, instance=at), found)
            for at in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(whole))
            if (found := optional(handle, Card(number, instance=at))) is not None
        ]
        return instances or [replace(card, fault="MIG is on, and it has no instance to use")]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return [Card(number, fault="this process has no permission for it", withheld=True)]
        return [Card(number, fault=f"NVML says {str(error)!r}. A reset or a restart may mend that")]


def _described(card: Card, device: Any) -> Card:
    import pynvml

    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, device)
    running = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()
    return replace(
        card,
        uuid=pynvml.nvmlDeviceGetUUID(device),
        name=pynvml.nvmlDeviceGetName(device),
        memory=memory.total if memory else None,
        holders=tuple((process.pid, process.usedGpuMemory) for process in running),
    )


def _explained(error: Any) -> Driver:
    """Tell a host without a GPU from one whose driver is broken."""
    import pynvml

    absent = f"no NVIDIA driver ({error})"
    bound = _drivers_of_cards()
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        remedy = "That follows an update of the driver, and a restart of the host mends it"
    elif error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        remedy = "This user needs access to /dev/nvidia*, which the group video often gives"
    elif error.value not in (
        pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    ):
        remedy = "nvidia-smi and dmesg may say why"
    elif "nvidia" in bound:
        doubt = (
            "this host has a card that is out of reach, as in a container without --gpus or --nv"
        )
        return Driver(absent=absent, doubt=doubt)
    elif bound - {"vfio-pci"}:  # which sets a card aside for a virtual machine
        remedy = "This host has an NVIDIA card, so install or load its driver"
    elif error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        return Driver(absent=absent, doubt="NVIDIA's driver is installed, but is not loaded")
    else:
        return Driver(absent=absent)
    return Driver(fault=f"The NVIDIA driver does not work: NVML says {str(error)!r}. {remedy}.")


def _drivers_of_cards() -> set[str]:
    """The kernel driver of each NVIDIA card on the bus; an empty name for one that has none."""
    found = set()
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.strip() == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                link = device / "driver"
                found.add(link.readlink().name if link.is_symlink() else "")
    return found
