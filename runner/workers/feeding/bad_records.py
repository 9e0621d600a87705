"""Find the record that makes a batch fail, and confirm that the record is really the cause."""

import errno
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from gpushard.base import AttemptError, Error, InputError
from gpushard.base.console import count
from gpushard.interfaces.batch import Batch
from gpushard.job.skipped import Skip
from gpushard.models.runtimes import faults
from gpushard.runner.workers import terminal
from gpushard.runner.workers.failures import PreparerError, WorkerError, error_text

#: Takes the place of the results of a skipped record.
LEFT_OUT = object()
#: The error numbers that indicate a problem with the host, and never with a record.
_HOST_ERRNOS = (
    errno.EIO,
    errno.ENOMEM,
    errno.ENFILE,
    errno.EMFILE,
    errno.ENOSPC,
    errno.ESTALE,
    errno.EDQUOT,
)
#: Matches such a number in an exception's text, as in "[Errno 28]".
_HOST_FAULT = re.compile(rf"\[Errno (?:{'|'.join(map(str, _HOST_ERRNOS))})\]")


class BadRecordFinder:
    """A search for the bad records in the failed batches of one worker.

    Args:
        compute: The function that computes a batch, or raises.
        max_skipped: The value of --skip-bad. If it is 0, the first bad record ends the attempt.
    """

    def __init__(self, compute: Callable[[Batch[object]], object], max_skipped: int) -> None:
        self._compute = compute
        self._max_skipped = max_skipped
        #: A record that was computed successfully. It shows whether the worker still works.
        self._good_record: Batch[object] | None = None
        #: Failed records that cannot be confirmed as bad until some record has succeeded.
        self._suspects: list[Batch[object]] = []
        #: The skipped records of the current shard.
        self.skips: list[Skip] = []

    @property
    def is_over_limit(self) -> bool:
        """Whether the current shard has more bad records than --skip-bad allows."""
        return len(self.skips) > self._max_skipped

    def begin_shard(self) -> None:
        """Forget the previous shard's bad records."""
        self.skips = []
        self._suspects = []

    def note_success(self, batch: Batch[object]) -> None:
        """Note that a batch was computed, and check any suspects that are still unconfirmed."""
        # A tile is not kept, because tiles are large and are never skipped.
        if not self._good_record and not batch.fit:
            # The record is prepared again for each use, to test the preparer too.
            self._good_record = replace(batch.part(0, 1), prepared=None)
        self._confirm_suspects()

    def may_blame_a_record(self, error: Exception) -> bool:
        """Return whether a batch that failed with `error` should be searched for a bad record."""
        if terminal.is_attached() and not self._max_skipped:
            return False  # The search would repeat the user's prints and breakpoints.
        if isinstance(error, Error):
            # gpushard's own errors name their record already, so only --skip-bad needs a search.
            return bool(self._max_skipped) and isinstance(error, AttemptError | InputError)
        message = f"{type(error).__name__}: {error}"
        if _HOST_FAULT.search(message):
            return False
        # A preparer has no GPU, so if it runs out of memory, its record is too large.
        return isinstance(error, PreparerError) or not faults.is_device_error(message)

    def bisect(
        self, batch: Batch[object], error: Exception
    ) -> Iterator[tuple[Batch[object], object]]:
        """Halve a failed batch repeatedly, and yield each part with its results or `LEFT_OUT`.

        `error` is the exception that the batch failed with.
        """
        halves = [] if batch.fault else batch.halves()
        if not halves:
            self._skip(batch, error)
            yield batch, LEFT_OUT
            return
        any_half_failed = False
        for half in halves:
            if self.is_over_limit:
                return
            computed, half_error = self._try_compute(half)
            if half_error:
                any_half_failed = True
                yield from self.bisect(half, half_error)
            else:
                self.note_success(half)
                yield half, computed
        if not any_half_failed:
            raise explained_error(
                error,
                f"That was for the {count(batch.count, 'record')} from {batch.locate(0)}, but "
                "each half of that batch works on its own, so no one record is to blame",
            )

    def finish_shard(self, other_records: Iterable[Batch[object]]) -> None:
        """Raise if records were skipped although the worker cannot compute any record at all.

        If no record has succeeded yet, first try `other_records`, which come from other shards.
        """
        if not self.skips or self._good_record:
            return
        for record in other_records:
            if not record.fault and not self._error_for(record):
                self.note_success(record)
                break
        if not self._good_record:
            raise WorkerError(
                f"{self.skips[0].cause}. That was for {self.skips[0].place}. No record has worked, "
                "so none is skipped"
            )

    def _skip(self, batch: Batch[object], error: Exception) -> None:
        """Skip a failed record or group. Without --skip-bad, raise an error that names it."""
        place = batch.locate(0)
        if not self._max_skipped:
            if batch.count > 1:
                place = f"the group that begins at {place}"
            advice = ". Use --skip-bad N to skip bad records" if self._good_record else ""
            raise explained_error(error, f"That was for {place}{advice}")
        cause = error_text(error).rstrip(".").removeprefix(f"{place}: ")
        assert batch.positions
        for offset, position in enumerate(batch.positions):
            self.skips.append(Skip(position, batch.locate(offset), cause))
        if not batch.fault:  # A record that cannot be parsed needs no confirmation.
            self._suspects.append(batch)
        self._confirm_suspects()

    def _confirm_suspects(self) -> None:
        """Raise unless each suspect fails again, and the good record succeeds right after it."""
        while self._good_record and self._suspects:
            suspect = self._suspects.pop()
            if not self._error_for(suspect):
                raise WorkerError(
                    f"{self.skips[-1].cause}. That was for {suspect.locate(0)}, which worked on a "
                    "second try, so it is not skipped"
                )
            if error := self._error_for(self._good_record):
                place = self._good_record.locate(0)
                raise explained_error(
                    error,
                    f"That was for {place}, which had worked before. The records are not the "
                    "cause, so none is skipped",
                )

    def _error_for(self, batch: Batch[object]) -> Exception | None:
        """Compute a batch only to see whether it fails. Return the error, or None on success."""
        _, error = self._try_compute(batch)
        return error

    def _try_compute(self, batch: Batch[object]) -> tuple[object, Exception | None]:
        """Return (results, None) or (None, error). Raise if a record cannot be the cause."""
        try:
            return self._compute(batch), None
        except Exception as error:
            if not self.may_blame_a_record(error):
                raise
            return None, error


def explained_error(error: Exception, explanation: str) -> WorkerError:
    """Return an error whose message is the text of `error`, followed by `explanation`."""
    failure = WorkerError(f"{error_text(error).rstrip('.')}. {explanation}")
    # The cause's traceback goes to the log, which helps only for an exception in the user's code.
    failure.__cause__ = None if isinstance(error, Error | WorkerError) else error
    return failure
