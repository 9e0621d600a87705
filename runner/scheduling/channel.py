"""Start a worker process on this host, and exchange messages with the worker through pipes."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from gpushard.base import processes
from gpushard.runner import messages
from gpushard.runner.messages import Busy, Exited, Launch, Reply, Request, Setup
from gpushard.runner.scheduling import connections

#: How long to wait for a worker to end.
_WAIT_SECONDS = 10
#: The interval at which a worker's CPU use is measured.
_CPU_CHECK_SECONDS = 30.0
#: A worker counts as busy above this fraction of one core. Monitoring a command takes less.
_BUSY_FRACTION = 0.02
_WORKER_MODULE = "gpushard.runner.workers.main"


class Channel(Protocol):
    """The run's connection to one worker.

    Replies are delivered from another thread. The last reply is always `Exited` or `Lost`.
    """

    def send(self, request: Request) -> None:
        """Ask the worker to compute a shard or span."""

    def close(self, *, at_once: bool) -> None:
        """Begin to end the worker. Unless `at_once` is set, let the worker exit by itself."""

    def wait(self) -> None:
        """Wait a limited time for the worker to end."""


class LocalChannel:
    """A `Channel` to a worker that is a child process of this process."""

    def __init__(
        self, setup: Setup | Launch, variables: dict[str, str], deliver: Callable[[Reply], None]
    ) -> None:
        """Start the worker.

        Args:
            setup: The first message to the worker.
            variables: The worker's whole environment.
            deliver: Called with each reply, from another thread.
        """
        request_read_end, request_write_end = os.pipe()
        reply_read_end, reply_write_end = os.pipe()
        self._requests = open(request_write_end, "wb")  # noqa: SIM115
        worker_ends = (request_read_end, reply_write_end)
        # -P keeps the user's directory off the import path, as it may hold a signal.py or queue.py.
        command = [sys.executable, "-P", "-u", "-m", _WORKER_MODULE, *map(str, worker_ends)]
        try:
            with open(setup.log, "ab") as log:
                self._process = subprocess.Popen(
                    [*command, setup.scratch or ""],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=worker_ends,
                    env=variables,
                    # Ctrl-C must reach only the run, which then ends its workers.
                    start_new_session=True,
                )
        finally:
            os.close(request_read_end)
            os.close(reply_write_end)
        self._reader = threading.Thread(
            target=self._read_replies, args=(reply_read_end, deliver), daemon=True
        )
        self._watcher = threading.Thread(target=self._watch_process, args=(deliver,), daemon=True)
        self._ended = threading.Event()
        self._observer = None
        if isinstance(setup, Launch) and setup.ports:
            arguments = (self._process.pid, setup.ports, self._ended, deliver)
            self._observer = threading.Thread(
                target=connections.report, args=arguments, daemon=True
            )
            self._observer.start()
        self._reader.start()
        self._watcher.start()
        self.send(setup)

    def send(self, request: Setup | Launch | Request) -> None:
        """Send a message. If the worker has ended, do nothing, as `Exited` will be delivered."""
        with suppress(BrokenPipeError):
            self._requests.write(messages.encode(request))
            self._requests.flush()

    def close(self, *, at_once: bool) -> None:
        """Close the request pipe, so that the worker exits. With `at_once`, also send SIGTERM."""
        if at_once:
            self._process.terminate()
        with suppress(BrokenPipeError):
            self._requests.close()

    def wait(self) -> None:
        """Wait for the worker to end, but not for ever: a process stuck in a driver cannot die."""
        self._watcher.join(_WAIT_SECONDS)

    def _read_replies(self, descriptor: int, deliver: Callable[[Reply], None]) -> None:
        with open(descriptor, "rb") as replies:
            for line in replies:
                if line.endswith(b"\n"):  # A worker that is killed may leave half a line.
                    deliver(messages.decode(line))

    def _watch_process(self, deliver: Callable[[Reply], None]) -> None:
        """Deliver `Busy` for each interval in which the worker used a CPU, and finally `Exited`."""
        previous_cpu_seconds = 0.0
        self._reader.join(_CPU_CHECK_SECONDS)
        while self._reader.is_alive() and self._process.poll() is None:
            cpu_seconds = processes.cpu_seconds(self._process.pid)
            if abs(cpu_seconds - previous_cpu_seconds) > _BUSY_FRACTION * _CPU_CHECK_SECONDS:
                deliver(Busy())
            previous_cpu_seconds = cpu_seconds
            self._reader.join(_CPU_CHECK_SECONDS)
        status = self._process.wait()
        self._reader.join(timeout=1)  # Let the worker's last replies be delivered first.
        self._ended.set()
        if self._observer:
            self._observer.join()
        deliver(Exited(status))
