"""Turn an exception in a worker's process into a `Failed` message for the run."""

from contextlib import suppress
from pathlib import Path

from gpushard.base import Error
from gpushard.runner.causes import describe_exit, log_tail
from gpushard.runner.messages import Failed
from gpushard.runner.workers.guest import errors


class SignalledError(Error):
    """The error for a command that was ended by a signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(describe_exit("the command", -signal_number))
        self.signal_number = signal_number


class WorkerError(Exception):
    """A failure of the user's code, with a message that is ready to be shown.

    The original exception, if it is available, is the `__cause__`.
    """


class OutdatedError(Exception):
    """Raised if a loaded worker may hold the content of a file that was edited and restored."""


class PreparerError(WorkerError):
    """The failure of a preparer on one record."""


def describe(error: BaseException, log: Path, log_start: int) -> Failed:
    """Return the message that reports `error`, with the end of the log after byte `log_start`.

    If the exception is not one of gpushard's own, also write its traceback to the log.
    """
    tail = log_tail(log, log_start)
    if isinstance(error, SignalledError):
        return Failed(str(error), log_tail=tail, signal=error.signal_number)
    if isinstance(error, Error):
        return Failed(str(error), type(error).__name__, tail)
    original = error.__cause__ if isinstance(error, WorkerError) else error
    if original is not None:
        with suppress(OSError):
            errors.log(original)
    return Failed(error_text(error), None, tail)


def error_text(error: BaseException) -> str:
    """Return the text that describes any exception to the user."""
    if isinstance(error, Error | WorkerError):
        return str(error)
    return errors.summary(error)
