"""Parse --pad-value, which is one number for all inputs, or NAME=NUMBER for each input."""

from collections.abc import Mapping
from contextlib import suppress

from gpushard.base import UsageError

#: The key of the number that applies to every input without a number of its own.
ALL_INPUTS = ""


def read(flag: str, value: object) -> str:
    """Convert a number, a dict or the flag's text to a form in which equal values are equal."""
    if isinstance(value, Mapping):
        value = ",".join(f"{name}={number}" for name, number in value.items())
    numbers = sorted(parse(str(value), flag).items())
    return ",".join(f"{name}={number}" if name else str(number) for name, number in numbers)


def parse(text: str | None, flag: str = "--pad-value") -> dict[str, float]:
    """Return the number for each input's name. Return an empty dict if `text` is None."""
    numbers: dict[str, float] = {}
    for item in [] if text is None else text.split(","):
        name, _, number = item.rpartition("=")
        name = name.strip()
        if name in numbers:
            raise UsageError(f"{flag} {text} gives two numbers for the same input.")
        numbers[name] = _parse_number(number, flag)
    return numbers


def _parse_number(text: str, flag: str) -> float:
    with suppress(ValueError):
        return int(text)
    try:
        number = float(text)
    except ValueError:
        raise UsageError(
            f"{flag} takes a number, or a list such as input_ids=1,attention_mask=0. {text!r} is "
            "not a number."
        ) from None
    return int(number) if number.is_integer() else number
