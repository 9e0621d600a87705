"""Messages for the user, and the formatting of the numbers in them.

Every message goes to the logger named "gpushard". If the program that calls gpushard has not
configured logging, the messages are written to standard error.
"""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby

LOGGER = logging.getLogger("gpushard")
_WARNING_PREFIX = "warning: "


@dataclass(frozen=True)
class Message:
    """A message and its logging level."""

    level: int
    text: str
    prefix: str = ""  # such as "warning: "; only `_FallbackHandler` writes it

    def __str__(self) -> str:
        return self.prefix + self.text


class _FallbackHandler(logging.Handler):
    """A handler that writes to standard error, unless another handler receives the message."""

    always_writes = False  # whether to write even if there are other handlers

    def emit(self, record: logging.LogRecord) -> None:
        has_other_handler = len(LOGGER.handlers) > 1 or (LOGGER.propagate and logging.root.handlers)
        if has_other_handler and not self.always_writes:
            return
        prefix = getattr(record, "prefix", "")
        # A closed terminal or a full log must not end a job that has days to go.
        with suppress(OSError):
            sys.stderr.write(f"{prefix}{record.getMessage()}\n")
            sys.stderr.flush()


_FALLBACK_HANDLER = _FallbackHandler()
LOGGER.addHandler(_FALLBACK_HANDLER)
if LOGGER.level == logging.NOTSET:  # the caller may have set a level before importing this module
    LOGGER.setLevel(logging.INFO)

_captured_messages = ContextVar[list[Message] | None]("captured_messages", default=None)


def use_standard_error() -> None:
    """Write messages to standard error from now on, even if a library configures logging."""
    _FALLBACK_HANDLER.always_writes = True
    LOGGER.propagate = False


@contextmanager
def logging_level(level: int) -> Iterator[None]:
    """Show only messages of at least `level` within the block."""
    previous = LOGGER.level
    LOGGER.setLevel(level)
    try:
        yield
    finally:
        LOGGER.setLevel(previous)


def shows_progress() -> bool:
    """Return whether progress should be shown. --quiet turns it off."""
    return LOGGER.isEnabledFor(logging.INFO)


@contextmanager
def captured() -> Iterator[list[Message]]:
    """Collect this thread's messages in the list that is yielded, instead of showing them."""
    messages: list[Message] = []
    token = _captured_messages.set(messages)
    try:
        yield messages
    finally:
        _captured_messages.reset(token)


def show(message: Message) -> None:
    """Log a message, or add it to the list of the enclosing `captured` block."""
    messages = _captured_messages.get()
    if messages is None:
        LOGGER.log(message.level, message.text, extra={"prefix": message.prefix})
    elif message.level >= logging.INFO:
        messages.append(message)


def debug(text: str) -> None:
    """Log a detail that is shown only with --verbose."""
    show(Message(logging.DEBUG, text))


def info(text: str) -> None:
    """Log ordinary progress, which --quiet hides."""
    show(Message(logging.INFO, text))


def notice(text: str) -> None:
    """Log a fact that affects the results, and so must be shown even with --quiet."""
    show(Message(logging.WARNING, text))


def warn(text: str) -> None:
    """Log a warning."""
    show(Message(logging.WARNING, text, _WARNING_PREFIX))


def relay(text: str) -> None:
    """Log text that was composed elsewhere. Its lines that begin with "warning: " are warnings."""
    lines = text.split("\n")
    for is_warning, group in groupby(lines, lambda line: line.startswith(_WARNING_PREFIX)):
        if is_warning:
            for line in group:
                warn(line.removeprefix(_WARNING_PREFIX))
        else:
            info("\n".join(group))


def error(text: str) -> None:
    """Log the error that ends the program."""
    show(Message(logging.ERROR, text, "error: "))


def count(number: int, noun: str) -> str:
    """Format a number with its noun, such as `1 shard` or `1,200 shards`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def size(num_bytes: float) -> str:
    """Format a size in decimal units, such as `1.5 GB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:.1f} {unit}"
    return count(int(num_bytes), "byte")


def duration(seconds: float) -> str:
    """Format a duration, such as `4.2 s`, `3 min 5 s` or `2 h 10 min`."""
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, extra_seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {extra_seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"


def rate(per_second: float) -> str:
    """Format a rate, with decimals only if it is below 10."""
    if per_second >= 10:
        return f"{per_second:,.0f}"
    return f"{per_second:.2f}"


def shards(indices: Iterable[int], limit: int = 20) -> str:
    """Format shard numbers as at most `limit` ranges, such as `shards 0-3, 7`."""
    ordered = sorted(indices)
    ranges = []
    # Within a run of consecutive numbers, each number minus its list index is the same.
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in pairs]
        if len(numbers) == 1:
            ranges.append(str(numbers[0]))
        else:
            ranges.append(f"{numbers[0]}-{numbers[-1]}")
    noun = "shard" if len(ordered) == 1 else "shards"
    text = f"{noun} {', '.join(ranges[:limit])}"
    if len(ranges) > limit:
        text += f", ... ({len(ordered):,} in all)"
    return text


def excerpt(text: str | bytes, limit: int = 60) -> str:
    """Quote the first `limit` characters of a user's value."""
    start = text[:limit]
    if isinstance(start, bytes):
        start = start.decode(errors="replace")
    if len(text) > limit:
        return f"{start!r}..."
    return repr(start)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Format a table. The first and last columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *numbers, last in rows:
        cells = [first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
