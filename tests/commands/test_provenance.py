"""What each run records about itself."""

import hashlib
import json
import subprocess
import sys
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np
import pytest
from support import drivers
from support.helpers import JOB, call, cli, python, read, rows, sh, tree, write

import gpushard
from gpushard.base import redaction


def provenance():
    return json.loads(call("status --json").stdout)["provenance"]


def sha256(name):
    return hashlib.sha256(read(name).encode()).hexdigest()


def test_a_run_records_its_version_times_cards_libraries_and_files(monkeypatch):
    drivers.install(monkeypatch, drivers.cards(2))
    rows()
    write("weights/b", "b"), write("weights/a/c", "c"), write("weights/a-b", "d")
    before = datetime.now(UTC).replace(microsecond=0)
    cli("run -i in.txt -o out.txt --track weights", *python("b"))
    (run,) = provenance()
    assert (run["version"], run["state"], run["is_current"]) == (version("gpushard"), "done", True)
    started, ended = (datetime.fromisoformat(run[key]) for key in ("started", "ended"))
    assert before <= started <= ended <= datetime.now(UTC)
    assert run["command"].startswith("gpushard run --input=in.txt --output=out.txt")
    assert [worker["cards"][0]["driver"] for worker in run["workers"]] == ["550.54.15"] * 2
    assert run["libraries"]["numpy"] == np.__version__
    recipe = "cd weights; find . -xtype f | LC_ALL=C sort | xargs sha256sum | sha256sum"
    of_folder = subprocess.check_output(recipe, shell=True, text=True).split()[0]
    assert [file["sha256"] for file in run["files"]] == [sha256("w.py"), of_folder]
    assert read("out.txt") == read("in.txt")
    assert sum(gpushard.status()["time_shares"].values()) == pytest.approx(1)


def test_each_run_and_merge_has_a_record_and_a_restart_outdates_them():
    rows()
    cli("run -i in.txt -- false", status=1)
    cli("run --restart", *python("b"))
    cli("merge -o out.txt")
    found = [(run["subcommand"], run["state"], run["is_current"]) for run in provenance()]
    assert found == [("run", "failed", False), ("run", "done", True), ("merge", "done", True)]
    first_hash = sha256("w.py")
    cli("run --restart", *python("b[:]"))
    assert [run["files"][0]["sha256"] for run in provenance()[1::2]] == [first_hash, sha256("w.py")]


@pytest.mark.processes
@pytest.mark.parametrize("is_other", [False, True])
def test_libraries_that_are_imported_late_or_by_a_preparer(is_other):
    rows()
    write("late.py", "__version__ = '1.2'"), write("decoder.py", "__version__ = '3.4'")
    write("w.py", "def f(b):\n    import late\n    return b\n")
    write("p.py", "import decoder\nprepare = lambda line: line\n")
    interpreter = ["--interpreter", sys.executable] if is_other else []
    cli("run -i in.txt --shards 1 --prepare p.py:prepare --python w.py:f", *interpreter)
    libraries = provenance()[0]["interpreter_libraries" if is_other else "libraries"]
    assert (libraries["late"], libraries["decoder"]) == ("1.2", "3.4")


def test_no_variable_or_credential_is_recorded_or_reported(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hush-from-the-shell")
    monkeypatch.setenv("OTHER", "hush-unused")
    rows()
    script = sh("echo $HUB_TOKEN https://me:hush@host/a?sig=hush >&2; exit 1")[1:]
    cli("run -i in.txt -- env MODE=hush", *script, "hush-from-the-shell", status=1)
    assert not any(b"hush" in content for content in tree(JOB / "history").values())
    monkeypatch.delenv("HUB_TOKEN")  # The report is made in another shell.
    assert "hush" not in gpushard.report().read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["env", "MODE=a b", "tool"], "env 'MODE=***' tool"),
        (["sh", "-c", "MODE='a b' tool; export KEY=c"], "sh -c 'MODE=*** tool; export KEY=***'"),
        (["tool", "--hf-token", "a", "--api-key=b"], "tool --hf-token '***' '--api-key=***'"),
        (['cfg={"api_key": "a", "n": 1}'], """'cfg={"api_key": ***, "n": 1}'"""),
        (['api_keys=["a", "b"]'], "'api_keys=***'"),
        (["--password=a b&c", "-token", "d"], "'--password=***' -token '***'"),
        (["db://me:a@b@host/c@d"], "'db://***@host/c@d'"),
        (["-H", "Authorization: Bearer a"], "-H 'Authorization: ***'"),
        (["--param=max_tokens=5", "--param=K=3", "-v"], "--param=max_tokens=5 --param=K=3 -v"),
    ],
)
def test_a_command_loses_only_its_secrets(arguments, expected):
    assert redaction.redact_command(arguments) == expected


def test_a_workers_secret_reaches_no_cause_page_or_attribute():
    rows()
    write(
        "w.py",
        "def f(b, auth):\n    assert len(b) > 1, auth['password']\n    return [1] * len(b)\n",
    )
    worker = ["--python", "w.py:f", "--param", 'auth={"password": "hush-h\u00fcsh"}']
    cli("run -i in.txt -o out.h5 --shards 1 --batch-size 1", *worker, status=1)
    cli("run --batch-size 1", status=1)
    assert "hush" not in gpushard.report().read_text() + json.dumps(provenance())
    cli("run -o out.h5 --batch-size 40")
    assert b"hush" not in tree(".")["out.h5"]


def test_the_files_that_a_sheet_names_are_hashed():
    rows(), write("ref.fa", "ref"), write("s.csv", "name,path,ref\nx,in.txt,ref.fa\n")
    cli("run --sheet s.csv -- cat")
    assert [file["sha256"] for file in provenance()[0]["files"]] == [sha256("ref.fa")]


def test_a_run_is_current_while_any_of_its_samples_is_kept():
    line = "run --each -i in --rerun-changed -- cat"
    for name, text in (("a", "1\n"), ("b", "2\n"), ("b", "33\n")):
        write(f"in/{name}.txt", text)
        cli(line)
    assert [run["is_current"] for run in provenance()] == [True, False, True]


def test_a_history_that_cannot_be_written_does_not_stop_a_run():
    rows()
    cli("split in.txt")
    write(JOB / "history", "not a folder")
    cli("run -o out.txt", *python("b"))
    assert read("out.txt") == read("in.txt")


@pytest.mark.processes
def test_a_training_script_is_recorded():
    write("t.py", "print('trained')\n")
    cli("train --cpu 1 --", sys.executable, "t.py")
    (run,) = provenance()
    assert (run["subcommand"], run["files"][0]["sha256"]) == ("train", sha256("t.py"))
