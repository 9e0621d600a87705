"""Inputs without records, and results without rows."""

from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import cli, job_status, lines, python, read, write

HEADER = "id,x\n"


def save(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"x": pa.array(range(rows), pa.int16())}), name)
    elif name.endswith(".npy"):
        np.save(name, np.zeros((rows, 2), "f4"))
    elif name.endswith(".h5"):
        with h5py.File(name, "w") as file:
            file["x"] = np.zeros(rows)
    elif name.endswith(".fastq"):
        write(name, "@r\nA\n+\nI\n" * rows)
    elif name.endswith(".txt"):
        write(name, "a\n" * rows)
    else:
        Path(name).mkdir()
        for number in range(rows):
            write(f"{name}/{number}", "")


SUFFIXES = [".txt", ".fastq", ".parquet", ".npy", ".h5", "_folder"]
COUNT = "[1] * len(b['x'] if type(b) is dict else b)"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_empty_input_among_others_is_passed_over(suffix):
    save(f"a{suffix}", 0), save(f"b{suffix}", 2)
    cli(f"run -i a{suffix} -i b{suffix} -o out.tsv", *python(COUNT))
    assert lines("out.tsv") == ["1", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_empty_input_alone_needs_the_flag(suffix):
    save(f"a{suffix}", 0)
    assert "--allow-empty" in cli(f"run -i a{suffix} -o out.tsv", *python(COUNT), status=2)
    cli(f"run -i a{suffix} --allow-empty -o out.tsv", *python(COUNT))
    cli("merge -o out.parquet")
    assert read("out.tsv") == "" and not len(pq.read_table("out.parquet"))
    assert job_status()["shards"]["done"] == 1


def test_a_header_alone_is_known_by_the_other_inputs():
    write("a.csv", HEADER), write("b.csv", HEADER + "r,1\ns,2\n")
    assert "1 empty input" in cli("run -i a.csv -i b.csv -o out.csv -- cat")
    assert read("out.csv") == read("b.csv")


def test_a_command_keeps_an_empty_inputs_header_or_schema():
    write("in.csv", HEADER), save("in.parquet", 0), save("in.npy", 0)
    cli("run -i in.csv --header --allow-empty -o out.csv -- tr a-z A-Z")
    assert read("out.csv") == HEADER.upper()
    cli("run -i in.parquet --job p --allow-empty -o out.parquet -- cat")
    assert pq.read_schema("out.parquet") == pq.read_schema("in.parquet")
    cli("run -i in.npy --job n --allow-empty -o out.npy -- cat")
    assert np.load("out.npy").shape == (0, 2)


def test_a_command_that_fails_on_nothing_still_gives_an_empty_output():
    write("in.csv", HEADER)
    cli("run -i in.csv --header --allow-empty -o out.csv -- false")
    assert read("out.csv") == ""


def test_the_flag_can_be_added_for_samples_that_were_left_out():
    write("in/a.txt", "x\n"), write("in/b.txt", "")
    run = "run --each -i in -o {name}.out"
    assert "--allow-empty" in cli(f"{run} -- cat", status=2)
    assert "Resuming: 1 of 2" in cli(f"{run} --allow-empty -- cat")
    write("in/c.txt", "")
    cli(f"{run} --rerun-changed -- cat")
    assert [read(f"{name}.out") for name in "abc"] == ["x\n", "", ""]


def test_two_empty_halves_are_an_empty_pair():
    save("a.txt", 0), save("b.txt", 0), save("c.txt", 1)
    cli("run --paired -i a.txt -i b.txt --allow-empty -o out.txt -- paste {input} {input2}")
    assert read("out.txt") == ""
    assert "no mate" in cli("split --job j --paired a.txt c.txt --allow-empty", status=2)


def test_a_result_without_rows_keeps_its_header_and_schema():
    save("in.parquet", 4)
    cli("run -i in.parquet --expect any -o out.parquet", *python("{'x': b['x'][:0]}"))
    assert pq.read_schema("out.parquet") == pq.read_schema("in.parquet")
    cli("merge -o out.csv"), cli("merge -o out.npy")
    assert read("out.csv") == "x\n" and np.load("out.npy").dtype == "i2"


def test_a_python_worker_gives_an_empty_table_its_columns():
    save("in.parquet", 0)
    cli("run -i in.parquet --allow-empty -o out.parquet", *python("b"))
    assert pq.read_schema("out.parquet") == pq.read_schema("in.parquet")
