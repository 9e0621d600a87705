"""Notice rows that are given twice, with both labels, or for both training and validation."""

import numpy as np
import xxhash

from gpushard.base.repeats import HashSample
from gpushard.models.deepsignal.rows import SiteArrays

# The bits of a row's tag.
_LABEL_BIT = 1
_VALIDATION_BIT = 2


class Overlaps:
    """A sample of the rows. Two rows are the same if they are of one site in one read."""

    def __init__(self) -> None:
        self._sample = HashSample()

    def add(self, arrays: SiteArrays, *, is_validation: bool) -> None:
        """Add some labelled rows of the training input, or of the --validation input."""
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, arrays["site"]), np.uint64)
        self._sample.add(hashes, arrays["label"] + _VALIDATION_BIT * is_validation)

    def warnings(self) -> list[str]:
        """Return a warning for each kind of overlap that the sample shows."""
        earlier_tags, later_tags = self._sample.repeats()
        differences = earlier_tags ^ later_tags
        warnings = []
        if (differences & _LABEL_BIT).any():
            warnings.append(
                "some sites of a read are given with both labels. Check that the positives and "
                "the negatives were extracted from different reads."
            )
        if (differences & _VALIDATION_BIT).any():
            warnings.append(
                "the --validation input has rows that are also trained on, so the validation "
                "figures will be too good. Validate on other reads."
            )
        if (differences == 0).any():
            warnings.append("some rows are given twice, and count twice.")
        return warnings
