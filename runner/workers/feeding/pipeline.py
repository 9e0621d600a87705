"""Overlap reading, computing and writing through bounded queues.

An exception in a background thread is raised again in the calling thread.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_QUEUE_LENGTH = 3


def prefetch(items: Iterator[T], thread: Executor) -> Generator[T, None, None]:
    """Yield `items`, while `thread` fetches the next few in the background.

    The executor must have a single thread, and no item may be None.
    """
    pending = deque(thread.submit(next, items, None) for _ in range(_QUEUE_LENGTH))
    try:
        while True:
            item = pending.popleft().result()
            if item is None:
                return
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        _cancel_or_wait(pending)


@contextmanager
def background_calls(thread: Executor) -> Iterator[Callable[..., None]]:
    """Provide a function `submit(function, *arguments)` that queues a call for `thread`.

    `submit` blocks while the queue is full. On a normal exit, wait for all queued calls.
    """
    pending: deque[Future[None]] = deque()

    def submit(function: Callable[..., None], *arguments: object) -> None:
        pending.append(thread.submit(function, *arguments))
        if len(pending) > _QUEUE_LENGTH:
            pending.popleft().result()

    try:
        yield submit
        while pending:
            pending.popleft().result()
    finally:
        _cancel_or_wait(pending)


def _cancel_or_wait(futures: deque[Future[T]]) -> None:
    """Cancel the calls that have not started, and wait for the others."""
    started = []
    for future in futures:
        if not future.cancel():
            started.append(future)
    wait(started)
