"""The other interpreter's program: load the user's worker, and call it with each batch.

The exchange goes over standard input and output, as only those reach into a container.
"""

from __future__ import annotations

import os
import select
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any, Callable

from . import errors, exchange, loading

_GRACE_SECONDS = 1.0


def main() -> None:
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever the worker or its libraries print goes to the log
    threading.Thread(target=_end_with, args=(calls,), daemon=True).start()
    exchange.send(answers, ["done", None])
    loaded: list[Callable[[Any], Any]] = []
    with suppress(EOFError):
        setup = exchange.receive(calls)
        _answer(answers, lambda: loaded.append(_load(**setup)))
        while loaded:
            _answer(answers, lambda batch: loaded[0](_unpacked(batch)), exchange.receive(calls))


def _load(
    target: str, name: str, directory: str, params: dict[str, Any], variables: dict[str, str]
) -> Callable[[Any], Any]:
    os.environ.update(variables)  # a container may not have inherited them
    for path in [directory, *[os.path.join(directory, target)] * loading.is_file(target)]:
        if not os.path.exists(path):
            raise loading.MisnamedError(f"--interpreter cannot see {path}. Mount it there.")
    os.chdir(directory)
    return loading.ready(loading.find(target, name, directory), name, params)


def _unpacked(batch: Any) -> Any:
    try:
        return exchange.unpack(batch)
    except ImportError as error:
        raise loading.MisnamedError(
            f"This input comes as arrays, so {sys.executable} needs NumPy ({error})."
        ) from None


def _answer(answers: IO[bytes], action: Callable[..., Any], *arguments: Any) -> None:
    try:
        answer = ["done", exchange.pack(action(*arguments))]
    except loading.MisnamedError as error:
        answer = ["misnamed", str(error)]
    except (Exception, SystemExit) as error:
        errors.log(error)
        answer = ["exited" if isinstance(error, SystemExit) else "raised", errors.summary(error)]
    exchange.send(answers, answer)


def _end_with(calls: IO[bytes]) -> None:
    """In a container this process may be nobody's descendant, so it must end by itself."""
    poller = select.poll()
    poller.register(calls, select.POLLRDHUP)
    poller.poll()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
