"""Weights whose description asks for more than the network."""

from pathlib import Path

import pytest
from support.helpers import write

from gpushard.base import console
from gpushard.models import bioimage_io


@pytest.mark.parametrize(
    ("name", "steps", "is_warned"),
    [
        ("rdf.yaml", "[{name: zero_mean_unit_variance, kwargs: {axes: yx}}]", True),
        ("bioimageio.yaml", "\n  - id: ensure_dtype\n  - id: scale_range", True),
        ("bioimageio.yaml", "\n  - id: ensure_dtype", False),
        ("rdf.yaml", "[]", False),
    ],
)
def test_preprocessing_is_warned_of(name, steps, is_warned):
    write(f"package/{name}", f"inputs:\n- name: raw\n  preprocessing: {steps}\n")
    with console.captured() as messages:
        bioimage_io.warn_about_processing(Path("package/weights.onnx"))
    assert [name in message.text for message in messages] == [True] * is_warned
