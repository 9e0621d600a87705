"""Features and calls in deepsignal's formats."""

import pytest

from support.helpers import lines
from support.places import DATA, PUBLIC

NAME = "bn_13.sn_100.epoch_0.ckpt"

RUNTIMES = ["onnx", "tensorflow", pytest.param("torch", marks=pytest.mark.torch)]
FEATURES = DATA / "simulated_features.tsv"


EXPECTED = PUBLIC / "nanopore/expected"


def assert_same_calls(ours, theirs):
    assert lines(theirs)
    for one, other in zip(lines(ours), lines(theirs), strict=True):
        a, b = one.split("\t"), other.split("\t")
        assert a[:6] + a[8:] == b[:6] + b[8:]
        assert list(map(float, a[6:8])) == pytest.approx(list(map(float, b[6:8])), abs=1e-5)
