"""The worker process: load once, then attempt each shard that the run sends."""

import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn

from gpushard.base import processes, storage, storage_errors
from gpushard.job import Job, ResultFolder, plan
from gpushard.job.dependencies import Dependencies
from gpushard.job.watching import Watch
from gpushard.runner import messages
from gpushard.runner.messages import Done, Failed, Launch, Progress, Ready, Reply, Request, Setup
from gpushard.runner.workers import bytecode, failures, guardian, worker_table
from gpushard.runner.workers.attempt import attempt
from gpushard.runner.workers.context import Context, Worker
from gpushard.splitter.datasets.source import open_job

_PROGRESS_SECONDS = 0.1
_STDERR = 2  # the run has pointed it at this worker's log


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
    # Results are named after the inner guardian. The worker cannot outlive it, so once it is
    # dead, a result of that name that has no receipt will never get one.
    owner = processes.owner()
    guardian.fork_guarded(requests, replies, signal.SIGKILL, lambda: storage.remove(scratch))
    os.set_inheritable(requests, False)
    os.set_inheritable(replies, False)
    with open(requests, "rb") as incoming, open(replies, "wb") as outgoing:
        reply = _Replies(outgoing)
        first = incoming.readline()
        setup = messages.decode(first) if first else None
        if isinstance(setup, Launch):
            _become(setup)
        started = start(setup, owner, scratch, reply) if setup else None
        for line in incoming:  # if the start failed, the run decides what follows
            if started:
                reply(answer(*started, messages.decode(line)))


def _become(launch: Launch) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(launch.directory)
        variables = {"PYTHONUNBUFFERED": "1", **os.environ, **launch.variables}
        os.execvpe(launch.words[0], list(launch.words), variables)
    except OSError as error:
        sys.exit(f"{launch.words[0]} could not be started: {error.strerror}")


def start(
    setup: Setup, owner: str, scratch: Path, reply: Callable[[Reply], None]
) -> tuple[Context, Worker] | None:
    """Load the worker, and tell the run how that went. None if it failed."""
    try:
        job = Job(Path(setup.job), setup.plan_version, setup.sample)
        spec = worker_table.restore(setup.worker, job)
        kind = worker_table.kind_of(spec)
        os.environ.update({**kind.variables, **os.environ})
        with storage_errors(setup.job):
            os.chdir(spec.directory)
            source = open_job(job, plan.load(job))
        results = ResultFolder(job, setup.folder)
        watch = Watch(job, setup.generation, Dependencies.from_json(setup.dependencies))
        bytecode.remove_outdated(watch.expected.files)
        context = Context(setup, spec, source, results, watch, owner, scratch, reply)
        worker = kind.module().start(context)
    except (Exception, SystemExit) as error:
        reply(failures.describe(error, Path(setup.log), 0))
        return None
    reply(Ready(worker.note))
    return context, worker


def answer(context: Context, worker: Worker, request: Request) -> Done | Failed:
    log = Path(request.log or context.setup.log)
    log_start = 0 if request.log else os.lseek(_STDERR, 0, os.SEEK_END)
    try:
        receipt = attempt(context, worker, request)
    except (Exception, SystemExit) as error:
        return failures.describe(error, log, log_start)
    return Done(receipt.to_json() if receipt else None)


if __name__ == "__main__":
    main()
