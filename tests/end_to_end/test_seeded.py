"""A few seeds of the two long trials. docs/development.md says how to run more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.crossing import Scenario
from support.helpers import finish, start
from support.mutations import SPECIMENS
from support.places import ROOT

NEED_TENSORFLOW = ["keras", "keras-h5", "saved-model", "care", "cryocare"]
NEED_TENSORFLOW += ["features", "fast5", "checkpoint"]  # to make the checkpoint
PLAIN = [name for name in SPECIMENS if name not in (*NEED_TENSORFLOW, "torch")]


@pytest.mark.parametrize("seed", range(3))
def test_features_crossed_with_kills_and_edits(seed):
    Scenario(Path.cwd(), seed).play()


@pytest.mark.parametrize(
    ("count", "formats"),
    [
        (3, PLAIN),
        pytest.param(2, NEED_TENSORFLOW, marks=pytest.mark.tensorflow),
        pytest.param(2, ["torch"], marks=pytest.mark.torch),
    ],
    ids=["data", "tensorflow", "torch"],
)
def test_a_damaged_file_gives_a_result_or_a_sentence(count, formats):
    variables = os.environ | {"PYTHONPATH": f"{ROOT}/tests"}
    words = [sys.executable, "-P", "-m", "support.mutations", str(count), *formats]
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("offset", [10, 14, 16])
def test_a_bam_file_whose_first_block_misstates_a_size_gets_one_sentence(offset):
    """zlib overlooks these fields. pysam does not, and prints a traceback as it cleans up."""
    SPECIMENS["bam"].make(Path("a.bam"))
    data = bytearray(Path("a.bam").read_bytes())
    data[offset] += 1
    Path("a.bam").write_bytes(data)
    said = finish(start("run -i a.bam -- cat {input}"), 2).stderr
    assert "damaged" in said and "Traceback" not in said
