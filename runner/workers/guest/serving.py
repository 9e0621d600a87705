"""The other interpreter's program: load the user's worker, and call it with each batch.

The exchange goes over standard input and output, as only those reach into a container.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any, Callable

from . import errors, exchange, loading, values, writes

_GRACE_SECONDS = 1.0
_NOTING_SECONDS = 10.0  # between calls, nobody is there to reply
_END = object()


class _Answers:
    """The way back to gpushard, which any of the worker's threads may take."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.noted = threading.Semaphore(0)
        self._pipe = pipe
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._announcing = threading.Lock()
        self._announced: set[str] = set()

    def send(self, outcome: str, value: Any) -> None:
        with self._sending:
            exchange.send(self._pipe, [outcome, value])

    def announce_write(self, path: str) -> None:
        """Wait until gpushard knows, or another worker would take the write for a user's edit."""
        if os.getpid() != self._pid:  # a forked child would get no reply
            return
        with self._announcing, suppress(BrokenPipeError):
            if path not in self._announced:
                self._announced.add(path)
                self.send("writes", path)
                self.noted.acquire(timeout=_NOTING_SECONDS)


def main() -> None:
    calls, answers = os.fdopen(os.dup(0), "rb"), _Answers(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever the worker or its libraries print goes to the log
    answers.send("done", None)
    setup, loaded = exchange.receive(calls), []
    watches_order = setup.pop("watches_order")
    writes.observe(setup.pop("watched"), answers.announce_write)
    batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, batches, answers), daemon=True).start()
    _answer(answers, lambda: loaded.append(_load(**setup)))
    while loaded:
        batch = batches.get()
        if batch is _END:
            return
        _answer(answers, _call, loaded[0], batch, watches_order)


def _listen(calls: IO[bytes], batches: queue.SimpleQueue[Any], answers: _Answers) -> None:
    """Take in the next batch while this one is computed. None asks for the call with it."""
    batch = None
    try:
        while True:
            packed = exchange.receive(calls)
            if packed is exchange.NOTED:
                answers.noted.release()
                continue
            if packed is None:
                batches.put(batch)
            batch = _unpacked(packed)
    except Exception as error:
        if not isinstance(error, EOFError):
            errors.log(error)
    # In a container this process may be nobody's descendant, so it must end by itself.
    batches.put(_END)
    answers.noted.release()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _call(function: Callable[[Any], Any], batch: Any, watches_order: bool) -> Any:
    """Return the packed result, and whether the function has reordered its batch."""
    if isinstance(batch, loading.MisnamedError):
        raise batch
    before = _shallow_copy(batch) if watches_order else None
    returned = values.known_batch(function(batch))
    return [exchange.pack_result(returned), watches_order and values.is_reordered(before, batch)]


def _shallow_copy(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: column.copy() for name, column in batch.items()}
    return batch.copy()


def _load(
    target: str, name: str, directory: str, params: dict[str, Any], variables: dict[str, str]
) -> Callable[[Any], Any]:
    os.environ.update(variables)  # a container may not have inherited them
    for path in [directory, *[os.path.join(directory, target)] * loading.is_file(target)]:
        if not os.path.exists(path):
            raise loading.MisnamedError(f"--interpreter cannot see {path}. Mount it there.")
    os.chdir(directory)
    loading.keep_freed_memory()
    return loading.ready(loading.find(target, name, directory), name, params)


def _unpacked(batch: Any) -> Any:
    try:
        return exchange.unpack(batch)
    except ImportError as error:
        return loading.MisnamedError(
            f"This input comes as arrays, so {sys.executable} needs NumPy ({error})."
        )


def _answer(answers: _Answers, action: Callable[..., Any], *arguments: Any) -> None:
    answer: tuple[str, Any]
    try:
        answer = "done", action(*arguments)
    except loading.MisnamedError as error:
        answer = "misnamed", str(error)
    except values.UnsupportedError as error:
        answer = "unsupported", str(error)
    except (Exception, SystemExit) as error:
        errors.log(error)
        answer = "exited" if isinstance(error, SystemExit) else "raised", errors.summary(error)
    answers.send(*answer)
