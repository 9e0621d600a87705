"""Discovery drops no file, and only the worker's own writes exempt one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import (
    JOB,
    cli,
    finish,
    job_status,
    leftovers,
    lines,
    read,
    rows,
    sh,
    start,
    wait_for,
    write,
)

from gpushard.job import dependencies, inputs
from gpushard.job.dependencies import Change, Decision, Policy, Role
from gpushard.job.watching import AbsentNames

RERUN = "run -i in.txt -o out --rerun-changed"
EDIT, LOG = Change("w.py", ""), Change("log", "", Role.DATA)


@pytest.mark.parametrize(
    ("changes", "policy", "state", "decision"),
    [
        ([], Policy(), "results", Decision.RESUME),
        ([], Policy(restart=True), "results", Decision.START_AFRESH),
        ([EDIT], Policy(), "", Decision.START_AFRESH),
        ([EDIT], Policy(), "results", Decision.REFUSE),
        ([EDIT], Policy(rerun_changed=True), "results", Decision.START_AFRESH),
        ([EDIT], Policy(keep_results=True, rerun_changed=True), "results", Decision.KEEP_RESULTS),
        ([LOG], Policy(), "peers", Decision.RESUME),
        ([LOG], Policy(), "peers results", Decision.REFUSE),
        ([LOG, EDIT], Policy(), "peers", Decision.START_AFRESH),
    ],
)
def test_the_decision(changes, policy, state, decision):
    found = dependencies.decide(
        changes, policy, has_results="results" in state, has_peers="peers" in state
    )
    assert found is decision


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("genome.fa.out", "genome.fa.out"),
        ("model.log", "--log=model.log"),
        ("weights", "-wweights"),
        ("b.fa", "--refs=a.fa,b.fa"),
        ("b.fa", "db:b.fa"),
        ("b.fa", "@b.fa"),
        ("my ref", "open('my ref')"),
    ],
)
@pytest.mark.parametrize("at_first", [None, "", "OLD\n"], ids=["missing", "empty", "there"])
def test_a_file_is_watched_whatever_its_name_and_state(name, word, at_first):
    rows(1), write("tool.sh", f"cat '{name}' 2>/dev/null | grep . || echo none\n")
    if at_first is not None:
        write(name, at_first)
    for text in ("NEW\n", "NEWER\n"):
        cli(f"{RERUN} -- sh tool.sh", word)
        write(name, text)
        cli(f"{RERUN} -- sh tool.sh", word)
        assert read("out") == text


@pytest.mark.parametrize("shell", ["sh -c", "bash -ce"])
def test_a_quoted_bracket_is_no_redirection(shell):
    rows(1)
    for text in (">a\n", ">b\n"):
        write("ref.fa", text)
        cli(f"{RERUN} -- {shell}", "grep '>' ref.fa")
        assert read("out") == text


def test_a_sampled_file_counts_as_changed_when_its_time_does(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_HASHED_BYTES", 2)
    rows(1), write("ref.fa", "OLD\n")
    cli("run -i in.txt -- cat ref.fa")
    os.utime("ref.fa", (1, 1))
    assert "too large to compare" in cli("run", status=2)


@pytest.mark.slow
def test_a_file_that_grows_throughout_is_not_taken_for_a_log():
    rows(2), write("ref.fa", "OLD\n")
    copying = subprocess.Popen(["sh", "-c", "while :; do echo A >>ref.fa; sleep .01; done"])
    # An inline worker would count the test's children as its own.
    run = start("run -i in.txt --cpu 1", *sh("sleep .1; head -n 1 ref.fa"))
    try:
        assert "ref.fa changed during the run" in finish(run, 2).stderr
    finally:
        copying.kill(), copying.wait()
    assert job_status()["shards"]["done"] == 0 and not leftovers()


def test_an_exemption_ends_with_its_generation():
    rows(2)
    cli("run -i in.txt -- sh -c", 'echo ran >>"$1"; cat', "sh", "notes")
    assert lines("notes") == ["ran"] * 2 and not leftovers()
    assert "notes" in job_status()["notes"][0]
    for text in ("OLD\n", "NEW\n"):
        write("notes", text)
        cli(f"{RERUN} --expect any -- cat notes")
        assert read("out") == text * 2


def test_a_result_from_a_file_that_was_edited_and_restored_is_made_again():
    rows(1), write("ref.fa", "OLD\n")
    script = (
        "if mkdir once; then echo NEW >ref.fa; cat ref.fa; echo OLD >ref.fa; else cat ref.fa; fi"
    )
    cli("run -i in.txt -o out", *sh(script))
    assert read("out") == "OLD\n"


@pytest.mark.processes
def test_a_log_that_only_one_shard_writes_does_not_stop_the_other_workers():
    data = rows(4)
    write("tool.sh", '[ $2 != 0 ] || { echo odd >>"$1"; sleep 1; }; sleep .2; cat\n')
    cli("run -i in.txt -o out --cpu 2 -- sh tool.sh odd.txt {shard}")
    assert read("out") == data and lines("odd.txt") == ["odd"]


@pytest.mark.processes
def test_a_run_joins_another_whose_first_shard_is_writing_its_log():
    data = rows(4)
    write("tool.sh", 'echo ran >>"$1"; until [ -e go ]; do sleep .02; done; cat\n')
    run = "run -i in.txt -o out --cpu 1 -- sh tool.sh notes"
    first = start(run)
    wait_for(lambda: lines("notes") and any((JOB / "runs").glob("*.json")))
    second = start(run)
    wait_for(lambda: len(lines("notes")) == 2)
    Path("go").touch()
    finish(first), finish(second)
    assert read("out") == data and not (JOB / "generations/2.json").exists()


@pytest.mark.processes
@pytest.mark.parametrize("flags", ["", f"--interpreter {sys.executable}"], ids=["own", "other"])
@pytest.mark.parametrize(
    "writing",
    [
        "open(log, 'a').write('ran')",
        "__import__('sqlite3').connect(log).execute('create table if not exists t (x)')",
    ],
)
def test_a_python_worker_may_write_a_file_that_it_is_given(flags, writing):
    rows(3), write("w.py", f"def f(batch, log):\n    {writing}\n    return batch\n")
    cli(f"run -i in.txt --python w.py:f --param log=notes {flags}")
    assert "Nothing to run" in cli("run")


@pytest.mark.slow
def test_another_interpreters_log_is_known_to_be_one_before_it_is_written():
    """Or else a worker that is still loading would take the first line for a user's edit."""
    rows(1)
    code = "import subprocess, sys\ndef f(batch, log):\n    open(log, 'a').write('ran')\n"
    code += "    status = [sys.executable, '-m', 'gpushard', 'status']\n"
    code += "    said = subprocess.run(status, capture_output=True, text=True)\n"
    write("w.py", code + "    return [str('itself writes notes' in said.stdout + said.stderr)]\n")
    cli(f"run -i in.txt -o out --python w.py:f --param log=notes --interpreter {sys.executable}")
    assert lines("out") == ["True"]


@pytest.mark.slow
def test_the_runs_own_output_and_log_are_not_dependencies():
    rows(2)
    command = "run -i in.txt -o out -- sh -c cat sh out log"
    for _ in range(2):
        with open("log", "a") as log:
            assert start(command, stderr=log).wait() == 0, read("log")
    assert "Nothing to run" in read("log")


def test_files_for_each_sample_are_pointed_out_but_the_input_folder_is_not():
    write("in/a.txt", "1\n"), write("refs/a.fa", "A\n")
    said = cli("run --each -i in -- sh -c cat sh in refs/{name}.fa")
    assert "--track refs." in said and said.count("not watched") == 1


def test_a_folder_of_links_that_is_staged_anew_keeps_its_results():
    write("data/a", "a\n"), write("other/a", "b\n")
    os.utime("other/a", ns=(0, os.stat("data/a").st_mtime_ns))
    said = []
    for number, source in enumerate(["data", "data", "other"]):
        Path(f"{number}/reads").mkdir(parents=True)
        Path(f"{number}/reads/a").symlink_to(Path(source, "a").absolute())
        run = "run --rerun-changed --job ../job -i reads -o out -- cat {record}"
        said.append("Nothing to run" in cli(run, cwd=str(number)))
    assert said == [False, True, False] and read("2/out") == "b\n"


def test_which_of_very_many_names_exist():
    here = os.getcwd()
    names = [f"id{n}" for n in range(2000)] + [
        "d",
        "d/",
        "d/e",
        "d//e",
        "./d/../d/e",
        "d/e/f",
        "d/x",
    ]
    absent = AbsentNames((name, f"{here}/{name}") for name in names)
    assert list(absent.existing()) == []
    write("id7", ""), write("d/e", "")
    assert {name for name, _ in absent.existing()} == {
        "id7",
        "d",
        "d/",
        "d/e",
        "d//e",
        "./d/../d/e",
    }
