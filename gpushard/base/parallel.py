"""Map a function over items on several cores, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 8


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0))


def worker_cores() -> int:
    """Return this worker's share of the cores, which the run passes in OMP_NUM_THREADS."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    if share.isdecimal():
        return max(1, int(share))
    return cores()


def worker_threads() -> int:
    """Return the number of threads that a worker should use to read and parse."""
    return min(_MAX_THREADS, worker_cores())


def ordered(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computed on a new pool of threads."""
    threads = min(_MAX_THREADS, cores())
    with ThreadPoolExecutor(threads) as pool:
        yield from mapped(function, items, pool, threads)


def mapped(
    function: Callable[[T], R], items: Iterable[T], pool: Executor | None, width: int
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computed on `pool` if there is one.

    Unlike `Executor.map`, this reads only about `2 * width` items ahead.
    """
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
