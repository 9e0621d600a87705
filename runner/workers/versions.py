"""Collect the versions of the libraries that a worker's process and its guests have imported."""

import threading

from gpushard.runner.messages import Libraries
from gpushard.runner.workers.guest import libraries

_of_guests = Libraries(own={}, other={})
_have_guests_imported = threading.Event()


def note_guest(versions: dict[str, str], *, is_other: bool) -> None:
    """Add what a guest has imported. `is_other` says whether the guest runs in --interpreter."""
    (_of_guests.other if is_other else _of_guests.own).update(versions)
    _have_guests_imported.set()


def have_guests_imported() -> bool:
    """Return whether a guest has reported versions since the last call of `collect`."""
    return _have_guests_imported.is_set()


def collect() -> Libraries:
    """Return all versions that are known so far."""
    _have_guests_imported.clear()
    return Libraries(_of_guests.own | libraries.imported(), dict(_of_guests.other))
