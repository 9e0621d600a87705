"""Split a dataset, run one inference worker per GPU, and merge the results in order."""

from gpushard.api import merge, run, split, status
from gpushard.base import Error

__all__ = ["Error", "merge", "run", "split", "status"]
