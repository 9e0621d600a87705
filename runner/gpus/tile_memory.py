"""Work out how large a tile fits in the memory of the workers' devices."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.runner.gpus import devices, gpu_meter
from gpushard.runner.gpus.devices import DeviceOptions, Placement

#: The memory that a GPU is assumed to have if it cannot be queried from here.
_ASSUMED_GPU_BYTES = 8 << 30
#: The fraction of a worker's memory that a tile may use.
_MEMORY_FRACTION = 0.8
#: A cautious limit for the CPU. If the host runs out of memory, the worker is killed and cannot try
#: a smaller tile.
_MAX_CPU_VOXELS = 1 << 24
#: If a tile needs more memory than this, one of the network's arrays is too large for cuDNN.
_MAX_GPU_BYTES = 24 << 30


def fit_to_devices(
    needs: TileRequirements, options: DeviceOptions, *, elsewhere: bool
) -> TileRequirements:
    """Return a copy of `needs` with the number of workers and the largest tile filled in.

    Set `elsewhere` if the workers will run on other hosts.
    """
    bytes_per_worker = _ASSUMED_GPU_BYTES // options.workers_per_gpu
    max_bytes = _MAX_GPU_BYTES
    workers = 1
    if not elsewhere and options.ray is None:
        placements, _ = devices.place_workers(options)
        workers = len(placements)
        if placements[0].device == devices.CPU:
            bytes_per_worker = _host_bytes() // workers
            max_bytes = _MAX_CPU_VOXELS * needs.voxel_bytes
        elif gpu_bytes := _smallest_gpu_bytes(placements):
            bytes_per_worker = gpu_bytes // options.workers_per_gpu
    tile_bytes = int(min(bytes_per_worker * _MEMORY_FRACTION, max_bytes))
    return replace(needs, max_voxels=tile_bytes // needs.voxel_bytes, workers=workers)


def _smallest_gpu_bytes(placements: list[Placement]) -> int | None:
    """Return the memory of the smallest of the workers' GPUs, or None if NVML reports none."""
    sizes = []
    for placement in placements:
        sizes += [card.memory for card in gpu_meter.visible_gpus(placement.visible) if card.memory]
    return min(sizes, default=None)


def _host_bytes() -> int:
    """Return the host's memory, or the limit of this process's control group if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        # The file ends with a line such as "0::/user.slice/session-1.scope".
        membership = Path("/proc/self/cgroup").read_text().strip()
        own_group = Path(membership.rpartition(":/")[2])
        for group in (own_group, *own_group.parents):
            with suppress(OSError, ValueError):  # A group without a limit has the value "max".
                limits.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return min(limits)
