"""Turn an exception in a worker's process into the `Failed` message for its run."""

from contextlib import suppress
from pathlib import Path

from gpushard.base import Error
from gpushard.runner.causes import describe_exit, log_tail
from gpushard.runner.messages import Failed
from gpushard.runner.workers.guest import errors


class SignalledError(Error):
    """A command was ended by a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(describe_exit("the command", -number))
        self.number = number


class WorkerError(Exception):
    """An exception from the user's code, which has been put into words already."""


def describe(error: BaseException, log: Path, log_start: int) -> Failed:
    tail = log_tail(log, log_start)
    if isinstance(error, SignalledError):
        return Failed(str(error), log_tail=tail, signal=error.number)
    if isinstance(error, Error):
        return Failed(str(error), type(error).__name__, tail)
    if (own := error.__cause__ if isinstance(error, WorkerError) else error) is not None:
        with suppress(OSError):
            errors.log(own)
    return Failed(error_text(error), None, tail)


def error_text(error: BaseException) -> str:
    return str(error) if isinstance(error, Error | WorkerError) else errors.summary(error)
