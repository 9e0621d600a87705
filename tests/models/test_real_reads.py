"""deepsignal checkpoints straight on real fast5 files."""

import pytest
from support.deepsignal import EXPECTED, assert_same_calls
from support.fast5 import simulated_read
from support.helpers import JOB, cli, job_status, lines, write
from support.places import NANOPORE

pytestmark = [pytest.mark.tensorflow, pytest.mark.public_data]

SHORT = (
    "--kmer-len 13 --cent-signals-len 120 --motifs GATC,CAWG --mod-loc 1 --normalize-method zscore"
)


# test_deepsignal.py crosses every variant with every runtime, on the features of these reads.
@pytest.mark.parametrize(
    ("runtime", "variant"),
    [
        ("tensorflow", ""),
        pytest.param("torch", "", marks=pytest.mark.torch),
        *(("onnx", variant) for variant in ("", "no_base", "no_rnn", "no_cnn")),
    ],
)
def test_real_reads_give_deepsignals_calls(checkpoints, variant, runtime):
    cli("split --shards 2", NANOPORE / "reads")
    flags = f"-o calls.tsv --runtime {runtime} {SHORT if variant else ''}"
    said = cli(f"run {flags} --model", checkpoints / (variant or "full"))
    assert "1 read unusable: Tombo could not re-squiggle it" in said
    assert "ch177_read479" in lines(JOB / "unusable-reads.tsv")[0]
    assert "1 read unusable" in job_status()["notes"][0]
    expected = EXPECTED / (f"calls_13x120_{variant}.tsv" if variant else "calls.tsv")
    for name, source in (("ours", "calls.tsv"), ("theirs", expected)):
        write(name, "\n".join(sorted(lines(source))))
    assert_same_calls("ours", "theirs")


def test_a_job_with_no_usable_read_fails_early_with_the_causes(model):
    simulated_read("mine/a.fast5", group="RawGenomeCorrected_001")
    said = cli("run -i mine --model", model, "-i", NANOPORE / "other-fast5", status=2)
    for cause in ("not re-squiggled", "multi-read", "but RawGenomeCorrected_001"):
        assert said.count(cause) == 1
