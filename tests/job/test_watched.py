"""Files that results depend on without being part of the worker's identity."""

import os
import py_compile
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.helpers import JOB, cli, job_status, lines, python, read, rows, sh, start, write
from support.volumes import store

from gpushard.runner.workers.discovery.fingerprint import Fingerprint

PREFIX = "--", "awk", "NR == FNR { r = $0; next } { print r, $0 }", "ref.fa", "{input}"


def test_a_file_that_a_command_names_is_watched():
    rows(2), write("ref.fa", "OLD\n")
    cli("run -i in.txt -o out", *PREFIX)
    os.utime("ref.fa", (1, 1))
    cli("run")
    write("ref.fa", "NEW\n")
    assert "the content of ref.fa differs" in cli("run -o out", status=2)
    assert "Nothing to run" in cli("run --no-track ref.fa")
    cli("run --restart -o out", *PREFIX)
    assert lines("out")[0] == "NEW row00000"


@pytest.mark.parametrize("shard", [0, 2])
def test_an_edit_during_the_run_publishes_nothing_from_it(shard):
    rows(4), write("ref.fa", "OLD\n")
    script = f"cat ref.fa; if [ $1 = {shard} ] && mkdir once; then sed -i s/OLD/NEW/ ref.fa; fi"
    said = cli("run -i in.txt", *sh(script), status=2)
    assert "ref.fa changed during the run" in said
    assert job_status()["shards"]["done"] == shard


@pytest.mark.parametrize("script", ["tee -a notes", "cp {input} notes; cat notes"])
def test_a_file_that_the_command_writes_is_not(script):
    data, _ = rows(4), write("notes", "from last week\n")
    cli("run -i in.txt -o out -- sh -c", script)
    assert read("out") == data
    assert "Nothing to run" in cli("run")


@pytest.mark.processes
@pytest.mark.parametrize("worker", [("--python", "w.py:f"), ("--", sys.executable, "-S", "w.py")])
def test_code_that_is_read_after_the_start_is_watched(worker):
    rows(4), write("lib/__init__.py", ""), write("lib/helper.py", "SUFFIX = 'a'\n")
    write(
        "w.py",
        """
        import sys
        def f(batch):
            from lib import helper
            if batch[0].startswith("row00002"):
                open("lib/helper.py", "w").write("SUFFIX = 'bb'")
            return [line.strip() + helper.SUFFIX for line in batch]
        if __name__ == "__main__":
            print(*f(sys.stdin.readlines()), sep="\\n")
        """,
    )
    assert "helper.py changed during the run" in cli("run -i in.txt", *worker, status=2)
    assert job_status()["shards"]["done"] == 2
    assert "the content of lib/helper.py differs" in cli("run", status=2)


def test_a_job_from_before_files_were_watched_goes_on():
    rows(2), write("ref.fa", "OLD\n")
    cli("run -i in.txt", *PREFIX)
    (JOB / "generations/1.dependencies.json").unlink()
    assert "Nothing to run" in cli("run")
    write("ref.fa", "NEW\n")
    cli("run", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["zarr", "zarr3", "n5"])
@pytest.mark.parametrize("change", ["store[12:].write(2).result()", "store[12:].write(0).result()"])
def test_no_tile_is_published_from_a_rewritten_array(driver, change):
    import tensorstore as ts

    layout = ts.ChunkLayout(chunk_shape=[4, 4])
    fill = {} if driver == "n5" else {"fill_value": 0}  # which a chunk is removed for holding
    array = store(
        "in.zarr", driver, create=True, dtype="float32", shape=[16, 4], chunk_layout=layout, **fill
    )
    array.write(np.repeat(np.arange(1, 5, dtype="f4"), 16).reshape(16, 4)).result()
    opened = f"__import__('tensorstore').open({array.spec().to_json()!r}).result()"
    worker = python(f"(b[0, 0] == 2 and {change.replace('store', opened)}, b)[1]")
    assert "changed after it was split" in cli("run -i in.zarr --tile 4", *worker, status=2)
    assert job_status()["shards"]["done"] < 4
    cli("merge -o out.npy", status=1)


def test_files_that_came_later_are_named_but_the_output_is_not():
    write("d/a.fq", "a\n")
    cli("run -i d -o d/out.txt -- cat")
    assert "appeared in the input" not in cli("run -o d/out.txt") and not job_status()["notes"]
    write("d/sub/b.fq", "b\n")
    assert str(Path("d/sub/b.fq").absolute()) in cli("run")
    assert "1 file appeared in the input" in job_status()["notes"][0]


@pytest.mark.processes
def test_a_module_that_is_found_through_sys_path_is_watched():
    rows(2), write("lib/factor.py", "K = 1\n")
    write("w.py", "import sys\nsys.path.append('lib')\nimport factor\nf = list.copy\n")
    cli("run -i in.txt --python w.py:f")
    write("lib/factor.py", "K = 2\n")
    assert "lib/factor.py differs" in cli("run", status=2)


def test_a_path_with_a_variable_is_watched_and_a_folder_is_pointed_out():
    rows(2), write("ref/k", "1\n")
    assert "--track ref." in cli("run -i in.txt", *sh("test -s $PWD/ref/k -a -d ref && cat"))
    write("ref/k", "2\n")
    assert "ref/k differs" in cli("run", status=2)


CALLERS = {
    "beside": (
        "bin/step.py",
        {"bin/w.sh": 'HERE=bin; sh "$HERE/step.py"; cat'},
        "sh bin/w.sh",
    ),
    "sourced": ("bin/conf.sh", {"bin/w.sh": '. "$(dirname "$0")/conf.sh"; cat'}, "sh bin/w.sh"),
    "subprocess": ("step.py", {"w.py": "run(['python', 'step.py'])"}, "cat # w.py"),
    "inline": ("step.py", {}, "cat # python -c 'import os, step'"),
    "package": ("pk/__main__.py", {"pk/__init__.py": ""}, "cat # python -m pk"),
    "perl": ("lib/My/Step.pm", {"w.pl": "use My::Step;"}, "cat # w.pl"),
    "path": ("tools/step", {}, "nice step; cat"),
    "url": ("r.db", {}, "cat # sqlite:///r.db"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("called", "files", "script"), CALLERS.values(), ids=CALLERS)
def test_code_that_is_called_in_any_usual_way_is_watched(called, files, script, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path('tools').absolute()}:{os.environ['PATH']}")
    rows(2), write(called, "#!/bin/sh\n# old\n").chmod(0o755)
    for name, text in files.items():
        write(name, text)
    cli("run -i in.txt -- sh -c", script)
    assert "Nothing to run" in cli("run")
    write(called, "#!/bin/sh\n# new\n")
    assert "differs" in cli("run", status=2)


def test_a_change_that_is_only_in_a_databases_journal_is_seen():
    rows(2)
    with closing(sqlite3.connect("r.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table t (k)")
        cli("run -i in.txt -- sh -c", "cat # r.db")
        before = read("r.db")
        database.execute("insert into t values (1)")
        assert read("r.db") == before
        assert "r.db differs" in cli("run", status=2)


def test_a_tracked_folder_includes_the_folders_that_it_links_to():
    rows(2), write("ref/own", "1"), write("elsewhere/k", "1")
    os.symlink("../elsewhere", "ref/linked")
    os.symlink("..", "ref/up")
    cli("run -i in.txt --track ref -- cat")
    assert "Nothing to run" in cli("run")
    write("elsewhere/k", "2")
    assert "ref/linked differs" in cli("run", status=2)


def test_a_tracked_folder_cannot_hold_the_job():
    rows(2)
    assert "holds the job folder" in cli("run -i in.txt --track . -- cat", status=2)


def test_an_indexs_prefix_is_pointed_out():
    rows(2), write("idx.1.bt2", "1"), write("idx.2.bt2", "2")
    assert "idx.* are not watched" in cli("run -i in.txt -- sh -c", "cat # -x idx")


def test_paths_in_a_captured_array_are_found():
    captured = [np.array(["a.fa"]), pa.chunked_array([["b.fa", None]])]
    assert {"a.fa", "b.fa"} <= Fingerprint(captured).words


@pytest.mark.parametrize("flags", ["-i d -o out", "-i . --each --glob d/ -o {name}.out"])
def test_a_folders_file_is_refused_if_edited_after_its_shard_but_may_be_deleted(flags):
    write("d/a", "1"), write("d/b", "2")
    cli(f"run {flags} -- cat")
    os.remove("d/b")
    assert "Nothing to run" in cli("run")
    write("d/a", "33")
    assert "d/a changed after it was split" in cli("run", status=2)


def test_a_broken_link_among_the_samples_does_not_stop_the_others():
    write("d/a.txt", "1\n")
    os.symlink("nowhere", "d/b.txt")
    assert "b.txt" in cli("run -i d --each -o out/{name}.txt -- cat", status=2)
    assert read("out/a.txt") == "1\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "worker",
    [
        "--python w.py:f",
        f"--python w:f --interpreter {sys.executable}",
        f"-- {sys.executable} w.py",
    ],
)
def test_an_edit_that_keeps_a_modules_size_and_time_reaches_the_worker(worker):
    rows(1)
    write("w.py", "import helper\nf = lambda batch: [helper.WORD]\nprint(helper.WORD)\n")
    for word in ("old", "new"):
        write("helper.py", f"WORD = '{word}'\n")
        os.utime("helper.py", (1, 1))
        if word == "old":
            py_compile.compile("helper.py")
        assert start(f"run -i in.txt -o out --rerun-changed {worker}").wait() == 0
        assert lines("out") == [word]


def test_a_module_on_the_search_path_of_another_interpreter_is_watched(monkeypatch):
    rows(1), write("lib/w.py", "f = lambda batch: ['old']\n")
    monkeypatch.setenv("PYTHONPATH", "lib", prepend=os.pathsep)
    cli(f"run -i in.txt --python w:f --interpreter {sys.executable}")
    write("lib/w.py", "f = lambda batch: ['newer']\n")
    assert "lib/w.py differs" in cli("run", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["./launch.sh", "sh launch.sh"])
@pytest.mark.parametrize("edited", ["launch.sh", "settings.sh"])
def test_the_launcher_of_another_interpreter_is_watched(launcher, edited):
    rows(1), write("w.py", "f = lambda batch: batch\n"), write("settings.sh", "export A=1\n")
    write("launch.sh", f'#!/bin/sh\n. ./settings.sh\nexec {sys.executable} "$@"\n')
    os.chmod("launch.sh", 0o755)
    cli("run -i in.txt --python w.py:f --interpreter", launcher)
    assert "Nothing to run" in cli("run")
    write(edited, read(edited) + "# edited\n")
    assert f"{edited} differs" in cli("run", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "text", "edited"),
    [
        ("run.sh", "python3 -m pack.cli", "pack/cli.py"),
        ("run.sh", "python3 -c 'import step'", "step.py"),
        ("run.sh", "cd steps\npython3 a.py", "steps/a.py"),
        ("run.sh", 'D=steps\npython3 "$D/a.py"', "steps/a.py"),
        ("run.sh", "helper", "bin/helper"),
        ("run.py", 'run([Path(__file__).parent / "src" / "steps" / "a.py"])', "src/steps/a.py"),
        ("run.jq", 'include "shared"; .', "shared.jq"),
    ],
)
def test_code_that_a_script_reaches_indirectly_is_watched(monkeypatch, script, text, edited):
    rows(1), write(script, text), write(edited, "#!/bin/sh\n")
    os.chmod(edited, 0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    cli("run -i in.txt -- sh -c cat", script)
    assert "Nothing to run" in cli("run")
    write(edited, "#!/bin/sh\n# edited\n")
    assert os.path.basename(edited) in cli("run", status=2)


@pytest.mark.parametrize("name", ["$1", "${GPUSHARD_NAME}"])
def test_files_that_a_script_names_by_its_argument_are_pointed_out(name):
    write("in/a.txt", "1\n"), write("refs/a.fa", "A\n")
    assert "--track refs." in cli(
        "run --each -i in -- sh -c", f'cat "refs/{name}.fa"', "sh", "{name}"
    )
