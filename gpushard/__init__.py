"""Split a dataset, run one inference worker per GPU, and merge the results in order."""

from gpushard.api import frequency, merge, run, split, status
from gpushard.base import Error

__all__ = ["Error", "frequency", "merge", "run", "split", "status"]
