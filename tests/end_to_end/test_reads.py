"""deepsignal checkpoints straight on fast5 files."""

import numpy as np
import pytest
from nanopore import NANOPORE, simulated_read
from support.deepsignal import EXPECTED, assert_same_calls
from support.helpers import JOB, cli, job_status, lines, write

pytestmark = pytest.mark.tensorflow


@pytest.mark.public_data
def test_real_reads_give_deepsignals_calls_and_the_unusable_one_is_reported(checkpoints):
    cli("split", NANOPORE / "reads")
    said = cli("run --cpu 2 -o calls.tsv --model", checkpoints / "full")
    assert "1 read unusable: Tombo could not re-squiggle it" in said
    assert "ch177_read479" in lines(JOB / "unusable-reads.tsv")[0]
    assert "1 read unusable" in job_status()["notes"][0]
    for name, source in (("ours", "calls.tsv"), ("theirs", EXPECTED / "calls.tsv")):
        write(name, "\n".join(sorted(lines(source))))
    assert_same_calls("ours", "theirs")


@pytest.mark.public_data
def test_a_job_with_no_usable_read_fails_early_with_the_causes(model):
    simulated_read("mine/a.fast5", group="RawGenomeCorrected_001")
    said = cli("run -i mine --model", model, "-i", NANOPORE / "other-fast5", status=2)
    for cause in ("not re-squiggled", "multi-read", "but RawGenomeCorrected_001"):
        assert said.count(cause) == 1


def test_simulated_reads_with_deepsignals_spellings_and_extracting_processes(model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    for number in range(12):
        simulated_read(f"reads/{number}.fast5", group="Mine")
    simulated_read("reads/flat.fast5", group="Mine", signal=np.zeros(999, "i2"))
    simulated_read("reads/no-site.fast5", "A" * 40, group="Mine")
    write("reads/notes.txt", "no read"), write("ref.fa", ">chr2\nACGT\n")
    flags = (
        "--corrected_group Mine --mod_loc 1 --reference_path ref.fa --kmer_len 13 --batch-size 16"
    )
    said = cli(f"run -i reads --shards 2 -o calls.tsv {flags} --model", model)
    assert [line.split("\t")[4] for line in lines("calls.tsv")] == [str(n // 7) for n in range(84)]
    assert "no deviation" in said and "not a fast5 file" in said and "13 reads called, but" in said
    assert "--precision was None" in cli("run --precision bfloat16", status=2)
    cli("run --precision bfloat16 --restart -o half.tsv")
    full, half = (np.loadtxt(name, usecols=6) for name in ("calls.tsv", "half.tsv"))
    assert 0 < np.abs(full - half).max() < 0.05
