"""The entry point of a worker's process: load once, then attempt each shard that the run sends."""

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
from gpushard.base.remote import downloads
from gpushard.job import Job, ResultFolder, plan
from gpushard.job.dependencies import Dependencies, Role
from gpushard.job.watching import Watch
from gpushard.runner import messages
from gpushard.runner.messages import (
    Done,
    Failed,
    Launch,
    Outdated,
    Progress,
    Ready,
    Reply,
    Request,
    Setup,
)
from gpushard.runner.workers import bytecode, failures, guardian, versions, worker_table
from gpushard.runner.workers.attempt import attempt
from gpushard.runner.workers.context import Context, Worker
from gpushard.splitter.datasets.source import open_job

#: The shortest time between two progress messages.
_PROGRESS_SECONDS = 0.1
#: The run has redirected standard error to this worker's log.
_STDERR_FD = 2


class _ReplySender:
    """A thread-safe function that sends replies to the run, and drops excess `Progress` replies."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._next_progress_time = 0.0
        self._started = False  # The value of `started` in the last progress message.

    def __call__(self, reply: Reply) -> None:
        with self._lock:
            if isinstance(reply, Progress):
                is_too_soon = time.monotonic() < self._next_progress_time
                if is_too_soon and reply.started == self._started:
                    return
                self._next_progress_time = time.monotonic() + _PROGRESS_SECONDS
                self._started = reply.started
            self._pipe.write(messages.encode(reply))
            self._pipe.flush()


def main() -> None:
    """Start the guardians, and then serve the run's requests until the run closes the pipe.

    The command-line arguments are the file descriptors for requests and for replies, and the value
    of --scratch, which may be empty.
    """
    request_fd = int(sys.argv[1])
    reply_fd = int(sys.argv[2])
    scratch_parent = Path(sys.argv[3] or tempfile.gettempdir()).absolute()
    scratch = storage.temporary(scratch_parent)

    def clean_up() -> None:
        storage.remove(scratch)
        storage.remove(downloads.folder_beside(scratch))

    # There are two guardians, so that one still cleans up if the other is killed. Ray, for example,
    # kills the direct children of an actor that has ended.
    guardian.fork_guarded(request_fd, reply_fd, signal.SIGTERM, clean_up)
    # Results are named after the inner guardian, which the worker cannot outlive. So once that
    # guardian is dead, any of its results that has no receipt will never be published.
    owner = processes.owner()
    guardian.fork_guarded(request_fd, reply_fd, signal.SIGKILL, clean_up)
    os.set_inheritable(request_fd, False)  # noqa: FBT003 (positional only)
    os.set_inheritable(reply_fd, False)  # noqa: FBT003
    with open(request_fd, "rb") as requests, open(reply_fd, "wb") as replies:
        _serve(requests, _ReplySender(replies), owner, scratch)


def _serve(requests: BinaryIO, reply: Callable[[Reply], None], owner: str, scratch: Path) -> None:
    """Start what the first message asks for, and then answer each further message."""
    first_line = requests.readline()
    if not first_line:
        return
    setup = messages.decode(first_line)
    if isinstance(setup, Launch):
        _execute(setup)
    started = start(setup, owner, scratch, reply)
    # After a failed start the process keeps waiting, because the run decides what happens next.
    for line in requests:
        if started:
            context, worker = started
            reply(answer(context, worker, messages.decode(line)))
    if started:
        _, worker = started
        worker.close()


def _execute(launch: Launch) -> NoReturn:
    """Replace this process with the program that `launch` names."""
    # Python ignores these signals, and the program would inherit that.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        os.chdir(launch.directory)
        variables = {"PYTHONUNBUFFERED": "1", **os.environ, **launch.variables}
        environment = {name: value for name, value in variables.items() if value is not None}
        os.execvpe(launch.words[0], list(launch.words), environment)
    except OSError as error:
        sys.exit(f"{launch.words[0]} could not be started: {error.strerror}")


def start(
    setup: Setup, owner: str, scratch: Path, reply: Callable[[Reply], None]
) -> tuple[Context, Worker] | None:
    """Load the worker, and reply with `Ready` or `Failed`. Return None if loading failed."""
    downloads.use_folder(downloads.folder_beside(scratch))
    try:
        job = Job(Path(setup.job), setup.plan_version, setup.sample)
        spec = worker_table.restore(setup.worker, job)
        kind = worker_table.kind_of(spec)
        for name, value in kind.default_environment.items():
            os.environ.setdefault(name, value)
        with storage_errors(setup.job):
            os.chdir(spec.directory)
            source = open_job(job, plan.load(job))
        results = ResultFolder(job, setup.folder)
        watch = Watch(job, setup.generation, Dependencies.from_json(setup.dependencies))
        bytecode.remove_outdated(watch.expected.files)
        context = Context(setup, spec, source, results, watch, owner, scratch, reply)
        code = (file for file in watch.expected.files if file.role is not Role.DATA)
        context.last_stamps.update({file.name: file.current_stamp() for file in code})
        worker = kind.module().start(context)
    except (Exception, SystemExit) as error:
        reply(failures.describe(error, Path(setup.log), log_start=0))
        return None
    reply(versions.collect())
    reply(Ready(worker.note))
    return context, worker


def answer(context: Context, worker: Worker, request: Request) -> Done | Failed | Outdated:
    """Attempt the requested shard, and return the reply for the run."""
    if request.log:
        log = Path(request.log)
        log_start = 0
    else:
        # The log also has the output of earlier shards, which a failure should not show.
        log = Path(context.setup.log)
        log_start = os.lseek(_STDERR_FD, 0, os.SEEK_END)
    module_count = len(sys.modules)
    try:
        receipt = attempt(context, worker, request)
    except failures.OutdatedError:
        return Outdated()
    except (Exception, SystemExit) as error:
        return failures.describe(error, log, log_start)
    finally:
        # A worker may import its libraries only when it is called.
        if len(sys.modules) != module_count or versions.have_guests_imported():
            context.reply(versions.collect())
    return Done(receipt.to_json() if receipt else None)


if __name__ == "__main__":
    main()
