"""The main program of the other interpreter: load the user's worker, and call it with each batch.

Messages go over standard input and output, because no other pipe reaches into a container.

gpushard first sends a dict of settings. Each later message is either a packed batch, or None, which
means "call the worker with the latest batch". The next batch can therefore arrive while the current
one is computed.

Each answer is a list `[outcome, value]`. The outcome is "done", one of the failures in `_answer`,
or "writes", which announces a write to a watched file.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import IO, Any, Callable

from . import errors, exchange, loading, values, writes

_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2
#: How long the main thread gets to finish once gpushard has closed the pipe.
_GRACE_SECONDS = 1.0
#: How long to wait for a write to be acknowledged. Between calls, gpushard is not listening.
_ACKNOWLEDGEMENT_SECONDS = 10.0
#: Put into the queue of batches when no further batch will come.
_END = object()


class _AnswerSender:
    """The pipe back to gpushard. Any of the worker's threads may use it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        #: Released each time that gpushard acknowledges a write.
        self.acknowledged = threading.Semaphore(0)
        self._pipe = pipe
        self._pid = os.getpid()
        self._send_lock = threading.Lock()
        self._announce_lock = threading.Lock()
        self._announced_paths: set[str] = set()

    def send(self, outcome: str, value: object) -> None:
        """Send one answer."""
        with self._send_lock:
            exchange.send(self._pipe, [outcome, value])

    def announce_write(self, path: str) -> None:
        """Tell gpushard that the worker is about to write a watched file, and wait for its reply.

        Without the wait, another worker could see the write first and mistake it for a user's edit.
        """
        if os.getpid() != self._pid:  # A forked child would never get the reply.
            return
        with self._announce_lock, suppress(BrokenPipeError):
            if path not in self._announced_paths:
                self._announced_paths.add(path)
                self.send("writes", path)
                self.acknowledged.acquire(timeout=_ACKNOWLEDGEMENT_SECONDS)


def main() -> None:
    """Load the worker, and answer calls until gpushard closes the pipe."""
    calls, answers = _take_over_standard_streams()
    answers.send("done", None)  # This tells gpushard that the interpreter has started.
    settings = exchange.receive(calls)
    watches_order = settings.pop("watches_order")
    writes.observe(settings.pop("watched"), answers.announce_write)
    batches: queue.SimpleQueue[object] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, batches, answers), daemon=True).start()
    function = None

    def load() -> None:
        nonlocal function
        function = _load(**settings)

    _answer(answers, load)
    if function is None:
        return
    while True:
        batch = batches.get()
        if batch is _END:
            return
        _answer(answers, partial(_call, function, batch, watches_order=watches_order))


def _take_over_standard_streams() -> tuple[IO[bytes], _AnswerSender]:
    """Reserve the pipes from and to gpushard, so that the user's code cannot disturb them.

    Standard input then reads as empty, and whatever is printed goes to the log.
    """
    calls = os.fdopen(os.dup(_STDIN_FD), "rb")
    answers = _AnswerSender(os.fdopen(os.dup(_STDOUT_FD), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    return calls, answers


def _listen(calls: IO[bytes], batches: queue.SimpleQueue[object], answers: _AnswerSender) -> None:
    """Unpack each batch as it arrives, and queue it when its call is requested.

    This function runs in a background thread, and ends the process when the pipe is closed.
    """
    batch = None
    try:
        while True:
            message = exchange.receive(calls)
            if message is exchange.WRITE_ACKNOWLEDGED:
                answers.acknowledged.release()
            elif message is None:
                batches.put(batch)
                batch = None
            else:
                batch = _unpack_batch(message)
    except EOFError:
        pass
    except Exception as error:
        errors.log(error)
    # In a container, this process may not descend from a guardian. So it must end by itself.
    batches.put(_END)
    answers.acknowledged.release()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _call(function: Callable[..., object], batch: object, *, watches_order: bool) -> list[object]:
    """Call the worker. Return its packed result, and whether it reordered its batch in place."""
    if isinstance(batch, loading.MisnamedError):  # The batch could not be unpacked.
        raise batch
    original = _shallow_copy(batch) if watches_order else None
    returned = values.normalise_batch(function(batch))
    packed = exchange.pack_result(returned)
    is_reordered = watches_order and values.is_reordered(original, batch)
    return [packed, is_reordered]


def _shallow_copy(batch: Any) -> object:
    """Copy a list, an array, or each array of a dict."""
    if isinstance(batch, dict):
        return {name: column.copy() for name, column in batch.items()}
    return batch.copy()


def _load(
    target: str, name: str, directory: str, params: dict[str, object], variables: dict[str, str]
) -> Callable[..., object]:
    """Import the worker `target`:`name` in `directory`, and return it ready for batches."""
    os.environ.update(variables)  # A container may not have inherited these variables.
    needed_paths = [directory]
    if loading.is_file(target):
        needed_paths.append(os.path.join(directory, target))
    for path in needed_paths:
        if not os.path.exists(path):
            raise loading.MisnamedError(
                f"--interpreter cannot see {path}. Mount it at the same path in the container."
            )
    os.chdir(directory)
    loading.keep_freed_memory()
    return loading.bind(loading.import_object(target, name, directory), name, params)


def _unpack_batch(packed: object) -> object:
    """Unpack a batch. If NumPy is missing, return an error for the main thread to raise."""
    try:
        return exchange.unpack(packed)
    except ImportError as error:
        return loading.MisnamedError(
            f"This input is passed to the worker as arrays, so {sys.executable} needs NumPy "
            f"({error})."
        )


def _answer(answers: _AnswerSender, action: Callable[[], object]) -> None:
    """Run `action`, and send either its result or a description of its failure."""
    answer: tuple[str, object]
    try:
        answer = ("done", action())
    except loading.MisnamedError as error:
        answer = ("misnamed", str(error))
    except values.UnsupportedError as error:
        answer = ("unsupported", str(error))
    except (Exception, SystemExit) as error:
        errors.log(error)
        outcome = "exited" if isinstance(error, SystemExit) else "raised"
        answer = (outcome, errors.summary(error))
    answers.send(*answer)
