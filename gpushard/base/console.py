"""Messages on standard error, and the wording of numbers in them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import groupby

_gathering = ContextVar[list[str] | None]("gathering", default=None)


@contextmanager
def captured() -> Iterator[list[str]]:
    """Gives the list in which messages are gathered instead of being shown."""
    token = _gathering.set(messages := list[str]())
    try:
        yield messages
    finally:
        _gathering.reset(token)


def info(message: str) -> None:
    if (gathered := _gathering.get()) is not None:
        gathered.append(message)
        return
    # A closed terminal or a full log must not end a job that has days to go.
    with suppress(OSError):
        sys.stderr.write(f"{message}\n")  # in one piece, as two threads may speak
        sys.stderr.flush()


def warn(message: str) -> None:
    info(f"warning: {message}")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(num_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:.1f} {unit}"
    return count(int(num_bytes), "byte")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2f}"


def shards(indices: Iterable[int], limit: int = 20) -> str:
    """For example `shards 0-3, 7`."""
    ordered = sorted(indices)
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        span = [index for _, index in pairs]
        spans.append(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}")
    more = f", ... ({len(ordered):,} in all)" if len(spans) > limit else ""
    return f"shard{'' if len(ordered) == 1 else 's'} {', '.join(spans[:limit])}{more}"


def excerpt(text: str | bytes, limit: int = 60) -> str:
    """The start of a user's value, quoted."""
    head = text[:limit]
    shown = head.decode(errors="replace") if isinstance(head, bytes) else head
    return repr(shown) + ("..." if len(text) > limit else "")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first and last to the left, the numbers between to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]] for row in rows
    )
    return "\n".join("  ".join(line).rstrip() for line in cells)
