"""The worker process: load once, then attempt each shard that the run sends."""

import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from gpushard.base import processes, storage
from gpushard.base.errors import storage_errors
from gpushard.job import plan
from gpushard.job.paths import Job
from gpushard.job.results import ResultFolder
from gpushard.runner import causes, messages
from gpushard.runner.messages import Done, Failed, Progress, Ready, Reply, Setup
from gpushard.runner.workers import guardian, kinds
from gpushard.runner.workers.attempt import Context, attempt
from gpushard.runner.workers.files import WorkerFile
from gpushard.splitter.kinds import open_source

_PROGRESS_SECONDS = 0.1


class _Replies:
    """Sends replies from any thread, thinning out progress."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._next_progress = 0.0
        self._started = False

    def __call__(self, reply: Reply) -> None:
        with self._lock:
            if isinstance(reply, Progress):
                if time.monotonic() < self._next_progress and reply.started == self._started:
                    return
                self._next_progress = time.monotonic() + _PROGRESS_SECONDS
                self._started = reply.started
            self._pipe.write(messages.encode(reply))
            self._pipe.flush()


def main() -> None:
    requests, replies = int(sys.argv[1]), int(sys.argv[2])
    parent = Path(sys.argv[3] or tempfile.gettempdir()).absolute()
    scratch = storage.temporary(parent)
    # Two guardians, so that either can be killed. Ray kills an ended actor's direct children.
    guardian.fork_guarded(requests, replies, signal.SIGTERM, lambda: storage.remove(scratch))
    owner = processes.owner()  # of results: once this guardian is dead, none can be published
    guardian.fork_guarded(requests, replies, signal.SIGKILL, lambda: storage.remove(scratch))
    os.set_inheritable(requests, False)
    os.set_inheritable(replies, False)
    with open(requests, "rb") as incoming, open(replies, "wb") as outgoing:
        if first := incoming.readline():
            _serve(messages.decode(first), owner, scratch, incoming, _Replies(outgoing))


def _serve(setup: Setup, owner: str, scratch: Path, incoming: BinaryIO, reply: _Replies) -> None:
    log = Path(setup.log)
    try:
        with storage_errors(setup.job):
            context = _context(setup, owner, scratch, reply)
        worker = kinds.kind_of(context.worker).module().start(context)
    except (Exception, SystemExit) as error:
        reply(causes.describe(error, log, 0))
        incoming.read()  # the run decides what follows
        return
    reply(Ready())
    for line in incoming:
        request = messages.decode(line)
        log_start = os.lseek(sys.stderr.fileno(), 0, os.SEEK_END) if not request.log else 0
        outcome: Done | Failed
        try:
            receipt = attempt(context, worker, request)
            outcome = Done(asdict(receipt) if receipt else None)
        except (Exception, SystemExit) as error:
            outcome = causes.describe(error, Path(request.log or log), log_start)
        reply(outcome)


def _context(setup: Setup, owner: str, scratch: Path, reply: _Replies) -> Context:
    job = Job(Path(setup.job))
    worker = kinds.restore(setup.worker)
    os.chdir(worker.directory)
    source = open_source(job, plan.load(job))
    files = [WorkerFile(**file) for file in setup.files]
    return Context(
        setup, worker, source, ResultFolder(job, setup.folder), files, owner, scratch, reply
    )


if __name__ == "__main__":
    main()
