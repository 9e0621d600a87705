"""Heartbeats: the files in which live runs publish their progress for `status` on any host."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from gpushard.base import processes, storage
from gpushard.job.paths import Job

#: How often a run rewrites its heartbeat.
INTERVAL_SECONDS = 10.0
#: An older heartbeat is ignored. The limit is generous because two hosts' clocks may disagree.
MAX_AGE_SECONDS = 120.0


@dataclass(frozen=True)
class Heartbeat:
    """What one run is doing at the moment."""

    generation: int
    #: For each running attempt: the shard, the host, the device and the fraction that is done.
    running: list[tuple[int, str, str, float]]
    retired: list[tuple[str, str]]  # The host and name of each retired device.
    records_per_second: float
    weight_per_second: float


def write(job: Job, heartbeat: Heartbeat) -> None:
    """Publish this run's heartbeat. Errors are ignored, because a heartbeat is only for display."""
    with suppress(OSError):
        storage.replace_json(job.run(processes.owner()), asdict(heartbeat), durable=False)


def remove(job: Job) -> None:
    """Remove this run's heartbeat."""
    with suppress(OSError):
        job.run(processes.owner()).unlink()


def remove_dead(job: Job) -> None:
    """Remove the heartbeats of runs that are known to be dead."""
    for name in storage.names(job.runs):
        if processes.is_orphan(name):
            storage.remove(job.runs / name)


def read_live(job: Job, generation: int) -> list[Heartbeat]:
    """Return the heartbeats of the runs that are working on the generation now."""
    heartbeats = []
    for name in storage.names(job.runs):
        path = job.runs / name
        with suppress(OSError, ValueError, TypeError):
            heartbeat = Heartbeat(**storage.read_json(path))
            is_recent = time.time() - path.stat().st_mtime < MAX_AGE_SECONDS
            if is_recent and heartbeat.generation == generation and not processes.is_orphan(name):
                heartbeats.append(heartbeat)
    return heartbeats
