"""Compress on several cores in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_THREADS = 8


def ordered(function: Callable[[bytes], bytes], blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Unlike `Executor.map`, this does not read all the blocks first."""
    threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in blocks:
            pending.append(pool.submit(function, block))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
