"""The run's end of one worker process on this host."""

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

_WAIT_SECONDS = 10
_SAMPLE_SECONDS = 30.0
_BUSY_SHARE = 0.02  # of one core; watching a command takes less
_WORKER = "gpushard.runner.workers.main"


class Channel(Protocol):
    """Replies are delivered from another thread. The last is always `Exited` or `Lost`."""

    def send(self, request: Request) -> None: ...

    def close(self, *, at_once: bool) -> None:
        """Begin to end the worker. Unless `at_once`, it has a moment to exit by itself."""

    def wait(self) -> None: ...


class LocalChannel:
    def __init__(
        self, setup: Setup | Launch, variables: dict[str, str], deliver: Callable[[Reply], None]
    ) -> None:
        their_requests, requests = os.pipe()
        replies, their_replies = os.pipe()
        self._requests = open(requests, "wb")  # noqa: SIM115
        theirs = (their_requests, their_replies)
        # -P keeps the user's directory, with its own signal.py or queue.py, off our import path.
        command = [sys.executable, "-P", "-u", "-m", _WORKER, *map(str, theirs)]
        try:
            with open(setup.log, "ab") as log:
                self._process = subprocess.Popen(
                    [*command, setup.scratch or ""],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=theirs,
                    env=variables,
                    start_new_session=True,  # Ctrl-C is for the run, which then ends its workers
                )
        finally:
            os.close(their_requests)
            os.close(their_replies)
        self._reader = threading.Thread(target=self._read, args=(replies, deliver), daemon=True)
        self._waiter = threading.Thread(target=self._reap, args=(deliver,), daemon=True)
        self._reader.start()
        self._waiter.start()
        self.send(setup)

    def send(self, request: Setup | Launch | Request) -> None:
        with suppress(BrokenPipeError):  # `Exited` is on its way
            self._requests.write(messages.encode(request))
            self._requests.flush()

    def close(self, *, at_once: bool) -> None:
        if at_once:
            self._process.terminate()
        with suppress(BrokenPipeError):
            self._requests.close()

    def wait(self) -> None:
        self._waiter.join(_WAIT_SECONDS)  # a process stuck in a driver cannot be killed

    def _read(self, descriptor: int, deliver: Callable[[Reply], None]) -> None:
        with open(descriptor, "rb") as replies:
            for line in replies:
                if line.endswith(b"\n"):
                    deliver(messages.decode(line))

    def _reap(self, deliver: Callable[[Reply], None]) -> None:
        """Until the worker ends, say now and then that it is using a CPU."""
        used = 0.0
        self._reader.join(_SAMPLE_SECONDS)
        while self._reader.is_alive() and self._process.poll() is None:
            before, used = used, processes.cpu_seconds(self._process.pid)
            if abs(used - before) > _BUSY_SHARE * _SAMPLE_SECONDS:
                deliver(Busy())
            self._reader.join(_SAMPLE_SECONDS)
        status = self._process.wait()
        self._reader.join(1)
        deliver(Exited(status))
