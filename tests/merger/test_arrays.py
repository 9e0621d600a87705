"""Results that are arrays, merged into HDF5, .npy and text."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.arrays import function, load
from support.helpers import JOB, cli, lines, rows, size_limit, write


def test_arrays_merge_into_text_too():
    write("in.txt", 'a,b\nc"d\n')
    expression = "{'name': np.array(batch), 'p': np.full((len(batch), 2), 0.1, 'f4')}"
    cli("run -i in.txt --format lines -o out.csv --python", function(expression))
    assert lines("out.csv") == ['"a,b",0.1,0.1', '"c""d",0.1,0.1']
    assert "one array" in cli("merge -o out.npy", status=2)
    cli("merge -o out.h5")
    assert load("out.h5")["name"].tolist() == [b"a,b", b'c"d']


def test_text_results_are_not_passed_off_as_hdf5():
    rows()
    assert "needs arrays" in cli("run -i in.txt -o out.h5 -- cat", status=2)
    assert not Path("out.h5").exists()


@pytest.mark.parametrize(
    "expression",
    [
        "batch.astype('f4' if batch[0] < 6 else 'f8')",
        "np.zeros((3, 1 if batch[0] < 6 else 2))",
        "batch if batch[0] < 6 else list(batch)",
    ],
)
def test_results_that_disagree_name_the_shard(expression):
    np.save("in.npy", np.arange(9))
    said = cli("run -i in.npy --shards 3 -o out.h5 --python", function(expression), status=1)
    assert "disagree" in said and "shard 2" in said
    assert not Path("out.h5").exists()


def test_a_damaged_array_result_is_redone():
    np.save("in.npy", np.arange(9))
    cli("run -i in.npy --shards 3 --python", function("batch"))
    os.truncate(next(JOB.glob("results/1/000001.*-*")), 100)
    assert "damage to shard 1" in cli("merge -o out.h5", status=1)
    cli("run -o out.h5")
    assert load("out.h5")["output"].tolist() == list(range(9))


@pytest.mark.slow
def test_a_refused_write_of_hdf5_is_a_clear_error():
    np.save("in.npy", np.zeros(100_000))
    run = f"run -i in.npy --shards 2 --python {function('batch')}"
    assert "File too large" in cli(run, status=1, preexec_fn=size_limit(50_000))
    cli(run)
    assert "File too large" in cli("merge -o out.h5", status=1, preexec_fn=size_limit(50_000))
    assert not Path("out.h5").exists()
