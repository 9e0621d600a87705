"""Ask NVIDIA's management library (NVML) about this host's GPUs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pynvml import NVMLError, c_nvmlDevice_t

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CLASS = "0x03"


@dataclass(frozen=True)
class NvmlGpu:
    """NVML's description of a GPU, or of one MIG instance of a GPU."""

    #: The GPU's number in nvidia-smi. A MIG instance has the number of its GPU.
    number: int
    uuid: str = ""
    name: str = ""
    #: The total memory in bytes, if NVML reports it.
    memory: int | None = None
    driver_version: str = ""
    #: The index of the MIG instance, or None for a whole GPU.
    instance: int | None = None
    #: The reason why the GPU cannot be used, if there is any.
    fault: str | None = None
    #: Whether this process has no permission for the GPU, which then belongs to someone else.
    withheld: bool = False
    #: The ID of each process that is using the GPU, and the GPU memory that the process holds.
    holders: tuple[tuple[int, int | None], ...] = ()


@dataclass(frozen=True)
class Driver:
    """The state of the NVIDIA driver. The optional fields are phrases for messages."""

    cards: tuple[NvmlGpu, ...] = ()
    #: Set if there is no driver to ask.
    absent: str | None = None
    #: Set if there is no driver to ask, but there are signs that the host has a GPU.
    doubt: str | None = None
    #: Set if the driver is broken, so that the host's GPUs cannot be used.
    fault: str | None = None


def query_driver() -> Driver:
    """Return the host's GPUs, or the reason why the driver cannot list them."""
    import pynvml

    try:
        with initialised():
            numbers = range(pynvml.nvmlDeviceGetCount())
            return Driver(tuple(card for number in numbers for card in _describe_gpu(number)))
    except pynvml.NVMLError as error:
        return _diagnose(error)


@contextmanager
def initialised() -> Iterator[None]:
    """Initialise NVML for the duration of the `with` block."""
    import pynvml

    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


@contextmanager
def kept_initialised() -> Iterator[None]:
    """Keep NVML initialised if it can be, so that every `initialised` block within is quick.

    Without persistence mode, the driver takes seconds to start each time that its last user leaves.
    """
    import pynvml

    with ExitStack() as stack:
        with suppress(pynvml.NVMLError):  # `query_driver` explains the error.
            stack.enter_context(initialised())
        yield


def handle(card: NvmlGpu) -> c_nvmlDevice_t:
    """Return NVML's handle for a GPU or MIG instance. NVML must be initialised."""
    import pynvml

    gpu_handle = pynvml.nvmlDeviceGetHandleByIndex(card.number)
    if card.instance is None:
        return gpu_handle
    return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu_handle, card.instance)


def try_query(query: Callable[..., object], *arguments: object) -> Any:
    """Call an NVML function. Return None if the GPU, or an old driver, cannot answer."""
    import pynvml

    # A driver before 510 lacks functions that pynvml calls. Under WSL, driver 555 gives names that
    # are not UTF-8. Neither error is an NVMLError.
    with suppress(pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        return query(*arguments)
    return None


def find(cards: Sequence[NvmlGpu], entry: str) -> NvmlGpu | None:
    """Return the GPU that an entry of CUDA_VISIBLE_DEVICES names, or None if that is uncertain."""
    permitted = [card for card in cards if not card.withheld]
    if not entry.isdigit():
        matches = [card for card in permitted if card.uuid.startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    if any(card.instance is not None for card in permitted):
        return None
    # By default CUDA numbers the GPUs from the fastest, whereas NVML uses their order on the bus.
    all_same_model = len({card.name for card in permitted if card.name}) <= 1
    same_numbering = all_same_model or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if int(entry) < len(permitted) and same_numbering:
        return permitted[int(entry)]
    return None


def _describe_gpu(number: int) -> list[NvmlGpu]:
    """Describe a GPU, or each of its instances if MIG is on.

    An unusable GPU is listed with its fault, so that the other GPUs keep their numbers.
    """
    import pynvml

    try:
        gpu_handle = handle(NvmlGpu(number))
        card = _with_properties(NvmlGpu(number), gpu_handle)
        compute_mode = try_query(pynvml.nvmlDeviceGetComputeMode, gpu_handle)
        if compute_mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return [replace(card, fault="its compute mode is Prohibited. See `nvidia-smi -c`")]
        mig_modes = try_query(pynvml.nvmlDeviceGetMigMode, gpu_handle)  # Current, and pending.
        if not mig_modes or not mig_modes[0]:
            return [card]
        instances = []
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu_handle)):
            instance = NvmlGpu(number, instance=index)
            instance_handle = try_query(handle, instance)
            if instance_handle is not None:
                instances.append(_with_properties(instance, instance_handle))
        return instances or [replace(card, fault="MIG is on, but the GPU has no instance to use")]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return [NvmlGpu(number, fault="this process has no permission for it", withheld=True)]
        fault = f"NVML says {str(error)!r}. Resetting the GPU or restarting the host may fix this"
        return [NvmlGpu(number, fault=fault)]


def _with_properties(card: NvmlGpu, device: c_nvmlDevice_t) -> NvmlGpu:
    """Return a copy of `card` with the UUID, name, memory and processes that NVML reports."""
    import pynvml

    memory = try_query(pynvml.nvmlDeviceGetMemoryInfo, device)
    running = try_query(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()
    return replace(
        card,
        uuid=pynvml.nvmlDeviceGetUUID(device),
        name=try_query(pynvml.nvmlDeviceGetName, device) or "",
        driver_version=try_query(pynvml.nvmlSystemGetDriverVersion) or "",
        memory=memory.total if memory else None,
        holders=tuple((process.pid, process.usedGpuMemory) for process in running),
    )


def _diagnose(error: NVMLError) -> Driver:
    """Work out from NVML's error whether the host has no GPU, or has a broken driver."""
    import pynvml

    absent = f"no NVIDIA driver ({error})"
    kernel_drivers = _kernel_drivers()
    no_driver_errors = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        remedy = "This happens after the driver is updated, and a restart of the host fixes it"
    elif error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        remedy = (
            "This user needs access to /dev/nvidia*, which often comes with membership of the "
            "`video` group"
        )
    elif error.value not in no_driver_errors:
        remedy = "Run nvidia-smi and dmesg to look for the cause"
    elif "nvidia" in kernel_drivers:
        doubt = (
            "this host has a GPU that this process cannot reach (as in a container that was "
            "started without --gpus or --nv)"
        )
        return Driver(absent=absent, doubt=doubt)
    elif kernel_drivers - {"vfio-pci"}:  # vfio-pci reserves a GPU for a virtual machine.
        remedy = "This host has an NVIDIA GPU, so install or load its driver"
    elif error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        return Driver(absent=absent, doubt="NVIDIA's driver is installed, but is not loaded")
    else:
        return Driver(absent=absent)
    return Driver(fault=f"The NVIDIA driver does not work: NVML says {str(error)!r}. {remedy}.")


def _kernel_drivers() -> set[str]:
    """Return the names of the kernel drivers of the NVIDIA GPUs on the PCI bus.

    A GPU without a driver contributes an empty string.
    """
    drivers = set()
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor = (device / "vendor").read_text().strip()
            device_class = (device / "class").read_text()
            if vendor == _NVIDIA_VENDOR_ID and device_class.startswith(_DISPLAY_CLASS):
                link = device / "driver"
                drivers.add(link.readlink().name if link.is_symlink() else "")
    return drivers
