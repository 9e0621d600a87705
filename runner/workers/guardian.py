"""Each worker's guardian ends all that the worker started, once the worker or its run is gone.

A parent-death signal alone would miss grandchildren.
"""

import ctypes
import os
import resource
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpushard.base import processes

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_libc = ctypes.CDLL(None)


def die_with_parent(number: int = signal.SIGTERM) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)


def adopt_orphans() -> None:
    """Keep daemons and `setsid` children among this process's descendants."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def has_children() -> bool:
    """Also reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants() -> None:
    """Ask first, then insist. Returns when none is left."""
    if has_children():
        _signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while has_children():
        time.sleep(0.005 if time.monotonic() < deadline + 1 else 0.5)
        if time.monotonic() > deadline:
            _signal_descendants(signal.SIGKILL)


def _signal_descendants(number: int) -> None:
    for pid in processes.descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def fork_guarded(requests: int, replies: int, death: int, clean_up: Callable[[], None]) -> None:
    """Return in a child process. This one stays behind to guard it, and exits as it did.

    The child gets the signal `death` if this one is killed.
    """
    run, guardian = os.getppid(), os.getpid()
    adopt_orphans()
    awaited = {signal.SIGCHLD, *_STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    worker = os.fork()
    if worker == 0:
        die_with_parent(death)
        if os.getppid() != guardian:
            os._exit(1)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return
    os.close(replies)
    wake, waker = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in awaited:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    status = _watch(worker, run, requests, wake)
    end_descendants()
    clean_up()
    exit_as(status)


def _watch(worker: int, run: int, requests: int, wake: int) -> int:
    """The worker's exit status, or minus the signal that is to end it."""
    poller = select.poll()
    poller.register(requests, 0)  # no interest in its data: only a hang-up is reported
    poller.register(wake, select.POLLIN)
    deadline = None
    while True:
        ready = dict(poller.poll(50 if deadline else 500))
        if wake in ready and (stops := set(os.read(wake, 4096)) - {signal.SIGCHLD}):
            return -stops.pop()
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
        # The parent is checked too, as a fork of the run could be holding the pipe open.
        if deadline is None and (requests in ready or os.getppid() != run):
            poller.unregister(requests)
            deadline = time.monotonic() + _GRACE_SECONDS  # an idle worker exits by itself
        if deadline and time.monotonic() > deadline:
            return -signal.SIGTERM


def exit_as(status: int) -> NoReturn:
    """End with this exit status, or by the signal that it is the negative of."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)
