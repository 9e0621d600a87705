"""Keep the user and `status` informed while a run goes on."""

import time
from collections import defaultdict

from gpushard.base import console
from gpushard.job import Failure, Job, Plan, Receipt, heartbeats
from gpushard.job.heartbeats import Heartbeat
from gpushard.runner import causes
from gpushard.runner.messages import GpuLoad
from gpushard.runner.progress.display import Display
from gpushard.runner.progress.summary import Usage
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.slots import Slot

_UPDATE_SECONDS = 0.5


class Monitor:
    def __init__(
        self, job: Job, generation: int, plan: Plan, claims: Claims, display: Display
    ) -> None:
        self._job = job
        self._generation = generation
        self._plan = plan
        self._claims = claims
        self._display = display
        self._total = sum(shard.weight for shard in plan.shards)
        self._weight = 0  # of the shards that this run finished
        self._records = 0
        self._working_since: float | None = None
        self._next_update = self._next_heartbeat = 0.0
        self._published: list[int] = []
        self._halved_for: set[str] = set()
        self._notes: set[str] = set()
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self.failures: list[Failure] = []
        self.explained: set[str] = set()  # the kinds of cause that the user has been shown

    def loaded(self, slot: Slot, seconds: float, note: str) -> None:
        if note and note not in self._notes:
            self._notes.add(note)
            console.info(note)
        self._working_since = self._working_since or time.monotonic()
        self.usage[slot.device].starting_seconds += seconds
        self.usage[slot.device].workers.add(slot.number)

    def measured(self, slot: Slot, load: GpuLoad) -> None:
        self.usage[slot.device].sample(load)

    def crowded_out(self, slot: Slot) -> None:
        self.usage[slot.device].workers.discard(slot.number)
        self.usage[slot.device].crowded = True
        console.warn(
            f"worker {slot.number} is left out, as {slot.device} has no room for it: it is in "
            "exclusive mode, or short of memory. Its shard goes to the others."
        )

    def finished(self, slot: Slot, receipt: Receipt) -> None:
        self._weight += sum(self._plan.shards[shard].weight for shard in receipt.span)
        self._records += receipt.records_in
        self.usage[slot.device].add(receipt)

    def halved(self, slot: Slot, span: range, cause: str) -> None:
        self.usage[slot.device].failures += 1
        if (kind := causes.kind_of(cause)) not in self._halved_for:
            self._halved_for.add(kind)
            console.info(
                f"An attempt at {console.shards(span)} failed on {slot.device}, so its halves are "
                f"tried apart: {cause.rstrip('.')}."
            )

    def silent(self, warning: str) -> None:
        console.warn(f"{warning} The logs are in {self._job.logs}.")

    def failed(self, failure: Failure, *, explain: bool) -> None:
        """Until something has succeeded, causes are left to the closing message."""
        self.failures.append(failure)
        self.usage[failure.device].failures += 1
        kind = causes.kind_of(failure.cause)
        if explain and not failure.bad_input:
            cause = "" if kind in self.explained else f": {failure.cause}"
            self.explained.add(kind)
            console.info(f"An attempt at shard {failure.shard} failed on {failure.device}{cause}.")

    def retired(self, device: str, reason: str) -> None:
        self.usage[device].retired = True
        console.warn(f"{device} is retired for this run: {reason}.")

    def update(self, slots: list[Slot]) -> None:
        now = time.monotonic()
        if now < self._next_update:
            return
        self._next_update = now + _UPDATE_SECONDS
        shards = self._plan.shards
        attempts = [(slot.attempt, slot) for slot in slots if slot.attempt]
        partial = sum(shards[at].weight * a.progress.fraction for a, _ in attempts for at in a.span)
        records = self._records + sum(attempt.progress.records for attempt, _ in attempts)
        elapsed = max(now - (self._working_since or now), _UPDATE_SECONDS)
        speed = (self._weight + partial) / elapsed
        running = [attempt.shard for attempt, _ in attempts]
        if running != self._published or now >= self._next_heartbeat:
            self._published, self._next_heartbeat = running, now + heartbeats.INTERVAL_SECONDS
            busy = [
                (shard, s.host, s.device, attempt.progress.fraction)
                for attempt, s in attempts
                for shard in attempt.span
            ]
            retired = [(s.host, s.device) for s in slots if self.usage[s.device].retired]
            heartbeat = Heartbeat(self._generation, busy, retired, records / elapsed, speed)
            heartbeats.write(self._job, heartbeat)
        left = sum(shards[index].weight for index in self._claims.unfinished) - partial
        text = f"{len(shards) - len(self._claims.unfinished):,}/{len(shards):,} shards"
        if not attempts:
            text += ", waiting for other runs"
        elif speed:
            text += f", {console.rate(records / elapsed)} records/s"
            text += f", {console.duration(left / speed)} left"
        self._display(1 - left / self._total, text)
