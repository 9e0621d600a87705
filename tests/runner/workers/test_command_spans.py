"""--shards-per-start: one start of a command takes several shards."""

import gzip
import json
import math
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from support.helpers import JOB, cli, job_status, lines, needs, read, rows, sh, write

from gpushard.runner import batch_systems, span_rules

COUNTED = "--", "sh", "-c", "echo >>starts; cat"
COPY = "--shards-per-start 3 -- cp {input} {output}"


def results():
    return sorted(path.name.partition(".")[0] for path in JOB.glob("results/1/*.json"))


@pytest.fixture
def slow(monkeypatch):
    """Every shard counts as slow."""
    monkeypatch.setattr(span_rules, "_SLOW_SECONDS", 0)


def test_a_number_is_obeyed_and_all_counts_are_of_shards():
    data = rows()
    said = cli("run -i in.txt -o out.txt --shards 10 --shards-per-start 4", *COUNTED)
    assert read("out.txt") == data and "from 10 shards" in said
    assert results() == ["000000-000003", "000004-000007", "000008-000009"]
    assert job_status()["shards"]["done"] == job_status()["devices"][0]["shards"] == 10
    assert json.loads(read(JOB / "plan.json"))["format"] == 3
    assert "Nothing to run" in cli("run --shards-per-start 1") and len(lines("starts")) == 3


def test_each_input_has_spans_of_its_own_with_its_header():
    texts = ["".join(f"{name}{n},{n}\n" for n in range(20)) for name in "ab"]
    (
        write("a.csv", "id,x\n" + texts[0]),
        write("b.csv.gz", gzip.compress(f"id,x\n{texts[1]}".encode())),
    )
    cli(f"run -i a.csv -i b.csv.gz -o out.csv --shards 8 {COPY}")
    assert read("out.csv") == "id,x\n" + "".join(texts) and len(results()) == 4


@pytest.mark.slow
def test_arrays_tables_and_files():
    with h5py.File("in.h5", "w") as file:
        file["x"] = np.arange(40).reshape(20, 2)
    cli(f"run -i in.h5 -o out.npy --job h --shards 7 {COPY}")
    assert np.load("out.npy").ravel().tolist() == list(range(40))
    (frame := pd.DataFrame({"x": range(20)})).to_parquet("in.parquet", row_group_size=2)
    cli(f"run -i in.parquet -o out.parquet --job p --shards 7 {COPY}")
    assert pd.read_parquet("out.parquet").equals(frame)
    names = [str(write(f"in/{n:02}", "x").absolute()) for n in range(20)]
    cli("run -i in -o out.txt --shards 7 --shards-per-start 3 -- cat")
    assert lines("out.txt") == names and len(results()) == 3


@needs("samtools")
def test_bam():
    records = [f"r{n}\t0\tc\t{n + 1}\t9\t4M\t*\t0\t0\tACGT\tIIII" for n in range(30)]
    write("in.sam", "\n".join(["@SQ\tSN:c\tLN:99", *records, ""]))
    subprocess.run(["samtools", "view", "-b", "-o", "in.bam", "in.sam"], check=True)
    cli(f"run -i in.bam -o out.sam --shards 7 {COPY}")
    assert lines("out.sam")[-30:] == records and job_status()["records_out"] == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "word", "spanned"),
    [
        ("", "", True),
        ("--shards 16", "", False),
        ("--shard-size 23", "", False),
        ("", "{shard}", False),
        ("--expect nonempty", "", False),
        ("--shards-per-start 1", "", False),
        ("--shards 16 --expect any --shards-per-start auto", "{shard}", True),
    ],
)
def test_the_default_spans_only_where_the_output_cannot_change(slow, flags, word, spanned):
    data = rows(48)
    said = cli(f"run -i in.txt -o out.txt {flags}", *COUNTED, word)
    assert read("out.txt") == data
    assert (len(lines("starts")) < 16) == spanned == ("The command starts in" in said)


def test_a_quick_command_is_not_spanned_and_its_job_stays_in_format_1():
    rows()
    cli("run -i in.txt", *COUNTED)
    assert len(lines("starts")) == 16 and json.loads(read(JOB / "plan.json"))["format"] == 1


def test_a_bad_shard_is_isolated_and_the_rest_are_kept():
    data = rows(32)
    script = "awk '/row00021/ && system(\"test -e mended\") {exit 3} 1'"
    said = cli("run -i in.txt --shards 16 --shards-per-start 16", *sh(script), status=1)
    assert "Each half will be tried separately" in said and "15 of 16 shards are done" in said
    assert [failure["shard"] for failure in job_status()["failed"]] == [10]
    write("mended", "")
    cli("run -o out.txt")
    assert read("out.txt") == data


def test_a_damaged_span_is_computed_again_at_any_length():
    data = rows()
    cli("run -i in.txt --shards 8 --shards-per-start 4 -- cat")
    next(JOB.glob("results/1/000004-000007.*-*")).write_text("torn")
    assert "damage to shards 4-7" in cli("merge -o out.txt", status=1)
    assert job_status()["shards"]["done"] == 4
    cli("run -o out.txt --shards-per-start 3")
    assert read("out.txt") == data


def test_spans_stay_within_the_scratch_space(monkeypatch):
    rows()
    monkeypatch.setattr(span_rules, "_free_scratch_bytes", lambda _: 120)
    cli(f"run -i in.txt --shards 8 {COPY}")
    assert len(results()) == 4


def test_what_cannot_be_spanned_is_refused():
    np.save("in.npy", np.zeros((8, 8)))
    assert "raise --tile" in cli(f"run -i in.npy --tile 4 {COPY}", status=2)
    assert "only to a command" in cli("run --shards-per-start 2 --python w.py:f", status=2)
    assert "auto or a whole number" in cli("run --shards-per-start 0 -- cat", status=2)


@pytest.mark.parametrize(("left", "seconds"), [("1-02:03:04", 93784), ("5:06", 306), ("?", None)])
def test_the_time_limit_of_a_scheduler(monkeypatch, left, seconds):
    assert batch_systems.end_time() == math.inf
    write("bin/squeue", f"#!/bin/sh\necho '{left}'\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(time, "time", lambda: 0)
    assert batch_systems.end_time() == seconds
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1234")
    assert batch_systems.end_time() == 1234
