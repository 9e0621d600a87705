"""Overlap reading, computing and writing through bounded queues.

An exception in a background thread is raised again in the calling thread.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import closing, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")
_QUEUE_LENGTH = 3


class ReadAhead(Generic[T]):
    """An iterator whose next few items are fetched by a background thread.

    The executor must have a single thread, and no item may be None. Nothing is fetched before
    `start` is called, or before the first item is asked for.
    """

    def __init__(self, items: Generator[T, None, None], thread: Executor) -> None:
        self._items = items
        self._thread = thread
        self._lock = threading.Lock()
        self._pending: deque[Future[T | None]] = deque()
        self._is_started = False
        self._is_exhausted = False
        self._successor: ReadAhead[T] | None = None

    def __iter__(self) -> Iterator[T]:
        self.start()
        while (item := self._pending.popleft().result()) is not None:
            self._pending.append(self._thread.submit(self._fetch))
            yield item

    def start(self) -> None:
        """Begin to fetch items. A second call does nothing, and nor does a call after `close`."""
        with self._lock:
            if not self._is_started:
                self._is_started = True
                self._pending.extend(self._thread.submit(self._fetch) for _ in range(_QUEUE_LENGTH))

    def follow_with(self, successor: "ReadAhead[T]") -> None:
        """Start `successor` as soon as the last item of this iterator has been fetched."""
        self._successor = successor
        if self._is_exhausted:
            successor.start()

    def close(self) -> None:
        """Stop fetching, and wait for the item that is being fetched."""
        with self._lock:
            self._is_started = True
        _cancel_or_wait(self._pending)
        self._pending.clear()
        self._items.close()

    def _fetch(self) -> T | None:
        item = next(self._items, None)
        if item is None:
            self._is_exhausted = True
            if self._successor:
                self._successor.start()
                self._successor = None
        return item


def prefetch(items: Iterator[T], thread: Executor) -> Generator[T, None, None]:
    """Yield `items` through a `ReadAhead`."""
    with closing(ReadAhead((item for item in items), thread)) as reading:
        yield from reading


class Stopwatch:
    """A total of the time spent inside `with` blocks, which another thread may read at any time."""

    def __init__(self) -> None:
        # The total of the finished blocks, and the start of the current block if there is one.
        self._state: tuple[float, float | None] = (0.0, None)

    def __enter__(self) -> None:
        self._state = (self.seconds, time.perf_counter())

    def __exit__(self, *_: object) -> None:
        self._state = (self.seconds, None)

    @property
    def seconds(self) -> float:
        """The total so far, including the current block."""
        total, start_time = self._state
        return total if start_time is None else total + time.perf_counter() - start_time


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
