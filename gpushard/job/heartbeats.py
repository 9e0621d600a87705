"""What a live run publishes about itself, so that `status` can show it from any host."""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from gpushard.base import processes, storage
from gpushard.job.paths import Job

INTERVAL_SECONDS = 10.0
_SILENT_SECONDS = 120.0  # generous, as it is measured across two hosts' clocks


@dataclass(frozen=True)
class Heartbeat:
    generation: int
    running: list[tuple[int, str, str, float]]  # shard, host, device, and the share that is done
    retired: list[tuple[str, str]]  # host and device
    records_per_second: float
    weight_per_second: float


def write(job: Job, heartbeat: Heartbeat) -> None:
    with suppress(OSError):  # only for show
        storage.replace_json(job.run(processes.owner()), asdict(heartbeat), durable=False)


def remove(job: Job) -> None:
    with suppress(OSError):
        job.run(processes.owner()).unlink()


def remove_dead(job: Job) -> None:
    for name in storage.names(job.runs):
        if processes.is_orphan(name):
            storage.remove(job.runs / name)


def live(job: Job, generation: int) -> list[Heartbeat]:
    found = []
    for name in storage.names(job.runs):
        with suppress(OSError, ValueError, TypeError):
            heartbeat = Heartbeat(**storage.read_json(job.runs / name))
            fresh = time.time() - (job.runs / name).stat().st_mtime < _SILENT_SECONDS
            if fresh and heartbeat.generation == generation and not processes.is_orphan(name):
                found.append(heartbeat)
    return found
