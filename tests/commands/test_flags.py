"""Flags that are repeated, given with their defaults, or given what is not a path."""

import os

import numpy as np
import pytest
from support.helpers import cli, job_status, lines, python, rows, write

import gpushard


def test_a_flag_that_is_given_its_default_replaces_the_last_workers():
    rows(8)
    worker = python("[1 // (row != 'row00005') for row in b]")
    cli("run -i in.txt -o out --shards 2 --skip-bad 3", *worker)
    assert "--restart" in cli("run -o out --skip-bad 0", status=2)
    cli("run --skip-bad 0 --restart --retries 0", status=1)
    assert gpushard.run(skip_bad=1)["records_skipped"] == 1
    assert gpushard.run(restart=True)["records_skipped"] == 1
    with pytest.raises(gpushard.Error, match="line 6"):
        gpushard.run(restart=True, skip_bad=0)


def test_repeated_lists_add_up():
    write("in.csv", "id,url,a,b\n1,u,2,3\n")
    flags = "--columns a --columns b --keep-columns id --keep-columns url --keep-columns id"
    cli(f"run -i in.csv -o out.csv {flags}", *python("{'sum': b['a'] + b['b']}"))
    assert lines("out.csv") == ["id,url,sum", "1,u,5"]


def test_two_workers_are_refused_and_another_repeat_is_warned_of():
    rows(4)
    assert "--python is given" in cli("run -i in.txt --python w.py:a --python w.py:b", status=2)
    assert "--model is given" in cli("run -i in.txt --model a --model b", status=2)
    assert "last value is used: 2" in cli("run -i in.txt --shards 3 --shards 2", *python("b") * 2)
    assert job_status()["shards"]["total"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("url", ["s3://bucket/{name}", "s3:/bucket/{name}", "zip::gs://b/{name}"])
@pytest.mark.parametrize(
    "line",
    [
        "run -i in.txt --job URL -- cat",
        "run -i in.txt --scratch URL -- cat",
        "split in.txt --job URL",
        "frequency in.txt -o URL",
        "train -i in.txt --denoise -o URL",
    ],
)
def test_a_url_is_never_a_local_path(line, url):
    rows()
    assert "is a URL" in cli(line.replace("URL", url), status=2)
    assert sorted(os.listdir()) == ["in.txt", "tmp"]


@pytest.mark.parametrize(
    "line", ["run -i in.txt -o URL -- cat", "run -i URL -- cat", "merge -o URL"]
)
def test_a_url_that_has_lost_a_slash_is_no_local_path(line):
    rows()
    assert "lost a slash" in cli(line.replace("URL", "s3:/bucket/key"), status=2)
    assert sorted(os.listdir()) == ["in.txt", "tmp"]


def test_a_name_in_an_output_needs_each():
    rows()
    assert "--each" in cli("run -i in.txt -o {name}.txt -- cat", status=2)
    cli("run -i in.txt -- cat")
    assert "--each" in cli("merge -o {name}.txt", status=2)


def test_the_api_takes_numpys_numbers():
    rows(4)
    numbers = {"shards": np.int64(2), "cpu": np.uint8(1), "retries": np.array(0)}
    numbers |= {"stall_timeout": np.float32(9), "output_header": np.int32(0), "force": np.True_}
    assert gpushard.run(["cat"], input="in.txt", output="out", **numbers)["shards"]["done"] == 2
