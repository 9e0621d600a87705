"""Split a dataset, run one inference worker per GPU, and merge the results in order."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpushard.api import (
        evaluate,
        extract,
        frequency,
        gpus,
        merge,
        report,
        run,
        split,
        status,
        submit,
        train,
        trial,
    )
    from gpushard.base import Error

__all__ = [
    "Error",
    "evaluate",
    "extract",
    "frequency",
    "gpus",
    "merge",
    "report",
    "run",
    "split",
    "status",
    "submit",
    "train",
    "trial",
]


def __getattr__(name: str) -> object:
    """Import the API on first use, so that the command line can set its signal handlers first."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "gpushard.base" if name == "Error" else "gpushard.api"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
