"""gpushard's exceptions, each with the exit status that it causes."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base class of gpushard's errors.

    The message is written for the user. `exit_status` is the status with which the command line
    would exit: 2 if the request or the input is wrong, and 1 for any other failure.
    """

    exit_status = 1


class UsageError(Error):
    """The request cannot be carried out as given."""

    exit_status = 2


class InputError(UsageError):
    """The data are unreadable or malformed, so another attempt would fail in the same way."""


class ChangedError(UsageError):
    """The input or the worker is no longer the one that the job's results came from."""


class UnexplainedChangeError(ChangedError):
    """A file that the worker names changed during the run, and no worker was seen to write it."""


class StorageError(Error):
    """The file system refused a read or a write."""


class AttemptError(Error):
    """One attempt at a shard failed; another might succeed."""


class IncompleteError(Error):
    """Some shards have no result."""


class DamagedError(IncompleteError):
    """Results failed verification. They are now marked, so the next run computes them again."""


_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EFBIG: "Raise the file size limit (ulimit -f) or use another file system",
    errno.EROFS: "Use a folder that can be written",
    errno.EACCES: "Check the permissions",
    errno.EPERM: "Check the permissions",
}
#: The error numbers that mean a fault of the file system. The three that are left out can come
#: from a damaged file, for example when a library seeks to an absurd offset.
_SYSTEM_FAULTS = errno.errorcode.keys() - {errno.EINVAL, errno.EOVERFLOW, errno.ENOMEM}


@contextmanager
def storage_errors(place: object) -> Iterator[None]:
    """Convert an OSError to a `StorageError` that suggests a remedy.

    The message names `place` if the OSError names no file, as happens with a failed write.
    """
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the file system")
        raise StorageError(
            f"{error.filename or place}: {error.strerror or error}. "
            f"{remedy}, then repeat the command; finished shards are kept."
        ) from error


@contextmanager
def reading(
    place: object, other_cause: str = "", *, unless: Callable[[Exception], bool] | None = None
) -> Iterator[None]:
    """Convert whatever a library raises for an unreadable file to an `InputError`.

    Args:
        place: The file, or the part of the file, that is being read.
        other_cause: A possible cause to mention beside damage to the file.
        unless: Returns True if an exception is not the file's fault. It is then raised unchanged.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS:
            raise
        if unless and unless(error):
            raise
        causes = "cut off or damaged"
        if other_cause:
            causes += f", or {other_cause}"
        detail = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"{place} cannot be read ({detail}). It may be {causes}.") from error
