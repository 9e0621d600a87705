"""A job whose history is simulated, so that its times are exact and cost no waiting."""

import random
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from gpushard.base import storage
from gpushard.job import Job, Receipt, generations, history, plan as plans


@dataclass
class Simulation:
    """Each time is in seconds. `slowness` multiplies the computing of the GPUs that it names."""

    gpus: int = 4
    loading: float = 8
    last_load_delay: float = 0
    computing: float = 20
    preparing: float = 0
    waiting: float = 0
    storing: float = 0.1
    merging: float = 3
    busy: float = 0.95
    slowness: dict = field(default_factory=dict)


def simulate(folder, simulation):
    """Finish a job that has a plan and a generation, with empty results and one recorded run."""
    job = Job.at(folder)
    plan = plans.load(job)
    results = generations.latest(job).results(job)
    storage.remove(job.history)
    storage.remove(results.path)
    results.path.mkdir()
    chance = random.Random(0)
    free = [(1 + simulation.loading, lane) for lane in range(simulation.gpus)]
    free[-1] = (free[-1][0] + simulation.last_load_delay, simulation.gpus - 1)
    events = [history.Loading(lane, 1, loaded) for loaded, lane in free]
    next_samples = [0] * simulation.gpus
    waits = (0, simulation.preparing, simulation.waiting)
    for number, shard in enumerate(plan.shards):
        # As in a real run, each worker gets a shard before it has loaded.
        start, lane = free[number] if number < len(free) else min(free)
        computing = (
            simulation.computing * simulation.slowness.get(lane, 1) * chance.uniform(0.9, 1.1)
        )
        end = start + sum(waits) + computing + simulation.storing
        free[lane] = (end, lane)
        token = f"{number:08x}"
        receipt = Receipt(
            "text", "rows", 1000, 1000, 0, 0, 0, *waits, computing,
            shard=number, generation=1, file=f"{number:06}.00000000-1-1-{token}", size=0,
            checksum="", device=f"GPU {lane % 8}", host=f"node{lane // 8}", seconds=end - start,
        )  # fmt: skip
        Path(results.path, receipt.file).touch()
        results.publish(receipt)
        events.append(history.Success.from_receipt(lane, start, end, receipt, shard.weight))
        if end >= next_samples[lane]:
            next_samples[lane] = 1.01 * end
            busy = simulation.busy * chance.uniform(0.96, 1.04)
            events.append(history.GpuSample(lane, end, busy, 11 * 10**9, 32 * 10**9))
    end = max(free)[0]
    record = history.RunRecord(
        "simulated", version("gpushard"), "run", "gpushard run", ".", "node0",
        time.time() - end - simulation.merging, end + simulation.merging, "done",
        workers=list(map(_worker, range(simulation.gpus))), result_folder=results.number,
        output="out", computing_from=1, computing_until=end,
        loading_seconds=simulation.loading * simulation.gpus,
    )  # fmt: skip
    history.save(job, record)
    for first in range(0, len(events), 100):
        history.append_events(job, record.name, events[first : first + 100])


def _worker(lane):
    card = {"name": "Simulated", "uuid": f"GPU-{lane:08}", "bytes": 32 * 10**9, "driver": "none"}
    return {"host": f"node{lane // 8}", "device": f"GPU {lane % 8}", "cards": [card]}
