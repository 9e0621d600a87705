"""The interface through which the pool reports what happens."""

from typing import Protocol

from gpushard.job import Failure, Receipt
from gpushard.runner.messages import GpuLoad, Libraries
from gpushard.runner.scheduling.slots import Slot


class Observer(Protocol):
    """A listener that shows the pool's events to the user. It cannot affect the scheduling."""

    def loaded(self, slot: Slot, seconds: float, note: str) -> None:
        """Report that a worker is ready after `seconds`. `note` is for the user, or is empty."""

    def imported(self, libraries: Libraries) -> None:
        """Report the versions of a worker's libraries."""

    def measured(self, slot: Slot, load: GpuLoad) -> None:
        """Report a measurement of a busy worker's GPUs."""

    def finished(self, slot: Slot, receipt: Receipt) -> None:
        """Report that a worker has published a result."""

    def wasted(self, slot: Slot, span: range, seconds: float, cause: str) -> None:
        """Report the time of any failed attempt, before the pool decides what is to blame."""

    def failed(self, failure: Failure, *, explain: bool) -> None:
        """Report a failed attempt at one shard. If `explain` is False, do not show it yet."""

    def halved(self, slot: Slot, span: range, cause: str) -> None:
        """Report that a span failed, and that its two halves will be tried separately."""

    def silent(self, warning: str) -> None:
        """Report that a worker has given no sign of life for a long time."""

    def retired(self, device: str, reason: str) -> None:
        """Report that a device will get no more shards in this run."""

    def crowded_out(self, slot: Slot) -> None:
        """Report that a slot is no longer used, because its device has no room for the worker."""

    def closing(self) -> None:
        """Report that the pool is about to end its workers."""

    def update(self, slots: list[Slot]) -> None:
        """Show the current state of the slots. The pool calls this several times a second."""
