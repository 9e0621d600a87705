"""Whether this worker's process has the user's terminal, as it does with --debug."""

import os

_STDIN_FD = 0
_input_descriptor: int | None = None


def attach() -> None:
    """Note that this process's standard streams are the user's own."""
    global _input_descriptor
    _input_descriptor = os.dup(_STDIN_FD)


def is_attached() -> bool:
    """Return whether the worker's children should share its terminal, in place of a log."""
    return _input_descriptor is not None


def input_descriptors() -> list[int]:
    """Return the descriptor from which a child can read the user's input, if there is one."""
    return [] if _input_descriptor is None else [_input_descriptor]
