"""The main program of a guest: load a worker or a preparer, and call it with each batch or chunk.

Messages go over standard input and output, because no other pipe reaches into a container.

gpushard first sends a dict of settings. Each later message is either a batch, or None, which means
"call the function with the latest batch". The next batch can therefore arrive while the current one
is computed. `_unpack_batch` describes the forms of a batch. A message with the keys `bam_header`
and `params` sets the header and the sample's keyword arguments for all calls after it.

Each answer is a list `[outcome, value]`. The outcome is "done", one of the failures in `_answer`,
"writes", which announces a write to a watched file, or "libraries", which gives the versions of the
imported packages. Another answer follows each of the last two.
"""

from __future__ import annotations

import importlib
import os
import pickle
import queue
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Callable, NamedTuple

from . import errors, exchange, libraries, loading, preparing, shared_files, values, writes

_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2
#: How long the main thread gets to finish once gpushard has closed the pipe.
_GRACE_SECONDS = 1.0
#: How long to wait for a write to be acknowledged. Between calls, gpushard is not listening.
_ACKNOWLEDGEMENT_SECONDS = 10.0


class _Request(NamedTuple):
    """A call that gpushard has asked for."""

    #: The batch, or the error that unpacking it has raised.
    batch: object
    bam_header: str | None
    params: dict[str, object]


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
        self._module_count = 0

    def send(self, outcome: str, value: object) -> None:
        """Send one answer."""
        with self._send_lock:
            exchange.send(self._pipe, [outcome, value])

    def announce_libraries(self) -> None:
        """Send the versions of the imported packages, if any were imported since the last time."""
        if len(sys.modules) != self._module_count:
            self.send("libraries", libraries.imported())
            self._module_count = len(sys.modules)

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
    """Load the function, and answer calls until gpushard closes the pipe."""
    calls, answers = _take_over_standard_streams()
    answers.send("done", None)  # This tells gpushard that the interpreter has started.
    settings = exchange.receive(calls)
    has_shared_files = shared_files.are_inherited(settings["shared_files"])
    if settings["terminal"] and shared_files.are_inherited(settings["terminal"]):
        os.dup2(min(settings["terminal"]), _STDIN_FD)
    writes.observe(settings["watched"], answers.announce_write)
    requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()  # None is the end.
    threading.Thread(target=_listen, args=(calls, requests, answers), daemon=True).start()
    function = None

    def load() -> object:
        nonlocal function
        loaded, param_names, note = _load(settings)
        if settings["preparing"] is not None:
            loading.check_preparer(loaded)
        function = loaded
        return {"params": param_names, "note": note, "has_shared_files": has_shared_files}

    _answer(answers, load)
    if function is None:
        return
    call: Callable[[_Request], object]
    if settings["preparing"] is None:
        worker = loading.passing_header(function)
        call = partial(_call, worker, watches_order=settings["watches_order"])
    else:
        descriptor = min(settings["shared_files"]) if has_shared_files else None
        call = partial(_prepare, function, descriptor=descriptor, **settings["preparing"])
    for request in iter(requests.get, None):
        _answer(answers, partial(_call_unless_failed, call, request))


def _take_over_standard_streams() -> tuple[IO[bytes], _AnswerSender]:
    """Reserve the pipes from and to gpushard, so that the user's code cannot disturb them.

    Standard input then reads as empty, and whatever is printed goes to the log.
    """
    calls = os.fdopen(os.dup(_STDIN_FD), "rb")
    answers = _AnswerSender(os.fdopen(os.dup(_STDOUT_FD), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    return calls, answers


def _listen(
    calls: IO[bytes], requests: queue.SimpleQueue[_Request | None], answers: _AnswerSender
) -> None:
    """Unpack each batch as it arrives, and queue it when its call is requested.

    This function runs in a background thread, and ends the process when the pipe is closed.
    """
    batch = None
    bam_header = None
    params: dict[str, object] = {}
    try:
        while True:
            message = exchange.receive(calls)
            if message is exchange.WRITE_ACKNOWLEDGED:
                answers.acknowledged.release()
            elif message is None:
                requests.put(_Request(batch, bam_header, params))
                batch = None
            elif isinstance(message, dict) and "bam_header" in message:
                bam_header = message["bam_header"]
                params = message["params"]
            else:
                batch = _unpack_batch(message)
    except EOFError:
        pass
    except Exception as error:
        errors.log(error)
    # In a container, this process may not descend from a guardian. So it must end by itself.
    requests.put(None)
    answers.acknowledged.release()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _prepare(preparer: Callable[..., object], request: _Request, **options: Any) -> object:
    assert isinstance(request.batch, list)
    return preparing.prepare_chunk(preparer, request.batch, **options)


def _call(worker: Callable[..., object], request: _Request, *, watches_order: bool) -> list[object]:
    """Call the worker. Return its packed result, and whether it reordered its batch in place."""
    batch = request.batch
    original = _shallow_copy(batch) if watches_order else None
    returned = values.normalise_batch(worker(batch, request.bam_header, request.params))
    packed = exchange.pack_result(returned)
    is_reordered = watches_order and values.is_reordered(original, batch)
    return [packed, is_reordered]


def _shallow_copy(batch: Any) -> object:
    """Copy a list, an array, or each array of a dict."""
    if isinstance(batch, dict):
        return {name: column.copy() for name, column in batch.items()}
    return batch.copy()


def _load(settings: dict[str, Any]) -> tuple[Callable[..., object], list[str], str]:
    """Load the function that the settings name, and bind its parameters.

    Return the function, the names of the parameters that it took, and any warning for the user.
    """
    os.environ.update(settings["variables"])  # A container may not have inherited these variables.
    loading.keep_freed_memory()
    if "built_in" in settings:
        return pickle.loads(settings["built_in"]), [], ""
    flag = settings["flag"]
    target = settings["target"]
    name = settings["name"]
    directory = settings["directory"]
    needed_paths = [directory]
    if loading.is_file(target):
        needed_paths.append(os.path.join(directory, target))
    for path in needed_paths:
        if not os.path.exists(path):
            raise loading.MisnamedError(
                f"--interpreter cannot see {path}. Mount it at the same path in the container."
            )
    os.chdir(directory)
    note = ""
    if settings["saved"]:
        # A saved function is loaded only in gpushard's own interpreter, which has this module.
        functions = importlib.import_module(settings["saved_by"])
        loaded = functions.load(Path(settings["saved"]))
        note = functions.state_warning(Path(settings["saved"]))
    else:
        loaded = loading.import_object(flag, target, name, directory)
    sys.path += settings["more_paths"]
    params = settings["params"]
    if settings["shares_params"]:
        params = loading.accepted_params(loaded, params)
    per_call = settings["params_from_sheet"]
    if settings["preparing"] is not None:
        loading.check_preparer_params(loaded, per_call)
        per_call = []
    return loading.bind(flag, loaded, name, params, per_call), list(params), note


def _unpack_batch(message: object) -> object:
    """Unpack a batch. If that fails, return the error for the main thread to raise.

    A message is one of these:
    - A batch as `exchange.pack` returns it.
    - `{"records": attachment, "is_packed": bool}`: a pickled list of records for a preparer.
    - `{"prepared": attachment, "sizes": [...]}`: a pickle for each prepared record, end to end.
    """
    try:
        if not isinstance(message, dict):
            return exchange.unpack(message)
        if "records" in message:
            records = pickle.loads(shared_files.read(message["records"]))
            return exchange.unpack(records) if message["is_packed"] else records
    except ImportError as error:
        return loading.MisnamedError(
            f"This input is passed to the worker as arrays, so {sys.executable} needs NumPy "
            f"({error})."
        )
    pickles = shared_files.split(shared_files.read(message["prepared"]), message["sizes"])
    try:
        return loading.unpickle_prepared(pickles)
    except loading.MisnamedError as error:
        return error


def _call_unless_failed(call: Callable[[_Request], object], request: _Request) -> object:
    if isinstance(request.batch, loading.MisnamedError):
        raise request.batch
    return call(request)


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
    answers.announce_libraries()
    answers.send(*answer)
