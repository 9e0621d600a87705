"""Work on several cores, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0))


def worker_cores() -> int:
    """A worker's share of the cores, which its run has put into the environment."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(share) if share.isdecimal() else cores())


def worker_threads() -> int:
    """How many of those cores are worth using to read and parse."""
    return min(_MAX_THREADS, worker_cores())


def ordered(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    threads = min(_MAX_THREADS, cores())
    with ThreadPoolExecutor(threads) as pool:
        yield from mapped(function, items, pool, threads)


def mapped(
    function: Callable[[T], R], items: Iterable[T], pool: Executor | None, width: int
) -> Iterator[R]:
    """Unlike `Executor.map`, this does not take all the items first."""
    if pool is None:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > 2 * width:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
