"""Keep the user and the `status` command informed during a run."""

import time
from collections import defaultdict

from gpushard.base import console
from gpushard.job import Failure, Job, Plan, Receipt, heartbeats
from gpushard.job.heartbeats import Heartbeat
from gpushard.runner import causes
from gpushard.runner.messages import GpuLoad, Libraries
from gpushard.runner.progress.display import Display
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.progress.usage import Usage
from gpushard.runner.scheduling.claims import Claims
from gpushard.runner.scheduling.observer import Observer
from gpushard.runner.scheduling.slots import Slot

#: The shortest interval between updates of the display.
_UPDATE_SECONDS = 0.5


class Monitor(Observer):
    """The observer that prints and records a run's events, shows progress and writes a heartbeat.

    Attributes:
        usage: The totals of each device, for the summary.
        failures: The failed attempts. Attempts at spans of several shards are not included.
        explained: The `causes.grouping_key` of each cause that the user has been shown.
    """

    def __init__(
        self,
        job: Job,
        generation: int,
        plan: Plan,
        claims: Claims,
        display: Display,
        recorder: Recorder,
    ) -> None:
        self._job = job
        self._generation = generation
        self._plan = plan
        self._claims = claims
        self._display = display
        self._recorder = recorder
        self._total_weight = sum(shard.weight for shard in plan.shards)
        # These two count only the shards that this run has finished.
        self._finished_weight = 0
        self._finished_records = 0
        self._working_since: float | None = None  # When the first worker was ready.
        self._next_update = 0.0
        self._next_heartbeat = 0.0
        self._shards_in_heartbeat: list[int] = []
        self._shown_halving_causes: set[str] = set()
        self._shown_notes: set[str] = set()
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self.failures: list[Failure] = []
        self.explained: set[str] = set()

    def loaded(self, slot: Slot, seconds: float, note: str) -> None:
        if note and note not in self._shown_notes:
            self._shown_notes.add(note)
            console.relay(note)
        self._working_since = self._working_since or time.monotonic()
        self.usage[slot.device].starting_seconds += seconds
        self.usage[slot.device].workers.add(slot.number)
        self._recorder.loaded(slot, seconds)

    def imported(self, libraries: Libraries) -> None:
        self._recorder.imported(libraries)

    def measured(self, slot: Slot, load: GpuLoad) -> None:
        self.usage[slot.device].sample(load)
        self._recorder.measured(slot, load)

    def crowded_out(self, slot: Slot) -> None:
        self.usage[slot.device].workers.discard(slot.number)
        self.usage[slot.device].crowded = True
        console.warn(
            f"worker {slot.number} is left out, because {slot.device} cannot take another worker. "
            "The GPU is either in exclusive mode or short of memory. The other workers will take "
            "over the shard."
        )

    def finished(self, slot: Slot, receipt: Receipt) -> None:
        weight = sum(self._plan.shards[shard].weight for shard in receipt.span)
        self._finished_weight += weight
        self._finished_records += receipt.records_in
        self.usage[slot.device].add(receipt)
        self._recorder.finished(slot, receipt, weight)

    def wasted(self, slot: Slot, span: range, seconds: float, cause: str) -> None:
        self._recorder.failed(slot, span.start, seconds, cause)

    def halved(self, slot: Slot, span: range, cause: str) -> None:
        self.usage[slot.device].failures += 1
        key = causes.grouping_key(cause)
        if key not in self._shown_halving_causes:
            self._shown_halving_causes.add(key)
            console.info(
                f"An attempt at {console.shards(span)} failed on {slot.device}: "
                f"{cause.rstrip('.')}. Each half will be tried separately."
            )

    def silent(self, warning: str) -> None:
        console.warn(f"{warning} The logs are in {self._job.logs}.")

    def failed(self, failure: Failure, *, explain: bool) -> None:
        self.failures.append(failure)
        self.usage[failure.device].failures += 1
        if explain and not failure.bad_input:
            key = causes.grouping_key(failure.cause)
            cause = "" if key in self.explained else f": {failure.cause}"
            self.explained.add(key)
            console.notice(
                f"An attempt at shard {failure.shard} failed on {failure.device}{cause}."
            )

    def retired(self, device: str, reason: str) -> None:
        self.usage[device].retired = True
        self._recorder.retired(device, reason)
        console.warn(f"{device} is retired for this run: {reason}.")

    def closing(self) -> None:
        self._recorder.closing()

    def update(self, slots: list[Slot]) -> None:
        now = time.monotonic()
        if now < self._next_update:
            return
        self._next_update = now + _UPDATE_SECONDS
        shards = self._plan.shards
        attempts = [slot.attempt for slot in slots if slot.attempt]

        # The weight of the work that the running attempts have done so far.
        partial_weight = sum(
            shards[index].weight * attempt.progress.fraction
            for attempt in attempts
            for index in attempt.span
        )
        records = self._finished_records + sum(attempt.progress.records for attempt in attempts)
        elapsed = max(now - (self._working_since or now), _UPDATE_SECONDS)
        records_per_second = records / elapsed
        weight_per_second = (self._finished_weight + partial_weight) / elapsed

        running_shards = [attempt.shard for attempt in attempts]
        if running_shards != self._shards_in_heartbeat or now >= self._next_heartbeat:
            self._shards_in_heartbeat = running_shards
            self._next_heartbeat = now + heartbeats.INTERVAL_SECONDS
            self._write_heartbeat(slots, records_per_second, weight_per_second)

        unfinished = self._claims.unfinished
        weight_left = sum(shards[index].weight for index in unfinished) - partial_weight
        text = f"{len(shards) - len(unfinished):,}/{len(shards):,} shards"
        if not attempts:
            text += ", waiting for other runs"
        elif weight_per_second:
            text += f", {console.rate(records_per_second)} records/s"
            text += f", {console.duration(weight_left / weight_per_second)} left"
        self._display(1 - weight_left / self._total_weight, text)

    def _write_heartbeat(
        self, slots: list[Slot], records_per_second: float, weight_per_second: float
    ) -> None:
        running = []
        for slot in slots:
            if attempt := slot.attempt:
                fraction = attempt.progress.fraction
                running += [(shard, slot.host, slot.device, fraction) for shard in attempt.span]
        retired = [(slot.host, slot.device) for slot in slots if self.usage[slot.device].retired]
        heartbeat = Heartbeat(
            self._generation, running, retired, records_per_second, weight_per_second
        )
        heartbeats.write(self._job, heartbeat)
