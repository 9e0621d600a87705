"""End every process that a worker started, once the worker or its run is gone.

A guardian is a parent process of the worker that does nothing else. Linux's parent-death signal
would not be enough, because that signal does not reach grandchildren.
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

# Options of prctl(2).
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

#: How long a process gets to exit by itself before it is ended.
_GRACE_SECONDS = 1.0
#: A process that survives SIGKILL for this long is stuck, and is then checked less often.
_STUCK_SECONDS = 1.0
_REAP_POLL_SECONDS = 0.005
_STUCK_POLL_SECONDS = 0.5
_IDLE_POLL_MILLISECONDS = 500
_GRACE_POLL_MILLISECONDS = 50
#: A shell reports death by signal N as the exit status 128 + N.
_SHELL_SIGNAL_BASE = 128
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_libc = ctypes.CDLL(None)


def die_with_parent(signal_number: int = signal.SIGTERM) -> None:
    """Ask Linux to send this process a signal when its parent ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that daemons and `setsid` cannot escape."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def has_children() -> bool:
    """Reap the child processes that have ended, and return whether any others remain."""
    try:
        while True:
            ended_pid, _ = os.waitpid(-1, os.WNOHANG)
            if not ended_pid:
                return True
    except ChildProcessError:
        return False


def end_descendants() -> None:
    """Send all descendants SIGTERM, and SIGKILL after a grace period. Wait until none is left."""
    if has_children():
        _signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while has_children():
        is_stuck = time.monotonic() >= deadline + _STUCK_SECONDS
        time.sleep(_STUCK_POLL_SECONDS if is_stuck else _REAP_POLL_SECONDS)
        if time.monotonic() > deadline:
            _signal_descendants(signal.SIGKILL)


def _signal_descendants(signal_number: int) -> None:
    for pid in processes.descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)


def fork_guarded(
    request_fd: int, reply_fd: int, death_signal: int, clean_up: Callable[[], None]
) -> None:
    """Fork, and return only in the child. The calling process becomes the child's guardian.

    The guardian waits until the child or the run is gone, and ends all of its own descendants. It
    then exits with the child's status.

    Args:
        request_fd: The pipe from the run. A hang-up on this pipe shows that the run is gone.
        reply_fd: The pipe to the run. Only the child keeps it open.
        death_signal: The signal that the child gets if the guardian is killed.
        clean_up: What the guardian calls just before it exits.
    """
    run_pid = os.getppid()
    guardian_pid = os.getpid()
    adopt_orphans()
    # These signals stay blocked until each of the two processes has set its handlers.
    awaited_signals = {signal.SIGCHLD, *_STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited_signals)
    worker_pid = os.fork()
    if worker_pid == 0:
        _set_up_child(guardian_pid, death_signal)
        return
    os.close(reply_fd)
    signal_fd = _open_signal_pipe(awaited_signals)
    status = _wait_for_end(worker_pid, run_pid, request_fd, signal_fd)
    end_descendants()
    clean_up()
    exit_as(status)


def _set_up_child(guardian_pid: int, death_signal: int) -> None:
    """Tie the new child's life to its guardian, and restore the default handling of signals."""
    die_with_parent(death_signal)
    if os.getppid() != guardian_pid:  # The guardian died too early to trigger the signal.
        os._exit(1)
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _open_signal_pipe(signals: set[signal.Signals]) -> int:
    """Unblock all signals, and return a pipe that gets a byte when one of `signals` arrives."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    for signal_number in signals:
        signal.signal(signal_number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return read_fd


def _wait_for_end(worker_pid: int, run_pid: int, request_fd: int, signal_fd: int) -> int:
    """Wait until the worker exits, and return its exit status.

    If the guardian is told to stop, or the run is gone, return a negated signal number instead.
    """
    poller = select.poll()
    poller.register(request_fd, 0)  # With an empty event mask, only a hang-up is reported.
    poller.register(signal_fd, select.POLLIN)
    deadline = None
    while True:
        timeout = _GRACE_POLL_MILLISECONDS if deadline else _IDLE_POLL_MILLISECONDS
        ready_fds = dict(poller.poll(timeout))
        if signal_fd in ready_fds:
            stop_signals = set(os.read(signal_fd, 4096)) - {signal.SIGCHLD}
            if stop_signals:
                return -stop_signals.pop()
        status = _reap_children(worker_pid)
        if status is not None:
            return status
        # The parent is checked too, because a fork of the run could be holding the pipe open.
        if deadline is None and (request_fd in ready_fds or os.getppid() != run_pid):
            poller.unregister(request_fd)
            deadline = time.monotonic() + _GRACE_SECONDS  # An idle worker exits by itself.
        if deadline and time.monotonic() > deadline:
            return -signal.SIGTERM


def _reap_children(worker_pid: int) -> int | None:
    """Reap ended children. Return the worker's exit status, or None if the worker still runs."""
    while True:
        ended_pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if not ended_pid:
            return None
        if ended_pid == worker_pid:
            return os.waitstatus_to_exitcode(wait_status)


def exit_as(status: int) -> NoReturn:
    """Exit with `status`. If it is negative, die by the signal with the number `-status`."""
    if status >= 0:
        os._exit(status)
    signal_number = -status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    os._exit(_SHELL_SIGNAL_BASE + signal_number)
