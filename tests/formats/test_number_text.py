"""The quick spelling of floats must be NumPy's own."""

import numpy as np
import pytest

from gpushard.formats import arrow, number_text


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "bits"), [("f2", "u2"), ("f4", "u4"), ("f8", "u8")])
def test_floats_are_spelled_as_numpy_does(dtype, bits):
    random = np.random.default_rng(0)
    any_bits = random.integers(0, np.iinfo(bits).max, 20_000, bits).view(dtype)
    usual = random.normal(size=50_000) * 10.0 ** random.integers(-6, 9, 50_000)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.concatenate([any_bits, usual.astype(dtype), usual.round(2).astype(dtype)])
        expected = values.astype(str).tolist()
    assert number_text.format_numbers(arrow.from_numpy(values)).to_pylist() == expected
