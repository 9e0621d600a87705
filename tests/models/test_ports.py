"""Fitting data to a model's inputs."""

import numpy as np
import pytest

import gpushard
from gpushard.models import ports
from gpushard.models.ports import Port


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 3, 2)), r"shape \[3, 2\]"),
        (np.full((2, 2, 3), 0.5), "holds values"),
        (np.full((2, 2, 3), b"x"), "is .S1"),
    ],
)
def test_data_are_not_forced_into_an_input(array, message):
    with pytest.raises(gpushard.Error, match=message):
        Port("x", (None, 2, 3), np.dtype("i4")).fit(array, "data")


def test_one_input_is_not_fed_a_guess_among_datasets():
    port = Port("x", (None, 3), np.dtype("f4"))
    with pytest.raises(gpushard.Error, match="matched by name"):
        ports.match_columns([port], {"a": "a", "b": "b"}, picked=False, stackable=False)
