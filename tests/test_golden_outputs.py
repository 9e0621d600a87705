"""What the release 5df1534 wrote rightly for each kind of return value is still written."""

import json

import pytest
from support import golden
from support.helpers import DATA

RELEASED = json.loads((DATA / "golden-outputs.json").read_text())


@pytest.mark.parametrize("case", golden.CASES)
def test_the_output_is_as_released(case):
    golden.compute(case)
    expected = {suffix: held for suffix, held in RELEASED[case].items() if held is not None}
    assert {suffix: golden.described(suffix) for suffix in expected} == expected
