"""How large a tile the workers' devices have room for."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.runner.gpus import devices, gpu_meter
from gpushard.runner.gpus.devices import DeviceOptions

_UNSEEN_BYTES = 8 << 30  # of a device that cannot be asked from here
_SHARE = 0.8
_MOST_ON_CPU = 1 << 24  # voxels. A host that runs out of memory kills, and gives no second try.
_MOST_BYTES = 24 << 30  # above which one of a network's arrays passes what cuDNN can index


def fitted(needs: TileRequirements, options: DeviceOptions, *, elsewhere: bool) -> TileRequirements:
    """`elsewhere` says that the workers will run on other hosts."""
    room, most, workers = _UNSEEN_BYTES // options.workers_per_gpu, _MOST_BYTES, 1
    if not elsewhere and options.ray is None:
        placements, _ = devices.placements(options)
        workers = len(placements)
        if placements[0].device == devices.CPU:
            room, most = _host_bytes() // workers, _MOST_ON_CPU * needs.voxel_bytes
        elif sizes := [
            c.memory for s in placements for c in gpu_meter.cards_of(s.visible) if c.memory
        ]:
            room = min(sizes) // options.workers_per_gpu
    voxels = int(min(room * _SHARE, most)) // needs.voxel_bytes
    return replace(needs, most_voxels=voxels, workers=workers)


def _host_bytes() -> int:
    """The host's memory, or less if this process's control group has a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":/")[2])
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return min(limits)
