"""The Python API."""

from pathlib import Path

import pytest
from support.helpers import read, rows

import gpushard


@pytest.mark.processes
def test_the_api_does_the_whole_job(two_gpus):
    data = rows()
    assert gpushard.split(Path("in.txt"), shards=4, job="j") == 4
    with pytest.raises(gpushard.Error, match="No shard is done"):
        gpushard.merge("out.txt", job="j")
    gpushard.run(command=["tr", "a-z", "A-Z"], gpus=[0, 1], job="j")
    gpushard.merge(output=Path("out.txt"), job="j")
    assert read("out.txt") == data.upper()
    assert gpushard.status(job="j")["records_out"] == 40


@pytest.mark.parametrize(
    "flags", [{"command": "cat -n"}, {"retries": -1}, {"expect": "all"}, {"shard_size": "big"}]
)
def test_the_api_refuses_bad_values(flags):
    rows()
    with pytest.raises(gpushard.Error) as caught:
        gpushard.run(**{"command": ["cat"], "input": "in.txt", **flags})
    assert caught.value.exit_status == 2
