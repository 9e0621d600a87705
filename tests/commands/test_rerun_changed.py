"""--rerun-changed: resume if nothing changed, and otherwise compute afresh."""

import json
import os
import subprocess

import pytest
from support.helpers import JOB, cli, job_status, lines, python, read, rows, write

from gpushard.job import inputs

RUN = "run -i in.txt -o out.txt --rerun-changed"
LOGGED = "--", "sh", "-c", "echo >>started; tr a-z A-Z"


@pytest.fixture(autouse=True)
def first_run():
    rows(3)
    cli(RUN, *LOGGED)
    os.remove("started")


def test_a_touch_costs_nothing_and_leaves_the_output_newer():
    os.utime("out.txt", (0, 0)), os.utime("in.txt")
    cli(RUN, *LOGGED)
    assert not lines("started") and os.stat("out.txt").st_mtime >= os.stat("in.txt").st_mtime
    assert json.loads(read(JOB / "plan.json"))["format"] == 1


def test_a_touch_of_an_input_too_large_to_hash_is_a_change(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_HASHED_BYTES", 1)
    cli(f"{RUN} --job other --force", *LOGGED), os.utime("in.txt")
    assert "planned again" in cli(f"{RUN} --job other", *LOGGED)


@pytest.mark.slow
def test_an_edit_between_the_sampled_parts_is_seen():
    text = b"a" * 99 + b"\n"
    write("in.txt", text * 100_000)
    cli(f"{RUN} --shards 1 -- cat")
    with open("in.txt", "r+b") as file:
        os.pwrite(file.fileno(), b"b", 100_000)
    cli(f"{RUN} --shards 1 -- cat")
    assert read("out.txt") == read("in.txt")


@pytest.mark.slow
def test_edits_replace_the_output_and_the_old_results():
    for count in (5, 2, 4):
        text = rows(count)
        cli(RUN, *LOGGED)
        assert read("out.txt") == text.upper()
    assert len(list(JOB.glob("**/results/*/*.json"))) == job_status()["shards"]["done"] == 4
    assert json.loads(read(JOB / "plan.json")) == {"format": 4}
    cli("merge -o again.txt")
    assert read("again.txt") == text.upper()


def test_other_flags_inputs_and_workers_are_changes():
    assert "planned again" in cli(f"{RUN} --shards 2", *LOGGED) and len(lines("started")) == 2
    text = rows(6)
    cli("run -o out.txt --rerun-changed")  # the job's own input, flags and worker
    assert read("out.txt") == text.upper() and job_status()["shards"]["total"] == 2
    write("other.txt", "b\n")
    for expression in ("b", "[x * 2 for x in b]"):
        cli("run -i other.txt -o out.txt --rerun-changed", *python(expression))
    assert read("out.txt") == "bb\n"


def test_a_file_of_the_users_is_still_not_replaced():
    rows(5), write("out.txt", "mine\n")
    assert "--force" in cli(RUN, *LOGGED, status=2)


def test_a_bad_new_input_leaves_the_job_as_it_was():
    write("in.txt", "")
    assert "empty" in cli(RUN, *LOGGED, status=2)
    assert job_status()["state"] == "done"


def test_cleaned_results_are_computed_again_once_the_output_is_gone():
    cli(f"{RUN} --clean", *LOGGED), cli(f"{RUN} --clean", *LOGGED)
    assert not lines("started")
    os.remove("out.txt")
    cli(f"{RUN} --clean", *LOGGED)
    assert read("out.txt") == read("in.txt").upper()


@pytest.mark.slow
def test_a_folders_files_that_come_go_or_change():
    write("in/1", "a"), write("in/2", "b")
    run = "run -i in -o in/out.txt --rerun-changed", *python("[p.read_text() for p in b]")
    for change, expected in [
        (lambda: None, "ab"),
        (lambda: write("in/3", "c"), "abc"),
        (lambda: write("in/1", "x"), "xbc"),
        (lambda: os.remove("in/2"), "xc"),
    ]:
        change()
        assert "planned again" in cli(*run) and lines("in/out.txt") == list(expected)
    assert "Nothing to run" in cli(*run)


@pytest.mark.slow
def test_a_pipe_is_always_planned_afresh():
    with subprocess.Popen(["echo", "a"], stdout=subprocess.PIPE) as echo:
        cli("run -i - -o out.txt --rerun-changed -- cat", stdin=echo.stdout)
    assert read("out.txt") == "a\n"


def test_a_new_index_is_a_change():
    write("in/a.bam", "x"), write("in/a.bam.bai", "old\n")
    run = "run -i in --glob *.bam -o out.txt --rerun-changed -- cat {input}/a.bam.bai"
    cli(run), write("in/a.bam.bai", "new\n"), cli(run)
    assert read("out.txt") == "new\n" and "Nothing to run" in cli(run)
