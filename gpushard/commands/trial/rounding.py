"""Recognise results that were computed in bfloat16 or float16, and so round more than float32."""

from collections.abc import Sequence

from gpushard.base import console

#: The relative tolerance for results that were computed in float32, and in a lower precision.
FLOAT32 = 1e-5
LOW_PRECISION = 5e-3
#: The number of significant bits of each type.
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}
#: With fewer different values than this, the values could fit a type by chance.
_MIN_VALUES = 6


def tolerance_for(differing: Sequence[float]) -> float:
    """Return the tolerance for two outputs, given the values of the floats in which they differ."""
    type_name = _low_precision_type(differing)
    if type_name is None:
        return FLOAT32
    console.info(
        f"The values that differ are all {type_name} numbers, so they are compared with "
        f"--tolerance {LOW_PRECISION}."
    )
    return LOW_PRECISION


def _low_precision_type(values: Sequence[float]) -> str | None:
    """Return the type that holds every value exactly, and whose every bit the values make use of.

    Whole numbers, halves and quarters fit such a type too, but are no evidence of it.
    """
    import numpy as np

    with np.errstate(over="ignore"):
        numbers = np.unique(np.array(values, np.float32))
    numbers = numbers[np.isfinite(numbers)].astype(np.float64)
    fine_numbers = numbers[numbers * 4 % 1 != 0]
    if len(fine_numbers) < _MIN_VALUES:
        return None
    mantissas, _ = np.frexp(numbers)
    for name, bits in _SIGNIFICANT_BITS.items():
        scaled = np.ldexp(mantissas, bits)
        if (scaled % 1 == 0).all() and (scaled % 2 == 1).any():
            return name
    return None
