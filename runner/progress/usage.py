"""The totals of how a device has spent its time during a run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpushard.job import Receipt
from gpushard.runner.messages import GpuLoad


class Activities(NamedTuple):
    """An amount of time for each thing that a worker's main thread does."""

    starting: float
    preparing: float  # Waiting for the preparers.
    waiting: float  # Waiting for the input to be read.
    computing: float
    storing: float


@dataclass
class Usage:
    """One device's totals. Times are summed over the device's workers."""

    workers: set[int] = field(default_factory=set)  # The numbers of the device's slots.
    shards: int = 0
    attempts: int = 0  # Successful attempts only.
    records: int = 0
    failures: int = 0
    retired: bool = False
    busy_seconds: float = 0.0  # The whole duration of the successful attempts.
    starting_seconds: float = 0.0
    preparing_seconds: float = 0.0
    waiting_seconds: float = 0.0
    computing_seconds: float = 0.0
    other_seconds: float = 0.0  # The rest of the attempts' time, mostly for storing results.
    crowded: bool = False  # Whether the device had no room for one of its workers.

    # The remaining fields come from NVML.
    utilisation_count: int = 0  # The number of measurements of the utilisation.
    utilisation_sum: float = 0.0
    peak_bytes: int = 0
    total_bytes: int = 0

    def sample(self, load: GpuLoad) -> None:
        """Add one measurement of the GPU."""
        if load.busy is not None:
            self.utilisation_count += 1
            self.utilisation_sum += load.busy
        self.peak_bytes = max(self.peak_bytes, load.used_bytes)
        self.total_bytes = max(self.total_bytes, load.total_bytes)

    @property
    def utilisation(self) -> float | None:
        """The mean fraction of the time in which the GPU was busy, if that was measured."""
        return self.utilisation_sum / self.utilisation_count if self.utilisation_count else None

    def add(self, receipt: Receipt) -> None:
        """Add the counts and times of a successful attempt."""
        self.shards += receipt.shards
        self.attempts += 1
        self.records += receipt.records_in
        self.busy_seconds += receipt.seconds
        self.starting_seconds += receipt.starting_seconds
        self.preparing_seconds += receipt.preparing_seconds
        self.waiting_seconds += receipt.waiting_seconds
        self.computing_seconds += receipt.computing_seconds
        self.other_seconds += receipt.seconds - (
            receipt.starting_seconds
            + receipt.preparing_seconds
            + receipt.waiting_seconds
            + receipt.computing_seconds
        )

    def account_for_start_up(self, start_up: float) -> None:
        """Count `start_up` seconds of each attempt as starting time instead of computing time.

        A command's output does not always show when its start-up ended.
        """
        uncounted = start_up * self.attempts - self.starting_seconds
        moved = max(0.0, min(uncounted, self.computing_seconds))
        self.starting_seconds += moved
        self.computing_seconds -= moved

    @property
    def seconds(self) -> Activities:
        """The time spent on each activity."""
        return Activities(
            self.starting_seconds,
            self.preparing_seconds,
            self.waiting_seconds,
            self.computing_seconds,
            storing=max(0.0, self.other_seconds),
        )
