"""Compute the area under a ROC curve, from counts that arrive in parts."""

from dataclasses import dataclass

import numpy as np


@dataclass
class AreaUnderCurve:
    """The chance that a positive has a higher score than a negative. A tie counts as half."""

    positives: int = 0
    negatives: int = 0
    _ordered_pairs: float = 0.0

    def add(self, scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> None:
        """Add the number of positives and of negatives for each of the scores.

        The scores may repeat and may be in any order, but must exceed those of all earlier calls.
        """
        _, ranks = np.unique(scores, return_inverse=True)
        positives_by_rank = np.bincount(ranks, positives)
        negatives_by_rank = np.bincount(ranks, negatives)
        negatives_below = self.negatives + np.cumsum(negatives_by_rank) - negatives_by_rank / 2
        self._ordered_pairs += float(positives_by_rank @ negatives_below)
        self.positives += int(positives.sum())
        self.negatives += int(negatives.sum())

    @property
    def value(self) -> float | None:
        """The area, or None unless there are both positives and negatives."""
        pairs = self.positives * self.negatives
        return self._ordered_pairs / pairs if pairs else None
