"""A text table's cells as a model's numbers."""

import numpy as np
import pytest
from support.helpers import JOB, write

import gpushard
from gpushard.job import plan
from gpushard.job.paths import Job
from gpushard.splitter.dispatch import open_source
from gpushard.splitter.text.columns import TableColumns


def numbers(name, content):
    gpushard.split(write(name, content), shards=1)
    job = Job.at(JOB)
    table = TableColumns(open_source(job, plan.load(job)), allow_nan=False)
    (batch,) = table.batches(0, 9, [table.select("x,y", "--columns")], [np.dtype(float)], [])
    return batch.data[0].tolist()


@pytest.mark.parametrize(
    "saved",
    [
        '"x"\t"y"\n"1200"\t"0.5"\n',
        '"x"\t"y"\n"row name"\t1200\t0.5\n',
        "x;y\n1200;0,5\n;\n",
        "x y\n 1200   5e-1\n",
    ],
)
def test_numbers_as_other_programs_write_them(saved):
    assert numbers("in.txt", saved) == [[1200, 0.5]]


def test_a_point_among_decimal_commas_is_not_guessed_at():
    with pytest.raises(gpushard.Error, match=r"line 2 .*'1\.200' is ambiguous"):
        numbers("in.csv", "x;y\n1.200;0,5\n")
