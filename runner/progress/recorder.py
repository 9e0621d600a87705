"""Record a run's provenance and its events in the job's history.

The run's own thread only notes things in memory, and a background thread saves them. A failure to
save is ignored, because no result depends on the history.
"""

import os
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from gpushard.base import Error, processes, redaction
from gpushard.job import Job, Receipt, heartbeats, history
from gpushard.job.dependencies import Dependency
from gpushard.job.history import Event, RunRecord, RunState
from gpushard.runner.messages import GpuLoad, Libraries
from gpushard.runner.progress import file_hashes
from gpushard.runner.scheduling.slots import Slot

_SAVE_SECONDS = 1.0
_MAX_CAUSE_LENGTH = 700
#: A GPU's measurements are averaged over this share of the run so far, so that a run of days has
#: only a few times as many samples as a run of minutes.
_SAMPLE_SHARE = 0.01
_MIN_SAMPLE_SECONDS = 0.5


class Recorder:
    """The history of one invocation. Nothing is saved outside the block of `saving`."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """`arguments` is the command line after `gpushard`."""
        self._origin = time.monotonic()
        self._record = RunRecord(
            name=processes.unique(),
            version="",
            subcommand=arguments[0],
            command=redaction.redact_command(["gpushard", *arguments]),
            directory=os.getcwd(),
            host=socket.gethostname(),
            started=time.time(),
        )
        self._secrets = redaction.known_secrets(arguments)
        self._lock = threading.Lock()
        self._saved_record: RunRecord | None = None
        self._saved_at = 0.0
        self._events: deque[Event] = deque()
        self._lanes: dict[tuple[int, str], int] = {}  # By the slot's number and its device.
        self._slots: Sequence[Slot] = ()
        self._loads: dict[int, list[GpuLoad]] = defaultdict(list)
        self._next_sample: dict[int, float] = defaultdict(float)

    @contextmanager
    def saving(self, job: Job, files: Iterable[Dependency] = ()) -> Iterator[None]:
        """Save the history during the block, and how the block ended. `files` are hashed."""
        has_ended = threading.Event()
        saver = threading.Thread(target=self._keep_saving, args=(job, has_ended), daemon=True)
        hasher = threading.Thread(target=self._hash, args=(job, files), daemon=True)
        saver.start()
        hasher.start()
        try:
            yield
            self.note(merging_until=self._now())
            hasher.join()
        except Error as error:
            hasher.join(_SAVE_SECONDS)
            self.note(state=RunState.FAILED, cause=self._shortened(str(error).partition("\n")[0]))
            raise
        except Exception as error:
            self.note(
                state=RunState.FAILED, cause=self._shortened(f"{type(error).__name__}: {error}")
            )
            raise
        except BaseException:
            self.note(state=RunState.STOPPED)
            raise
        else:
            self.note(state=RunState.DONE)
        finally:
            has_ended.set()
            saver.join()

    def hide_secrets_of(self, arguments: Iterable[str]) -> None:
        """Keep the secrets that these arguments name out of every cause that is recorded."""
        self._secrets += redaction.known_secrets(arguments)

    def note(self, **values: Any) -> None:
        """Set fields of the run's record."""
        with self._lock:
            self._record = replace(self._record, **values)

    @contextmanager
    def computing(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Record the slots' hosts and cards, and the time of the block in which they work."""
        workers = list(self._record.workers)
        for slot in slots:
            if self._lanes.setdefault((slot.number, slot.device), len(workers)) == len(workers):
                workers.append({"host": slot.host, "device": slot.device, "cards": slot.cards})
        since = self._record.computing_from or self._now()
        self.note(workers=workers, computing_from=since, closing_from=None, computing_until=None)
        self._slots = slots
        try:
            yield
        finally:
            self.note(computing_until=self._now())

    def closing(self) -> None:
        """Record that the workers are being ended."""
        self.note(closing_from=self._now())

    def loaded(self, slot: Slot, seconds: float) -> None:
        """Record that a worker is ready after `seconds`."""
        self._events.append(history.Loading(*self._ending_now(slot, seconds)))
        self.note(loading_seconds=self._record.loading_seconds + seconds)

    def imported(self, libraries: Libraries) -> None:
        """Record the versions that a worker has reported."""
        self.note(
            libraries=_combined(self._record.libraries, libraries.own),
            interpreter_libraries=_combined(self._record.interpreter_libraries, libraries.other),
        )

    def finished(self, slot: Slot, receipt: Receipt, weight: int) -> None:
        """Record a published result, whose shards have `weight` in all."""
        lane, start, end = self._ending_now(slot, receipt.seconds)
        self._events.append(history.Success.from_receipt(lane, start, end, receipt, weight))

    def failed(self, slot: Slot, shard: int, seconds: float, cause: str) -> None:
        """Record an attempt that has failed after `seconds`."""
        times = self._ending_now(slot, seconds)
        self._events.append(history.FailedAttempt(*times, shard, self._shortened(cause)))

    def retired(self, device: str, reason: str) -> None:
        """Record that a device gets no more work."""
        for (_, lane_device), lane in self._lanes.items():
            if lane_device == device:
                self._events.append(history.Retirement(lane, self._now(), self._shortened(reason)))

    def measured(self, slot: Slot, load: GpuLoad) -> None:
        """Collect a measurement of a GPU, and record the mean of such measurements at times."""
        lane = self._lanes[slot.number, slot.device]
        self._loads[lane].append(load)
        now = self._now()
        if now < self._next_sample[lane]:
            return
        self._next_sample[lane] = now + max(_MIN_SAMPLE_SECONDS, _SAMPLE_SHARE * now)
        loads = self._loads.pop(lane)
        shares = [each.busy for each in loads if each.busy is not None]
        busy = round(sum(shares) / len(shares), history.DIGITS) if shares else None
        peak_bytes = max(each.used_bytes for each in loads)
        self._events.append(history.GpuSample(lane, now, busy, peak_bytes, load.total_bytes))

    def _shortened(self, cause: str) -> str:
        return redaction.redact(cause, self._secrets)[:_MAX_CAUSE_LENGTH].rstrip(":")

    def _now(self) -> float:
        return round(time.monotonic() - self._origin, history.DIGITS)

    def _ending_now(self, slot: Slot, seconds: float) -> tuple[int, float, float]:
        """Return the lane, the start and the end of something that took `seconds` until now."""
        now = self._now()
        return self._lanes[slot.number, slot.device], round(now - seconds, history.DIGITS), now

    def _hash(self, job: Job, files: Iterable[Dependency]) -> None:
        by_path = {entry["path"]: entry for entry in file_hashes.describe(job, files)}
        self.note(files=list(by_path.values()))

    def _keep_saving(self, job: Job, has_ended: threading.Event) -> None:
        from importlib.metadata import version

        self.note(version=version("gpushard"))
        self._save(job)
        while not has_ended.wait(_SAVE_SECONDS):
            self._save(job)
        self._save(job)

    def _save(self, job: Job) -> None:
        """Append the new events. Rewrite the record if it has changed, and as a sign of life."""
        events = [self._events.popleft() for _ in range(len(self._events))]
        record = self._record
        now = self._now()
        with suppress(OSError):
            if record is not self._saved_record or now > self._saved_at + _record_interval(now):
                history.save(job, replace(record, seconds=now, unfinished=self._unfinished()))
                self._saved_record = record
                self._saved_at = now
            if events:
                history.append_events(job, record.name, events)

    def _unfinished(self) -> list[tuple[int, float, int]]:
        attempts = ((slot, slot.attempt) for slot in self._slots)
        return [
            (self._lanes[slot.number, slot.device], attempt.sent_at - self._origin, attempt.shard)
            for slot, attempt in attempts
            if attempt
        ]


def _record_interval(seconds_so_far: float) -> float:
    """Return how often to rewrite an unchanged record. A young run does so more often."""
    return min(heartbeats.INTERVAL_SECONDS, seconds_so_far / 10)


def _combined(known: Mapping[str, str], reported: Mapping[str, str]) -> dict[str, str]:
    """Add reported versions to the known ones. If hosts differ, keep all of their versions."""
    combined = dict(known)
    for name, version in reported.items():
        versions = combined[name].split(", ") if name in combined else []
        combined[name] = ", ".join(dict.fromkeys([*versions, version]))
    return combined
