"""Overlap the steps of a shard through bounded queues. An error in any step reaches the caller."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_DEPTH = 3


def ahead(items: Iterator[T], thread: Executor) -> Generator[T, None, None]:
    """Yield `items`, which a single-threaded executor fetches a few ahead."""
    pending = deque(thread.submit(next, items, None) for _ in range(_DEPTH))
    try:
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        _abandon(pending)


@contextmanager
def behind(thread: Executor) -> Iterator[Callable[..., None]]:
    """Gives a function that hands a call to the executor, and waits while several are queued."""
    pending: deque[Future[Any]] = deque()

    def submit(function: Callable[..., None], *arguments: object) -> None:
        pending.append(thread.submit(function, *arguments))
        if len(pending) > _DEPTH:
            pending.popleft().result()

    try:
        yield submit
        while pending:
            pending.popleft().result()
    finally:
        _abandon(pending)


def _abandon(pending: deque[Future[Any]]) -> None:
    wait([future for future in pending if not future.cancel()])
