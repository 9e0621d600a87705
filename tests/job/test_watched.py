"""Files that results depend on without being part of the worker's identity."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support.helpers import JOB, cli, job_status, lines, python, read, rows, sh, write
from support.volumes import store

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
    assert "came into" not in cli("run -o d/out.txt") and not job_status()["notes"]
    write("d/sub/b.fq", "b\n")
    assert str(Path("d/sub/b.fq").absolute()) in cli("run")
    assert "1 file came into the input" in job_status()["notes"][0]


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
