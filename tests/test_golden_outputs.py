"""What the release 5df1534 wrote rightly for each kind of return value is still written."""

import json

import pytest
from support import golden
from support.places import DATA

RELEASED = json.loads((DATA / "golden-outputs.json").read_text())
#: For each output in which the release changed a shape or a type: why, and what it must hold.
CORRECTED = json.loads((DATA / "corrected-outputs.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("case", golden.CASES)
def test_the_output_is_as_released(case):
    golden.compute(case)
    expected = {suffix: held for suffix, held in RELEASED[case].items() if held is not None}
    expected |= CORRECTED.get(case, {}).get("outputs", {})
    assert {suffix: golden.described(suffix) for suffix in expected} == expected


def test_no_csv_or_tsv_has_changed():
    assert not any({"csv", "tsv"} & set(one["outputs"]) for one in CORRECTED.values())
