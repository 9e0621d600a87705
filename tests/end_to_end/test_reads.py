"""deepsignal checkpoints straight on fast5 files, with processes that extract."""

import numpy as np
import pytest
from support.fast5 import simulated_read
from support.helpers import cli, lines, write

pytestmark = pytest.mark.tensorflow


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
    assert "no deviation" in said and "not a fast5 file" in said
    assert "13 reads with pos_in_strand -1" in said
    assert "--precision was None" in cli("run --precision bfloat16", status=2)
