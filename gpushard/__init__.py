"""Split a dataset, run one inference worker per GPU, and merge the results in order."""

from gpushard.api import frequency, gpus, merge, run, split, status, train, trial
from gpushard.base import Error

__all__ = ["Error", "frequency", "gpus", "merge", "run", "split", "status", "train", "trial"]
