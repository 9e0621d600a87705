"""Call a --python worker that lives in another interpreter. `guest` is the other end."""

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

_MODULES = ("errors", "values", "exchange", "loading", "writes", "serving")
_PIPE_BYTES = 1 << 20
_STDERR = 2
_LOOK_AHEAD = 5  # the batch in hand, and those that are read ahead of it
_READ_PROGRAM = "import sys; exec(eval(sys.stdin.readline() or sys.exit('Its input is closed.')))"
# Python 2 can read this too, and so say that it is too old.
_PROGRAM = """
import sys, types
if sys.version_info < (3, 7):
    sys.exit("It is Python %%d.%%d." %% sys.version_info[:2])
sys.path[:] = [path for path in sys.path if path]  # the user's folder may have its own select.py
package = sys.modules["_gpushard"] = types.ModuleType("_gpushard")
for name, source in %a:
    module = sys.modules["_gpushard." + name] = types.ModuleType("_gpushard." + name)
    module.__package__ = "_gpushard"
    setattr(package, name, module)
    exec(compile(source, "<gpushard %%s>" %% name, "exec"), vars(module))
package.serving.main()
"""


def command(worker: WorkerSpec, named: str) -> list[str]:
    """The words that start an executable, an environment's folder, or a command line."""
    path = worker.path(os.path.expanduser(named))
    if os.path.isdir(path):
        for name in ("bin/python", "bin/python3"):
            if shutil.which(path / name):
                return [str(path / name)]
        if not shutil.which(named):
            raise UsageError(f"--interpreter {named} is a folder without a bin/python.")
    try:
        first, *rest = [named] if os.path.isfile(path) else shlex.split(named)
    except ValueError:
        raise UsageError(f"--interpreter {named!r} is not a whole command line.") from None
    first = str(worker.path(os.path.expanduser(first))) if os.sep in first else first
    if not (program := shutil.which(first) or (not rest and shutil.which(path))):
        raise UsageError(f"--interpreter: there is no program or environment {first}.")
    streams = {"--no-capture-output", "--live-stream"}.intersection(rest)
    if Path(first).name == "conda" and "run" in rest and not streams:
        raise UsageError("--interpreter: `conda run` needs --no-capture-output.")
    return [str(program), *rest]


class Guest:
    def __init__(
        self, worker: WorkerSpec, named: str, on_write: Callable[[str], None], **setup: Any
    ) -> None:
        """`on_write` is told of each path in `setup["watched"]` that the worker writes."""
        self._on_write = on_write
        words, variables = command(worker, named), dict(os.environ)
        if len(words) == 1:  # as if the environment were activated, for the tools that it calls
            variables["PATH"] = f"{Path(words[0]).parent}:{variables.get('PATH', os.defpath)}"
        self._stray = open(_STDERR, "wb", buffering=0, closefd=False)  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [*words, "-u", "-c", _READ_PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=variables,
            )
        except OSError as error:
            raise UsageError(f"--interpreter {named} cannot be run: {error.strerror}.") from None
        assert self._process.stdin and self._process.stdout
        self._calls, self._answers = self._process.stdin, self._process.stdout
        self._greet(named)
        self.reordered_its_batch = False  # in the last call, if `watches_order` is set
        self._upcoming: deque[Batch[Any]] = deque(maxlen=_LOOK_AHEAD)
        self._sent: Batch[Any] | None = None
        self._ask([{**setup, "directory": worker.directory, "variables": visibility.of_worker()}])

    def expecting(self, batches: Iterable[Batch[Any]], size: int) -> Iterator[Batch[Any]]:
        """The batches as they will be called for, so that each can be sent ahead of its call."""
        self._upcoming.clear()
        for batch in (part for whole in batches for part in whole.parts(size)):
            if not batch.fault:
                self._upcoming.append(batch)
            yield batch

    def call(self, batch: Batch[Any]) -> Any:
        packed, self.reordered_its_batch = self._ask(self._messages(batch))
        return exchange.unpack(packed)

    def _messages(self, batch: Batch[Any]) -> Iterator[Any]:
        if self._sent is not batch:
            yield exchange.pack(batch.data)
        yield None
        pairs = pairwise(self._upcoming.copy())
        self._sent = next((after for one, after in pairs if one is batch), None)
        if self._sent:
            yield exchange.pack(self._sent.data)

    def _greet(self, named: str) -> None:
        for pipe in (self._calls, self._answers):
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        sources = [(n, (resources.files(guest) / f"{n}.py").read_text()) for n in _MODULES]
        with suppress(BrokenPipeError):
            self._calls.write(b"%a\n" % (_PROGRAM % sources))
            self._calls.flush()
        try:
            exchange.receive(self._answers, self._stray)
        except EOFError:
            raise AttemptError(
                f"{causes.describe_exit(f'--interpreter {named}', self._process.wait())} before it "
                "answered. It must end in Python 3.7 or later, and pass standard input on to "
                "that, as `docker run -i` does"
            ) from None

    def _ask(self, messages: Iterable[Any]) -> Any:
        try:
            for packed in messages:
                exchange.send(self._calls, packed)
            outcome, answer = exchange.receive(self._answers, self._stray)
            while outcome == "writes":
                self._on_write(answer)
                exchange.send(self._calls, exchange.NOTED)
                outcome, answer = exchange.receive(self._answers, self._stray)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            # The run deals with a crash, or an abort for lack of memory, as it would with ours.
            guardian.exit_as(1 if self._process.returncode is None else self._process.returncode)
        if outcome == "misnamed":
            raise UsageError(answer)
        if outcome == "unsupported":
            raise UnsupportedError(answer)
        if outcome == "exited":
            raise SystemExit(answer)
        if outcome == "raised":
            raise failures.WorkerError(answer)
        return answer
