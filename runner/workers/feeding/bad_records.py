"""Find the record that makes a batch fail, and make sure that the record is to blame."""

import errno
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpushard.base import AttemptError, Error, InputError
from gpushard.base.console import count
from gpushard.interfaces.batch import Batch
from gpushard.job.skipped import Skip
from gpushard.models.runtimes import faults
from gpushard.runner.workers.failures import WorkerError, error_text

#: What stands for the results of a record that is left out.
LEFT_OUT = object()
_HOST_ERRORS = (errno.EIO, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.ENOSPC, errno.ESTALE)
_HOST_FAULT = re.compile(rf"\[Errno (?:{'|'.join(map(str, (*_HOST_ERRORS, errno.EDQUOT)))})\]")


class BadRecordFinder:
    """One for each worker. With `most` at 0, the first bad record ends the attempt."""

    def __init__(self, call: Callable[[Batch[Any]], Any], most: int) -> None:
        self._call = call
        self._most = most
        self._good: Batch[Any] | None = None  # a record that has worked
        self._suspects: list[Batch[Any]] = []  # that failed before any had worked
        self.skips: list[Skip] = []  # of the present shard

    @property
    def is_full(self) -> bool:
        return len(self.skips) > self._most

    def begin(self) -> None:
        self.skips, self._suspects = [], []

    def worked(self, batch: Batch[Any]) -> None:
        if not self._good and not batch.fit:  # a tile is large, and is never skipped
            self._good = batch.part(0, 1)
        self._confirm()

    def may_blame_a_record(self, error: Exception) -> bool:
        """Our own errors name their record already, so they are sifted only for --skip-bad."""
        if isinstance(error, Error):
            return bool(self._most) and isinstance(error, AttemptError | InputError)
        text = f"{type(error).__name__}: {error}"
        return not (faults.is_of_device(text) or _HOST_FAULT.search(text))

    def sift(
        self, batch: Batch[Any], position: int, error: Exception
    ) -> Iterator[tuple[Batch[Any], Any]]:
        """The parts of a batch that failed, each with its results or `LEFT_OUT`.

        `position` is that of the batch's first record in its shard.
        """
        if batch.fault or not (halves := batch.halves()):
            self._leave_out(batch, position, error)
            yield batch, LEFT_OUT
            return
        is_explained = False
        for half in halves:
            if self.is_full:
                return
            computed, again = self._try(half)
            if again:
                is_explained = True
                yield from self.sift(half, position, again)
            else:
                self.worked(half)
                yield half, computed
            position += half.count
        if not is_explained:
            raise _failure(
                error,
                f"That was for the {count(batch.count, 'record')} from {batch.locate(0)}, and "
                "each half of them works, so no one record is to blame",
            )

    def finish(self, elsewhere: Iterable[Batch[Any]]) -> None:
        """If nothing has worked yet, the batches from other shards show whether anything does."""
        for batch in elsewhere if self.skips and not self._good else ():
            if not batch.fault and not self._try(batch)[1]:
                self.worked(batch)
                break
        if self.skips and not self._good:
            raise WorkerError(
                f"{self.skips[0].cause}. That was for {self.skips[0].place}. No record has worked, "
                "so none is skipped"
            )

    def _leave_out(self, batch: Batch[Any], position: int, error: Exception) -> None:
        if not self._most:
            what = "the group that begins at " if batch.count > 1 else ""
            advice = ". --skip-bad N would leave it out" if self._good else ""
            raise _failure(error, f"That was for {what}{batch.locate(0)}{advice}")
        cause = error_text(error).rstrip(".").removeprefix(f"{batch.locate(0)}: ")
        self.skips += [Skip(position + at, batch.locate(at), cause) for at in range(batch.count)]
        self._suspects += [] if batch.fault else [batch]
        self._confirm()

    def _confirm(self) -> None:
        """A record is bad if it fails again, and one that has worked still does just after."""
        while self._good and self._suspects:
            suspect = self._suspects.pop()
            if not self._try(suspect)[1]:
                raise WorkerError(
                    f"{self.skips[-1].cause}. That was for {suspect.locate(0)}, which then "
                    "worked, so it is not skipped"
                )
            if error := self._try(self._good)[1]:
                place = self._good.locate(0)
                raise _failure(error, f"That was for {place}, which had worked, so none is skipped")

    def _try(self, batch: Batch[Any]) -> tuple[Any, Exception | None]:
        """The results, or the error if a record may be to blame for it."""
        try:
            return self._call(batch), None
        except Exception as error:
            if not self.may_blame_a_record(error):
                raise
            return None, error


def _failure(error: Exception, remark: str) -> WorkerError:
    failure = WorkerError(f"{error_text(error).rstrip('.')}. {remark}")
    failure.__cause__ = None if isinstance(error, Error | WorkerError) else error
    return failure
