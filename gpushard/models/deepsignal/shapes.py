"""Check that feature rows have the shape that a checkpoint was trained on."""

import math
import re

from gpushard.base import InputError
from gpushard.models.deepsignal.rows import Shape
from gpushard.models.deepsignal.weights import SIGNALS_PER_POSITION, Variant
from gpushard.models.files import ModelFiles

#: The shape in the name that deepsignal gives a checkpoint, as in "bn_17.sn_360.epoch_9.ckpt".
_SHAPE_IN_NAME = re.compile(r"bn_(?P<bases>\d+)\.sn_(?P<signals>\d+)")


def check(model: ModelFiles, variant: Variant, name: str, shape: Shape, place: str) -> None:
    """Raise InputError if the rows have a different shape from the checkpoint's training rows.

    The weights determine the signal's length only to within 16 values, and do not determine the
    k-mer's length at all. The checkpoint's `name` usually gives both lengths. `place` is the row or
    the flags from which `shape` was taken, and is quoted in the error.
    """
    if not _accepts_signal_length(variant, shape.signals):
        max_signals = variant.positions * SIGNALS_PER_POSITION
        raise InputError(
            f"{place}: a row has {shape.signals} signals, but the model {model.path} takes "
            f"{max_signals - SIGNALS_PER_POSITION + 1} to {max_signals}. Extract with the "
            "--cent_signals_len that it was trained with."
        )
    named = from_name(name)
    if named is None or not _accepts_signal_length(variant, named.signals):
        return  # A name that contradicts the weights cannot be trusted.
    bases_differ = variant.sequence and named.bases != shape.bases
    signals_differ = variant.positions > 0 and named.signals != shape.signals
    if bases_differ or signals_differ:
        raise InputError(
            f"{place}: a row has {shape.bases} bases and {shape.signals} signals, but the name of "
            f"the model {name} says that it was trained on {named.bases} and "
            f"{named.signals}. Extract with those settings, or rename the checkpoint if its name "
            "is wrong."
        )


def _accepts_signal_length(variant: Variant, length: int) -> bool:
    """Return whether the weights fit a signal of this length.

    A model without a signal branch accepts any length.
    """
    positions = variant.positions
    return positions == 0 or math.ceil(length / SIGNALS_PER_POSITION) == positions


def from_name(name: str) -> Shape | None:
    """Return the shape that a checkpoint's name states, or None if it states none."""
    match = _SHAPE_IN_NAME.search(name)
    return Shape(int(match["bases"]), int(match["signals"])) if match else None
