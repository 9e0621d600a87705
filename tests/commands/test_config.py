"""--config: flags from a TOML file."""

import json
import os

import pytest
from support.helpers import call, cli, job_status, lines, read, rows, write

from gpushard import cli as command_line
from gpushard.commands import config

JOB_FILE = """
    input = ["in.txt"]
    output = "out.txt"
    shard_records = 10
    gpus = [0, 1]
    python = "w.py:f"
    [param]
    text = "007"
    more = {a = [1, true]}
    [submit]
    tasks = 2
"""


@pytest.fixture(autouse=True)
def job_file(two_gpus):
    rows(), write("job.toml", JOB_FILE)
    write("w.py", "def f(batch, text, more):\n    return [repr([text, more])] * len(batch)\n")


def test_one_file_serves_every_step():
    assert "4 shards" in cli("split --config job.toml")
    cli("run --config job.toml")
    assert lines("out.txt") == ["['007', {'a': [1, True]}]"] * 40
    assert "already holds" in cli("merge --config job.toml")
    assert json.loads(call("status --json --config job.toml").stdout)["state"] == "done"
    cli("report --config job.toml")
    assert os.path.exists("report.html") and len(lines("out.txt")) == 40


def test_the_command_line_wins_even_with_another_flag_of_the_same_kind():
    rows(5, "other.txt")
    said = cli("run --config job.toml -i other.txt -o mine.txt --cpu 1 --shards 2 --param text=x")
    assert lines("mine.txt") == ["['x', {'a': [1, True]}]"] * 5 and "more than once" not in said
    assert job_status()["shards"]["total"] == 2
    write("job.toml", 'input = "in.txt"\npython = "w.py:f"\nheader = true')
    assert call("run --config job.toml --job j --no-header -o - -- cat").stdout == read("in.txt")


def test_a_command_a_false_switch_and_a_commands_own_table():
    text = 'input = "in.csv"\nheader = false\ncommand = ["tr", "a", "b"]\nrestart = false\n'
    write("job.toml", ("\ufeff" + text + 'output = "x"\n[run]\noutput = "-"').encode())
    write("in.csv", "a,a\n1,2\n")
    assert call("run --config job.toml").stdout == "b,b\n1,2\n" and job_status()["records_in"] == 2
    assert "-- tr a b" in call("submit --config job.toml --tasks 1 --dry-run").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size = 3", "'bach_size' is unknown. The nearest key is batch-size"),
        ("[run]\ntasks = 3", "in [run]: 'tasks' is unknown"),
        ("[rum]\ncpu = 3", "The nearest key is run"),
        ("batch_size = 3\nbatch-size = 4", "set twice"),
        ('restart = "false"', "true or false"),
        ("batch_size = true", "text in quotes or a number"),
        ("batch_size = 2.5", "not a valid integer"),
        ('output = ["a", "b"]', "a single value"),
        ("job = 2026-01-01", "text in quotes or a number"),
        ('command = "cat -n"', "a list of arguments"),
        ("[param]\nday = 2026-01-01", "Put it in quotes"),
        ("cpu = ", "not valid TOML"),
        ("cpu = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_refused(text, message):
    write("job.toml", text)
    assert message in cli("run -i in.txt --config job.toml", status=2)


def test_submit_does_not_ignore_a_limit():
    write("job.toml", "limit = 5")
    assert "[run]" in cli("submit --config job.toml --tasks 1 -i in.txt -- cat", status=2)


@pytest.mark.parametrize("name", command_line.app.commands)
def test_every_command_takes_a_file(name):
    write("job.toml", "jop = 1")
    assert "The nearest key is job" in cli(f"{name} --config job.toml", status=2)
    assert config.keys_of(command_line.app.commands[name])


def test_parameters_are_overridden_one_by_one_and_a_limit_is_followed():
    write("job.toml", "limit = 2\nno-header = false\n" + read("job.toml") + "[run.param]\nmore = 1")
    cli("run --config job.toml")
    assert lines("out.first-2.txt") == ["['007', 1]"] * 2
    status = json.loads(call("status --json --config job.toml").stdout)
    assert status["records_in"] == 2 and "header" not in status["provenance"][0]["command"]


def test_another_command_does_not_take_the_runs_output():
    write("job.toml", "force = true\n" + read("job.toml")), write("out.txt", "calls")
    assert "--output" in cli("frequency --config job.toml in.txt", status=2)
    assert read("out.txt") == "calls"


def test_a_limit_is_followed_for_any_job_and_an_underscored_flag_is_a_key():
    write("job.toml", "limit = 2\nmethy_label = 1\n" + read("job.toml"))
    cli("run --config job.toml --job w")
    assert json.loads(call("status --json --config job.toml --job w").stdout)["records_in"] == 2
