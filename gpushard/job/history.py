"""The history of a job: what made its results, and when. No result depends on these files.

Each `run`, `merge` and `train` saves a `RunRecord`, and appends its events to a file beside that
record. An event's times are seconds since the start of its run.
"""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from gpushard.base import processes, storage
from gpushard.base.json_types import JsonObject
from gpushard.job import heartbeats
from gpushard.job.paths import Job
from gpushard.job.results import Receipt

#: The decimal places of an event's numbers. Times are thus saved to a tenth of a millisecond.
DIGITS = 4


class RunState(StrEnum):
    """How a run has ended, if it has."""

    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"  # By a signal that the run could handle.
    KILLED = "killed"  # The run is gone, and did not record its end.


@dataclass(frozen=True)
class RunRecord:
    """The provenance of one invocation of gpushard."""

    name: str
    version: str
    subcommand: str
    command: str
    directory: str
    host: str
    started: float  # A Unix time.
    #: The run's duration until the record was last saved.
    seconds: float = 0.0
    state: str = RunState.RUNNING
    cause: str | None = None
    worker: str | None = None
    #: The `host`, `device` and `cards` of each worker. An event's `lane` is an index of this list.
    workers: Sequence[JsonObject] = ()
    #: The versions of Python and of the packages that the workers have imported.
    libraries: Mapping[str, str] = field(default_factory=dict)
    #: The same for the Python of --interpreter.
    interpreter_libraries: Mapping[str, str] = field(default_factory=dict)
    #: The `path`, `bytes` and `sha256` of each model, script and other file of the worker.
    files: Sequence[JsonObject] = ()

    # The remaining fields are for the report, and are not part of `status --json`.
    result_folder: int | None = None
    plan_version: int = 0
    #: The name of the built-in trainer's training run.
    training_run: str | None = None
    computing_from: float | None = None
    #: When the workers were told to end.
    closing_from: float | None = None
    computing_until: float | None = None
    #: The value of -o, and when the work on that output ended.
    output: str | None = None
    merging_until: float | None = None
    #: The sum of the times that the workers took to load.
    loading_seconds: float = 0.0
    #: A command's start-up time, if spans have revealed it.
    start_up_seconds: float | None = None
    #: The lane, the start and the shard of each attempt that had not ended at `seconds`.
    unfinished: Sequence[tuple[int, float, int]] = ()


class Loading(NamedTuple):
    """A worker's start-up."""

    lane: int
    start: float
    end: float


class Success(NamedTuple):
    """An attempt that published a result. The durations are those of its receipt."""

    lane: int
    start: float
    end: float
    shard: int
    shards: int
    #: The end of the result's name, which tells this attempt from any other at the same shard.
    token: str
    records: int
    weight: int
    starting: float
    preparing: float
    waiting: float
    computing: float

    @classmethod
    def from_receipt(
        cls, lane: int, start: float, end: float, receipt: Receipt, weight: int
    ) -> "Success":
        """Describe the attempt that published a receipt, whose shards have `weight` in all."""
        return cls(
            lane,
            start,
            end,
            receipt.shard,
            receipt.shards,
            token_of(receipt.file),
            receipt.records_in,
            weight,
            round(receipt.starting_seconds, DIGITS),
            round(receipt.preparing_seconds, DIGITS),
            round(receipt.waiting_seconds, DIGITS),
            round(receipt.computing_seconds, DIGITS),
        )


class FailedAttempt(NamedTuple):
    """An attempt that failed."""

    lane: int
    start: float
    end: float
    shard: int
    cause: str


class GpuSample(NamedTuple):
    """A GPU's mean utilisation and peak memory during the time up to `end`."""

    lane: int
    end: float
    busy: float | None
    used_bytes: int
    total_bytes: int


class Retirement(NamedTuple):
    """The moment from which a device got no more work."""

    lane: int
    end: float
    reason: str


Event = Loading | Success | FailedAttempt | GpuSample | Retirement

#: The name under which each kind of event is saved.
_EVENT_NAMES: dict[type[Event], str] = {
    Loading: "loading",
    Success: "success",
    FailedAttempt: "failure",
    GpuSample: "gpu",
    Retirement: "retired",
}
_EVENT_CLASSES = {name: event_class for event_class, name in _EVENT_NAMES.items()}
_RECORD_KEYS = frozenset(member.name for member in fields(RunRecord))
_TOKEN_LENGTH = 8


def token_of(result_name: str) -> str:
    """Return the `Success.token` of the attempt that made a result."""
    return result_name[-_TOKEN_LENGTH:]


def save(job: Job, record: RunRecord) -> None:
    """Create or replace a run's record."""
    job.history.mkdir(exist_ok=True)
    storage.replace_json(job.run_record(record.name), vars(record), durable=False)


def append_events(job: Job, name: str, events: Sequence[Event]) -> None:
    """Add one line with several events to a run's file. Only that run writes to the file."""
    line = json.dumps([[_EVENT_NAMES[type(event)], *event] for event in events])
    with open(job.run_events(name), "a") as file:
        file.write(f"{line}\n")


def read_events(job: Job, record: RunRecord) -> list[Event]:
    """Return a run's events. Leave out a line that is cut off or damaged."""
    events: list[Event] = []
    with suppress(FileNotFoundError), open(job.run_events(record.name), "rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, KeyError):
                events += [_EVENT_CLASSES[kind](*values) for kind, *values in json.loads(line)]
    # A running job may have gained workers since its record was read.
    return [event for event in events if event.lane < len(record.workers)]


def read_records(job: Job) -> list[RunRecord]:
    """Return the job's records, from the oldest. Leave out any that is damaged."""
    records = []
    for name in storage.names(job.history):
        if not name.endswith(".json"):
            continue
        with suppress(OSError, ValueError, TypeError, AttributeError):
            saved = storage.read_json(job.history / name)
            record = RunRecord(**{key: saved[key] for key in _RECORD_KEYS & saved.keys()})
            if record.state == RunState.RUNNING and not _is_alive(record):
                record = replace(record, state=RunState.KILLED)
            records.append(record)
    return sorted(records, key=lambda record: record.started)


def _is_alive(record: RunRecord) -> bool:
    age = time.time() - (record.started + record.seconds)
    return age < heartbeats.MAX_AGE_SECONDS and not processes.is_orphan(record.name)


def iso_time(unix_time: float) -> str:
    """Format a time in UTC, as in 2026-01-31T12:00:00Z."""
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def describe(record: RunRecord) -> JsonObject:
    """Return a run's entry in `status --json`."""
    has_ended = record.state not in (RunState.RUNNING, RunState.KILLED)
    hosts = [record.host, *(worker["host"] for worker in record.workers)]
    return {
        "version": record.version,
        "subcommand": record.subcommand,
        "command": record.command,
        "directory": record.directory,
        "started": iso_time(record.started),
        "ended": iso_time(record.started + record.seconds) if has_ended else None,
        "state": str(record.state),
        "cause": record.cause,
        "hosts": list(dict.fromkeys(hosts)),
        "workers": list(record.workers),
        "libraries": record.libraries,
        "interpreter_libraries": record.interpreter_libraries,
        "files": list(record.files),
    }
