"""Call a --python worker that runs in another interpreter."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from gpushard.interfaces.batch import Batch
from gpushard.runner.gpus import visibility
from gpushard.runner.workers import guardian
from gpushard.runner.workers.guest import exchange
from gpushard.runner.workers.guest_process import Guest, GuestEndedError, GuestSpec
from gpushard.runner.workers.results.forms import BatchData

#: How many batches are remembered: the current batch, and those that have been read ahead of it.
_LOOK_AHEAD = 8
#: One call sends at most two batches, while the batch that was sent ahead may still be unread.
_SHARED_FILES = 3


class OtherInterpreter:
    """A guest that has loaded the user's worker in another interpreter.

    Attributes:
        param_names: The names of the parameters that the worker took.
        reordered_its_batch: Whether the worker reordered its batch in place during the last call.
            This is detected only with `watches_order`.
    """

    def __init__(self, spec: GuestSpec, *, watches_order: bool) -> None:
        self.reordered_its_batch = False
        self._upcoming: deque[Batch[BatchData]] = deque(maxlen=_LOOK_AHEAD)
        self._sent_ahead: Batch[BatchData] | None = None
        self._sent_context: dict[str, object] = {"bam_header": None, "params": {}}
        self._guest = Guest(spec, visibility.device_variables(), _SHARED_FILES)
        with _exiting_with_guest():
            self.param_names, _ = self._guest.load(watches_order=watches_order)

    def expect(self, batch: Batch[BatchData]) -> None:
        """Note a batch that will be computed soon, so that an earlier call can send it."""
        self._upcoming.append(batch)

    def call(self, batch: Batch[BatchData], params: dict[str, object]) -> object:
        """Call the worker with a batch and its sample's keywords, and return what it returned."""
        with _exiting_with_guest():
            packed, is_reordered = self._guest.request(self._messages_for(batch, params))
        self.reordered_its_batch = is_reordered
        return exchange.unpack(packed)

    def _messages_for(self, batch: Batch[BatchData], params: dict[str, object]) -> Iterator[object]:
        """Yield the batch (unless it was sent ahead), the call request, and the next batch."""
        # Comparing `params` by value would miss that 1 and 1.0 differ.
        sent = self._sent_context
        if batch.bam_header != sent["bam_header"] or params is not sent["params"]:
            self._sent_context = {"bam_header": batch.bam_header, "params": params}
            yield self._sent_context
        if self._sent_ahead is None or self._sent_ahead.data is not batch.data:
            yield self._pack(batch)
        yield None
        self._sent_ahead = self._batch_after(batch)
        if self._sent_ahead:
            yield self._pack(self._sent_ahead)

    def _pack(self, batch: Batch[BatchData]) -> object:
        if batch.prepared is None:
            return exchange.pack(batch.data)
        pickles = [record.content for record in batch.prepared]
        return {"prepared": self._guest.attach(pickles), "sizes": list(map(len, pickles))}

    def _batch_after(self, batch: Batch[BatchData]) -> Batch[BatchData] | None:
        """Return the batch that follows `batch`, or None if no such batch has been read."""
        upcoming = self._upcoming.copy()  # The reading thread may be appending to the original.
        for earlier, later in pairwise(upcoming):
            if earlier.data is batch.data:
                return later
        return None


@contextmanager
def _exiting_with_guest() -> Iterator[None]:
    """If the other interpreter crashes, exit in the same way.

    The run then handles the crash, or an abort for lack of memory, as it does for any other worker.
    """
    try:
        yield
    except GuestEndedError as error:
        guardian.exit_as(error.status)
