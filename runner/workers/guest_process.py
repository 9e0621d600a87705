"""Start a guest and exchange messages with it.

A guest is a child process that runs a user's function, perhaps in another interpreter.
`guest/serving.py` is the other end of the pipes, and describes the messages.
"""

import fcntl
import os
import pickle
import select
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from io import BufferedReader
from itertools import cycle
from pathlib import Path
from typing import Any

from gpushard.base import AttemptError, UsageError
from gpushard.job import WorkerSpec
from gpushard.runner import causes
from gpushard.runner.workers import failures, guest, terminal, versions
from gpushard.runner.workers.guest import exchange, shared_files
from gpushard.runner.workers.guest.values import UnsupportedError

#: The modules of `guest` that are sent to the guest. Each may import earlier ones.
_GUEST_MODULES = (
    "errors",
    "libraries",
    "values",
    "exchange",
    "shared_files",
    "loading",
    "preparing",
    "writes",
    "serving",
)
_PIPE_BYTES = 1 << 20
_STDERR_FD = 2
#: How long to wait for the exit status of a guest that has stopped answering.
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


class GuestEndedError(Exception):
    """The error for a guest that ended without answering."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        #: The exit status, or a negated signal number.
        self.status = status


@dataclass(frozen=True)
class GuestSpec:
    """Everything that is needed to start a guest."""

    worker: WorkerSpec
    #: The value of --interpreter, or None for gpushard's own interpreter.
    interpreter: str | None = None
    #: The settings that tell `guest.serving.main` what to load.
    settings: Mapping[str, object] = field(default_factory=dict)
    #: The files whose writes the guest reports.
    watched: Sequence[str] = ()
    #: Called with each watched file that the guest is about to write.
    on_write: Callable[[str], None] = lambda _: None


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


class Guest:
    """A running guest. Only one thread at a time may use it.

    Args:
        spec: What to start.
        variables: The environment variables to set in the guest.
        shared_file_count: The number of shared files, which `attach` uses in turn.
    """

    def __init__(
        self, spec: GuestSpec, variables: Mapping[str, str], shared_file_count: int
    ) -> None:
        self._spec = spec
        self._variables = variables
        self._shared_files = [
            open(os.memfd_create("gpushard"), "rb", buffering=0)  # noqa: SIM115
            for _ in range(shared_file_count)
        ]
        self._descriptors = [file.fileno() for file in self._shared_files]
        self._next_descriptor = cycle(self._descriptors)
        self._has_shared_files = False
        self._log = open(_STDERR_FD, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._process = _start_process(spec, variables, self._descriptors)
        assert self._process.stdin and self._process.stdout
        self._calls = self._process.stdin
        self._answers = self._process.stdout
        self._poller = select.poll()
        self._poller.register(self._answers, select.POLLIN)

    def load(self, **more_settings: object) -> tuple[list[str], str]:
        """Have the guest load its function.

        Return the names of the parameters that the function took, and any warning for the user.
        """
        self._send_program()
        settings = {
            "directory": self._spec.worker.directory,
            "variables": dict(self._variables),
            "watched": list(self._spec.watched),
            "shared_files": {number: shared_files.identity(number) for number in self._descriptors},
            "preparing": None,
            "terminal": {
                number: shared_files.identity(number) for number in terminal.input_descriptors()
            },
            **self._spec.settings,
            **more_settings,
        }
        answer = self.request([settings])
        self._has_shared_files = answer["has_shared_files"]
        return answer["params"], answer["note"]

    def attach(self, parts: Sequence[bytes | memoryview]) -> shared_files.Attachment:
        """Return an attachment for a message, using the next shared file if the guest has it."""
        descriptor = next(self._next_descriptor) if self._has_shared_files else None
        return shared_files.attach(parts, descriptor)

    def request(
        self,
        messages: Iterable[object],
        tick_seconds: float = 1.0,
        on_tick: Callable[[], None] = lambda: None,
    ) -> Any:
        """Send the messages, and return the value of the answer or raise the failure it reports.

        While there is no answer, `on_tick` is called every `tick_seconds`. It may end the wait by
        raising. If the guest ends, raise GuestEndedError.
        """
        try:
            for message in messages:
                exchange.send(self._calls, message)
            outcome, value = self._receive(tick_seconds, on_tick)
            while outcome in ("writes", "libraries"):
                if outcome == "writes":
                    self._spec.on_write(value)
                    exchange.send(self._calls, exchange.WRITE_ACKNOWLEDGED)
                else:
                    versions.note_guest(value, is_other=bool(self._spec.interpreter))
                outcome, value = self._receive(tick_seconds, on_tick)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            status = self._process.returncode
            raise GuestEndedError(1 if status is None else status) from None
        if outcome in _ERRORS_BY_OUTCOME:
            raise _ERRORS_BY_OUTCOME[outcome](value)
        return value

    def kill(self) -> None:
        """End the guest and the programs that it has started. Any thread may call this method."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()

    def close(self, grace_seconds: float = 0.0) -> None:
        """Close the pipes, so that the guest exits. Kill it if that takes over `grace_seconds`."""
        with suppress(BrokenPipeError):
            self._calls.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self.kill()
        for file in (self._answers, *self._shared_files):
            file.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def _receive(self, tick_seconds: float, on_tick: Callable[[], None]) -> Any:
        # An answer may already be in the reader's buffer, where `poll` would not see it.
        while not self._has_buffered_answer() and not self._poller.poll(1000 * tick_seconds):
            if self._process.poll() is not None:  # A child of the guest is holding the pipe open.
                raise EOFError
            on_tick()
        return exchange.receive(self._answers, self._log)

    def _has_buffered_answer(self) -> bool:
        assert isinstance(self._answers, BufferedReader)
        os.set_blocking(self._answers.fileno(), False)
        try:
            return bool(self._answers.peek(1))
        finally:
            os.set_blocking(self._answers.fileno(), True)

    def _send_program(self) -> None:
        """Send the code that the guest runs, and wait for its first answer."""
        for pipe in (self._calls, self._answers):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with suppress(BrokenPipeError):
            self._calls.write(_program())
            self._calls.flush()
        try:
            exchange.receive(self._answers, self._log)
        except EOFError:
            status = self._process.wait()
            if not self._spec.interpreter:
                raise GuestEndedError(status) from None
            cause = causes.describe_exit(f"--interpreter {self._spec.interpreter}", status)
            raise AttemptError(
                f"{cause} before it answered. The command line must end with Python 3.7 or later, "
                "and must pass its standard input to that Python, as `docker run -i` does"
            ) from None


@cache
def _program() -> bytes:
    """Return the line that `_BOOTSTRAP` reads."""
    folder = resources.files(guest)
    sources = [(name, (folder / f"{name}.py").read_text()) for name in _GUEST_MODULES]
    return b"%a\n" % (_PROGRAM % sources)


def _start_process(
    spec: GuestSpec, variables: Mapping[str, str], descriptors: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Start the interpreter, which then waits for its program on standard input."""
    arguments = [sys.executable]
    environment = {**os.environ, **variables}
    if spec.interpreter:
        arguments = command(spec.worker, spec.interpreter)
        if len(arguments) == 1:
            # Extend PATH as activating the environment would, for any tools that the guest calls.
            bin_folder = Path(arguments[0]).parent
            environment["PATH"] = f"{bin_folder}:{environment.get('PATH', os.defpath)}"
    try:
        return subprocess.Popen(
            [*arguments, "-u", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=spec.worker.directory,
            env=environment,
            pass_fds=[*descriptors, *terminal.input_descriptors()],
            # A group of its own lets `kill` reach the guest's children too. But only a member of
            # the terminal's foreground group may read from the terminal.
            process_group=None if terminal.is_attached() else 0,
        )
    except OSError as error:
        if not spec.interpreter:
            raise
        raise UsageError(
            f"--interpreter {spec.interpreter} cannot be run: {error.strerror}."
        ) from None
