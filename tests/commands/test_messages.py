"""--quiet, --verbose, and messages through `logging`."""

import logging
import subprocess
import sys

import pytest
from support.helpers import call, cli, python, read, rows, write

import gpushard
from gpushard.base import console


def test_quiet_leaves_only_warnings_and_errors():
    data = rows()
    assert cli("run -q -i in.txt -o out.txt -- cat") == ""
    assert read("out.txt") == data
    warned = cli("run --quiet --restart --retries 1 --retries 2 -- cat")
    assert warned.startswith("warning: --retries is given") and warned.count("\n") == 1
    assert cli("merge --quiet -o in.txt", status=2).startswith("error: ")
    assert "Nothing to run" in cli("run -- cat")


def test_quiet_does_not_hide_that_records_were_left_out():
    rows(8)
    worker = python("[1 // (row != 'row00005') for row in b]")
    assert "1 record" in cli("run -q -i in.txt -o out.tsv --skip-bad 1", *worker)


def test_quiet_does_not_hide_the_warnings_of_samples():
    write("in/a.tsv", "foo\n1\n2\n")
    warnings = [
        line for line in cli("split --each in --job loud").splitlines() if "warning" in line
    ]
    assert warnings
    assert cli("split --each in --quiet").splitlines() == warnings


def test_verbose_names_the_workers_files_and_each_shard():
    rows()
    said = cli("run -v -i in.txt --shards 2", *python("b"))
    assert "w.py" in said and "Finished shard 0 " in said and "Finished shard 1 " in said
    assert "Finished shard" not in cli("run --restart")
    assert "contradict" in cli("run -v -q", status=2)


def test_submitted_jobs_get_the_flag_too():
    rows()
    scripts = call("submit --dry-run --quiet --tasks 1 -i in.txt -o out.txt -- cat").stdout
    commands = [line for line in scripts.splitlines() if " -m gpushard " in line]
    assert len(commands) == 2 and all(" --quiet " in line for line in commands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("set_up", "stderr_starts", "stdout_starts"),
    [
        ("", "Read as ", ""),
        ("logging.getLogger('gpushard').setLevel(logging.WARNING)", "", ""),
        ("logging.basicConfig(stream=sys.stdout)", "", "INFO:gpushard:Read as "),
        (
            "logging.getLogger('gpushard').addHandler(logging.StreamHandler(sys.stdout))",
            "",
            "Read as ",
        ),
    ],
)
def test_a_program_can_silence_or_redirect_messages(set_up, stderr_starts, stdout_starts):
    rows()
    script = f"import logging, sys, gpushard\n{set_up}\ngpushard.split('in.txt')"
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    for shown, start in ((ended.stderr, stderr_starts), (ended.stdout, stdout_starts)):
        assert shown.startswith(start) if start else shown == ""


@pytest.mark.parametrize("flag", ["", "--each"])
def test_quiet_does_not_hide_that_files_were_left_out(flag):
    rows(name="in/a.txt"), rows(name="in/.b.txt")
    assert "with a dot" in cli(f"split -q in {flag}")


def test_quiet_does_not_hide_that_results_are_discarded():
    rows()
    cli("run -i in.txt --rerun-changed -- cat")
    assert "again" in cli("run -q -i in.txt --rerun-changed -- tr a b")
    rows(5)
    assert "planned again" in cli("run -q -i in.txt --rerun-changed -- tr a b")


def test_quiet_never_shows_more_than_the_callers_level(capsys):
    write("in.txt", "foo\n1\n2\n")
    with console.logging_level(logging.ERROR):
        gpushard.split("in.txt", quiet=True)
    assert capsys.readouterr().err == ""
    gpushard.split("in.txt", quiet=True, job="other")
    assert capsys.readouterr().err.startswith("warning: ")
