"""One preparer's process, which is replaced if it crashes or hangs."""

import pickle
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpushard.base import AttemptError, UsageError, console
from gpushard.interfaces.batch import PreparedRecord
from gpushard.runner import causes
from gpushard.runner.workers.failures import PreparerError
from gpushard.runner.workers.guest import exchange, preparing, shared_files
from gpushard.runner.workers.guest.values import UnsupportedError
from gpushard.runner.workers.guest_process import Guest, GuestEndedError, GuestSpec

#: A record as the preparer returned it, or the error that the preparer raised for the record.
Prepared = PreparedRecord | PreparerError
#: The longest interval between two checks on a preparer that has not answered yet.
_MAX_TICK_SECONDS = 1.0
#: How long a preparer gets to exit by itself, so that it can flush the files that it writes.
_GRACE_SECONDS = 0.5


class ProcessLostError(Exception):
    """The error for a preparer that crashed or hung while it had a chunk of records."""


@dataclass(frozen=True)
class PreparerSpec:
    """What all preparers of one worker have in common."""

    guest: GuestSpec
    variables: Mapping[str, str]
    #: Whether a record is prepared as arrays for a model, rather than as a pickle.
    as_arrays: bool
    #: A preparer ends a chunk early once the prepared records have this many bytes.
    max_chunk_bytes: int
    #: The seconds after which a preparer counts as hung. It may be infinite.
    time_limit: float
    #: Tells the run that the worker is alive, while the worker waits for a slow preparer.
    report_alive: Callable[[], None]


class PreparerProcess:
    """A place for one preparer. Only `kill` may be called while another thread uses it."""

    def __init__(self, spec: PreparerSpec) -> None:
        self._spec = spec
        self._guest: Guest | None = None
        self._is_killed = False

    def start(self) -> tuple[list[str], str]:
        """Start the preparer. Return the names of the parameters that it took, and any warning."""
        spec = self._spec
        self._guest = Guest(spec.guest, spec.variables, shared_file_count=1)
        if self._is_killed:
            self._guest.kill()
        try:
            return self._guest.load(
                preparing={"as_arrays": spec.as_arrays, "max_bytes": spec.max_chunk_bytes}
            )
        except GuestEndedError as error:
            self.close()
            cause = causes.describe_exit("the preparer", error.status)
            raise AttemptError(f"{cause} while it was loading") from None
        except BaseException:
            self.close()
            raise

    def prepare(self, records: Sequence[object], abandoned: threading.Event) -> list[Prepared]:
        """Prepare one or more of the first records. Raise ProcessLostError on a crash or a hang.

        Once `abandoned` is set, a slow preparer is no longer waited for.
        """
        if self._guest is None:
            self.start()
        assert self._guest
        message = self._pack(self._guest, records)
        tick_seconds = min(_MAX_TICK_SECONDS, self._spec.time_limit / 4)
        waited_seconds = 0.0

        def on_tick() -> None:
            # Ticks are counted in place of reading a clock, so that a suspension does not count.
            nonlocal waited_seconds
            waited_seconds += tick_seconds
            if abandoned.is_set():
                raise ProcessLostError("the preparer's records are no longer needed")
            if waited_seconds >= self._spec.time_limit:
                raise ProcessLostError(
                    f"the preparer hung: it gave no result in {console.duration(waited_seconds)}. "
                    "If it is only slow, raise --stall-timeout"
                )
            self._spec.report_alive()

        try:
            entries, attachment = self._guest.request([message, None], tick_seconds, on_tick)
        except (GuestEndedError, ProcessLostError) as error:
            self._guest.close()
            self._guest = None
            if isinstance(error, GuestEndedError):
                error = ProcessLostError(causes.describe_exit("the preparer", error.status))
            with suppress(OSError):
                print(f"gpushard: {error}.", file=sys.stderr)
            raise error from None
        return _unpack(entries, shared_files.read(attachment))

    def kill(self) -> None:
        """End the preparer at once, together with any preparer that is still to be started."""
        self._is_killed = True
        if guest := self._guest:
            guest.kill()

    def close(self) -> None:
        """End an idle preparer."""
        if self._guest:
            self._guest.close(_GRACE_SECONDS)
            self._guest = None

    def _pack(self, guest: Guest, records: Sequence[object]) -> dict[str, object]:
        # Another interpreter may have other versions of NumPy and pathlib, whose pickles differ.
        is_packed = bool(self._spec.guest.interpreter)
        try:
            content = exchange.pack(list(records)) if is_packed else records
        except UnsupportedError as error:
            raise UsageError(f"--interpreter cannot be given {error}.") from None
        protocol = exchange.PICKLE_PROTOCOL if is_packed else pickle.HIGHEST_PROTOCOL
        attachment = guest.attach([pickle.dumps(content, protocol)])
        return {"records": attachment, "is_packed": is_packed}


def _unpack(entries: Sequence[preparing.Entry], data: memoryview) -> list[Prepared]:
    """Rebuild the records from a preparer's answer. The records share the memory of `data`."""
    outcomes: list[Prepared] = []
    start = 0
    for entry in entries:
        if isinstance(entry, str):
            outcomes.append(PreparerError(entry))
            continue
        size, length, layout = entry
        content: Any = data[start : start + size]
        start += size
        if layout is not None:
            content = preparing.from_arrays(layout, content)
            size += sum(len(text) for text in layout.values() if isinstance(text, str | bytes))
        outcomes.append(PreparedRecord(content, size, length))
    return outcomes
