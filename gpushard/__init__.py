"""Split a dataset, run one inference worker per GPU, and merge the results in order."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpushard.api import frequency, gpus, merge, run, split, status, train, trial
    from gpushard.base import Error

__all__ = ["Error", "frequency", "gpus", "merge", "run", "split", "status", "train", "trial"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the command line can set its signal handlers first."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("gpushard.base" if name == "Error" else "gpushard.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
