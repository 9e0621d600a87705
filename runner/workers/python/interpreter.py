"""Call a --python worker that runs in another interpreter.

`guest/serving.py` is the other end of the pipes, and describes the messages.
"""

import fcntl
import os
import pickle
import shlex
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, UsageError
from gpushard.interfaces.batch import Batch
from gpushard.job import WorkerSpec
from gpushard.runner import causes
from gpushard.runner.gpus import visibility
from gpushard.runner.workers import failures, guardian, guest
from gpushard.runner.workers.guest import exchange
from gpushard.runner.workers.guest.values import UnsupportedError
from gpushard.runner.workers.results.forms import BatchData

#: The modules of `guest` that are sent to the other interpreter. Each may import earlier ones.
_GUEST_MODULES = ("errors", "values", "exchange", "loading", "writes", "serving")
_PIPE_BYTES = 1 << 20
_STDERR_FD = 2
#: How many batches are remembered: the current batch, and those that have been read ahead of it.
_LOOK_AHEAD = 5
#: How long to wait for the exit status of an interpreter that has stopped answering.
_EXIT_SECONDS = 5
#: The code for `python -c`. It reads the real program from standard input, as a string literal.
_BOOTSTRAP = "import sys; exec(eval(sys.stdin.readline() or sys.exit('Its input is closed.')))"
#: The real program, which loads the sources of `_GUEST_MODULES` as the package `_gpushard`. It is
#: valid Python 2 as well, so that Python 2 can report that it is too old.
_PROGRAM = """
import sys, types
if sys.version_info < (3, 7):
    sys.exit("It is Python %%d.%%d." %% sys.version_info[:2])
sys.path[:] = [path for path in sys.path if path]  # The user's folder may have its own select.py.
package = sys.modules["_gpushard"] = types.ModuleType("_gpushard")
for name, source in %a:
    module = sys.modules["_gpushard." + name] = types.ModuleType("_gpushard." + name)
    module.__package__ = "_gpushard"
    setattr(package, name, module)
    exec(compile(source, "<gpushard %%s>" %% name, "exec"), vars(module))
package.serving.main()
"""
#: The exception to raise for each kind of failure that the other interpreter reports.
_ERRORS_BY_OUTCOME: dict[str, type[BaseException]] = {
    "misnamed": UsageError,
    "unsupported": UnsupportedError,
    "exited": SystemExit,
    "raised": failures.WorkerError,
}


def command(worker: WorkerSpec, interpreter: str) -> list[str]:
    """Return the command that starts the other interpreter.

    `interpreter` is the value of --interpreter: an executable, an environment's folder, or a
    command line.
    """
    path = worker.path(os.path.expanduser(interpreter))
    if os.path.isdir(path):
        for name in ("bin/python", "bin/python3"):
            if shutil.which(path / name):
                return [str(path / name)]
        if not shutil.which(interpreter):
            raise UsageError(f"--interpreter {interpreter} is a folder without a bin/python.")
    try:
        program, *arguments = [interpreter] if os.path.isfile(path) else shlex.split(interpreter)
    except ValueError:
        raise UsageError(
            f"--interpreter {interpreter!r} is not a whole command line. Check its quotes."
        ) from None
    if os.sep in program:
        program = str(worker.path(os.path.expanduser(program)))
    executable = shutil.which(program)
    if not executable and not arguments:  # It may be a file in the working directory.
        executable = shutil.which(str(path))
    if not executable:
        raise UsageError(f"--interpreter: there is no program or environment {program}.")
    is_conda_run = Path(program).name == "conda" and "run" in arguments
    if is_conda_run and "--no-capture-output" not in arguments and "--live-stream" not in arguments:
        raise UsageError("--interpreter: `conda run` needs --no-capture-output.")
    return [executable, *arguments]


class OtherInterpreter:
    """A subprocess that has loaded the user's worker in another interpreter.

    Args:
        worker: The worker's options and directory.
        interpreter: The value of --interpreter.
        on_write: Called with each path in `settings["watched"]` that the worker writes.
        settings: The settings for `guest.serving.main`.

    Attributes:
        reordered_its_batch: Whether the worker reordered its batch in place during the last call.
            This is detected only if `settings["watches_order"]` is True.
    """

    def __init__(
        self,
        worker: WorkerSpec,
        interpreter: str,
        on_write: Callable[[str], None],
        **settings: object,
    ) -> None:
        self.reordered_its_batch = False
        self._on_write = on_write
        self._upcoming: deque[Batch[BatchData]] = deque(maxlen=_LOOK_AHEAD)
        self._sent_ahead: Batch[BatchData] | None = None
        self._log = open(_STDERR_FD, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._process = _start_process(worker, interpreter)
        assert self._process.stdin and self._process.stdout
        self._calls = self._process.stdin
        self._answers = self._process.stdout
        self._send_program(interpreter)
        settings["directory"] = worker.directory
        settings["variables"] = visibility.device_variables()
        self._request([settings])

    def track_upcoming(
        self, batches: Iterable[Batch[BatchData]], size: int
    ) -> Iterator[Batch[BatchData]]:
        """Cut the batches to the `size` of one call, and yield the parts.

        The parts are remembered, so that `call` can send each part while the previous one is still
        being computed.
        """
        self._upcoming.clear()
        for batch in batches:
            for part in batch.parts(size):
                if not part.fault:
                    self._upcoming.append(part)
                yield part

    def call(self, batch: Batch[BatchData]) -> object:
        """Call the worker with a batch, and return what the worker returned."""
        packed, is_reordered = self._request(self._messages_for(batch))
        self.reordered_its_batch = is_reordered
        return exchange.unpack(packed)

    def _messages_for(self, batch: Batch[BatchData]) -> Iterator[object]:
        """Yield the batch (unless it was sent ahead), the call request, and the next batch."""
        if self._sent_ahead is not batch:
            yield exchange.pack(batch.data)
        yield None
        self._sent_ahead = self._batch_after(batch)
        if self._sent_ahead:
            yield exchange.pack(self._sent_ahead.data)

    def _batch_after(self, batch: Batch[BatchData]) -> Batch[BatchData] | None:
        """Return the batch that follows `batch`, or None if no such batch has been read."""
        upcoming = self._upcoming.copy()  # The reading thread may be appending to the original.
        for earlier, later in pairwise(upcoming):
            if earlier is batch:
                return later
        return None

    def _send_program(self, interpreter: str) -> None:
        """Send the code that the other interpreter runs, and wait for its first answer."""
        for pipe in (self._calls, self._answers):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        folder = resources.files(guest)
        sources = [(name, (folder / f"{name}.py").read_text()) for name in _GUEST_MODULES]
        with suppress(BrokenPipeError):
            self._calls.write(b"%a\n" % (_PROGRAM % sources))
            self._calls.flush()
        try:
            exchange.receive(self._answers, self._log)
        except EOFError:
            cause = causes.describe_exit(f"--interpreter {interpreter}", self._process.wait())
            raise AttemptError(
                f"{cause} before it answered. The command line must end with Python 3.7 or later, "
                "and must pass its standard input to that Python, as `docker run -i` does"
            ) from None

    def _request(self, messages: Iterable[object]) -> Any:
        """Send the messages, and return the value of the answer or raise the failure it reports.

        If the other interpreter has crashed, this process exits in the same way. The run then
        handles the crash, or an abort for lack of memory, as it does for any other worker.
        """
        try:
            for message in messages:
                exchange.send(self._calls, message)
            outcome, value = exchange.receive(self._answers, self._log)
            while outcome == "writes":
                self._on_write(value)
                exchange.send(self._calls, exchange.WRITE_ACKNOWLEDGED)
                outcome, value = exchange.receive(self._answers, self._log)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            guardian.exit_as(1 if self._process.returncode is None else self._process.returncode)
        if outcome in _ERRORS_BY_OUTCOME:
            raise _ERRORS_BY_OUTCOME[outcome](value)
        return value


def _start_process(worker: WorkerSpec, interpreter: str) -> subprocess.Popen[bytes]:
    """Start the other interpreter, which then waits for its program on standard input."""
    arguments = command(worker, interpreter)
    environment = dict(os.environ)
    if len(arguments) == 1:
        # Extend PATH as activating the environment would, for any tools that the worker calls.
        bin_folder = Path(arguments[0]).parent
        environment["PATH"] = f"{bin_folder}:{environment.get('PATH', os.defpath)}"
    try:
        return subprocess.Popen(
            [*arguments, "-u", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
    except OSError as error:
        raise UsageError(f"--interpreter {interpreter} cannot be run: {error.strerror}.") from None
