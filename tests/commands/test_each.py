"""--each: one output for every sample, from one pool of workers."""

import gzip
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from support.helpers import JOB, call, cli, job_status, lines, python, read, rows, write

import gpushard

RUN = "run --each -i in -o out/{name}.txt"
UPPER = "--", "tr", "a-z", "A-Z"
LOGGED = "--", "sh", "-c", 'echo "$1" >>started; tr a-z A-Z', "sh", "{name}"


def samples(**counts):
    return {name: rows(count, f"in/{name}.txt").upper() for name, count in counts.items()}


def outputs():
    return {path.stem: read(path) for path in Path("out").iterdir()}


def states():
    return {one["name"]: one["state"] for one in job_status()["samples"]}


@pytest.mark.slow
def test_each_sample_has_its_own_header_and_output_and_the_model_loads_once():
    write("in/a.csv", "id,x\n" + "".join(f"a{n},{n}\n" for n in range(50)))
    write("in/deep/b.v2.csv.gz", gzip.compress(b"x;other;id\n7;1;b0\n"))
    write(
        "w.py",
        """
        class F:
            def __init__(self):
                print(file=open("loads", "a"), flush=True)
            def __call__(self, columns):
                return {"y": 2 * columns["x"]}
        """,
    )
    cli("run --each -i in -o out/{name}/y.csv --python w.py:F --columns x --keep-columns id")
    assert lines("out/a/y.csv") == ["id,y", *(f"a{n},{2 * n}" for n in range(50))]
    assert lines("out/b.v2/y.csv") == ["id,y", "b0,14"]
    assert read("loads") == "\n" and states() == {"a": "done", "b.v2": "done"}
    assert "b.v2" in call("status").stdout
    gpushard.merge("{name}.parquet")
    assert pd.read_parquet("b.v2.parquet").y.tolist() == [14]


def test_split_run_and_merge_apart():
    expected = samples(a=30, b=3)
    cli("split --each in/a.txt in/b.txt --shards 2")
    assert states() == {"a": "waiting", "b": "waiting"} and job_status()["shards"]["total"] == 4
    cli("run --shards-per-start 3", *UPPER)
    assert "needs {name}" in cli("merge -o out.txt", status=2)
    cli("merge -o out/{name}.txt")
    assert outputs() == expected


@pytest.mark.processes
def test_an_output_appears_while_other_samples_are_computed():
    expected = samples(a=1, b=1)
    script = "while [ {name} = b ] && [ ! -e out/a.txt ]; do sleep 0.02; done; tr a-z A-Z"
    cli(f"{RUN} --stall-timeout 10 --retries 0 -- sh -c", script)
    assert outputs() == expected


@pytest.mark.slow
def test_arrays_and_tiles_keep_their_own_shapes():
    os.mkdir("in")
    arrays = {"a": np.arange(60.0).reshape(6, 10), "b": np.arange(143, dtype="i2").reshape(13, 11)}
    np.save("in/a.npy", arrays["a"])
    with h5py.File("in/b.h5", "w") as file:
        file["x"] = arrays["b"]
    for job, flags in (("rows", ""), ("tiles", "--tile 4 --halo 1 --preview pictures/{name}.png")):
        cli(f"run --each -i in --job {job}.job -o {job}/{{name}}.npy {flags}", *python("b * 2"))
        for name, array in arrays.items():
            assert np.array_equal(np.load(f"{job}/{name}.npy"), 2 * array)
    assert sorted(os.listdir("pictures")) == ["a.png", "b.png"]


def test_folders_can_be_the_samples():
    for name in ("barcode1/1.txt", "barcode1/2.txt", "barcode1/x.log", "barcode2/3.txt", "top.txt"):
        write(f"in/{name}", name)
    cli(f"{RUN} --glob barcode*/ --glob *.txt", *python("[path.name for path in b]"))
    assert outputs() == {"barcode1": "1.txt\n2.txt\n", "barcode2": "3.txt\n"}
    write("in/barcode2/4.txt", "4")
    assert "4.txt" in cli("run")
    assert "Unchanged: 1 of 2" in cli("run --rerun-changed -o out/{name}.txt")
    assert outputs()["barcode2"] == "3.txt\n4.txt\n"


def test_a_file_that_cannot_be_cut_is_given_whole():
    write("in/a.pod5", b"\x8bPOD\r\n\0a"), write("in/b.pod5", b"\x8bPOD\r\n\0b")
    cli(f"{RUN} -- tail -c 1 {{input}}")
    assert outputs() == {"a": "a", "b": "b"}


@pytest.mark.slow
def test_samples_that_are_empty_damaged_or_failing_do_not_hold_back_the_others():
    expected = samples(a=5, z=5)
    write("in/empty.txt", ""), write("in/cut.txt.gz", gzip.compress(b"x\n" * 999)[:-9])
    write("in/b.txt", "bad\n" * 5000)
    said = cli(f"{RUN} -- sh -c", "grep -v bad | tr a-z A-Z", status=1)
    assert outputs() == expected and "3 of 5 samples have no complete, up-to-date output" in said
    assert all(f"\n  {name}: " in said for name in ("empty", "cut", "b"))
    assert job_status()["shards"]["failed"] < 10  # of some forty
    assert sorted(states().values()) == ["done", "done", "failed", "failed", "failed"]
    os.remove("in/b.txt")
    cli(f"{RUN} --rerun-changed", *UPPER, status=2)
    assert job_status()["state"] == "failed"
    assert "cut: " in cli("merge -o out/{name}.txt", status=2)


def test_a_sample_that_lacks_a_column_fails_alone():
    write("in/a.csv", "y,z\n1,2\n"), write("in/b.csv", "x,z\n1,2\n")
    assert "--columns x" in cli(f"{RUN} --columns x", *python("b['x'] + 1"), status=2)
    assert list(outputs()) == ["b"]


def test_a_sample_that_changes_during_the_run_fails_alone():
    expected = samples(a=1, b=1, c=1)
    script = "[ {name} = b ] && echo more >>in/{name}.txt; tr a-z A-Z"
    assert "changed after" in cli(f"{RUN} -- sh -c", script, status=2)
    assert outputs() == {name: expected[name] for name in "ac"}


@pytest.mark.slow
def test_a_worker_that_fails_on_everything_is_not_tried_on_every_sample():
    samples(**{f"s{n}": 1 for n in range(40)})
    assert "stopped early" in cli(f"{RUN} -- false", status=1)
    assert job_status()["shards"]["failed"] == 10


def test_names_stay_names():
    names = ["a b", "{name}", "-rf", "$(touch x)", "it's", "é", "{input}"]
    for name in names:
        write(f"in/{name}.txt", "x\n")
    cli(f"{RUN} -- sh -c", "printf '%s\\n' {name}")
    assert outputs() == {name: f"{name}\n" for name in names}
    os.mkdir("dash"), write("-.txt", "x\n")
    cli("run --each -i ../-.txt -o {name} -- cat", cwd="dash")
    assert read("dash/-") == "x\n"


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        (["in/a.txt", "in/a.txt.gz"], "-i in -o {name}.out", "both be the sample 'a'"),
        (["in/...txt"], "-i in/...txt -o out/{name}/x", "no name but"),
        (["in/a.txt"], "-i in -o out.txt", "needs {name}"),
        (["in/a.txt"], "-i in -o {name}/../out.txt", "needs {name}"),
        (["in/a.txt"], "-i in -o in/{name}.txt --force", "an input"),
        (["in/a.txt", "a.out"], "-i in -o {name}.out", "--force"),
        (["in/a.txt"], "-i in -o gpushard-job/x/{name}", "inside the job folder"),
        (["in/a.txt", "out"], "-i in -o out/{name}", "does not exist"),
    ],
)
def test_refused_at_the_start(files, flags, message):
    for name in files:
        write(name, "x\n")
    assert message in cli(f"run --each {flags}", *LOGGED, status=2)
    assert not lines("started")


@pytest.mark.slow
def test_catching_up_computes_only_what_is_new_or_changed():
    expected = samples(a=1, b=1, c=1)
    cli(f"{RUN} --rerun-changed", *LOGGED)
    stamps = {name: os.stat(f"out/{name}.txt").st_mtime_ns for name in "ac"}
    expected |= {"b": read(write("in/b.txt", "other\n")).upper()} | samples(a0=1)
    os.utime("in/c.txt"), os.remove("started")
    assert "--rerun-changed" in cli(RUN, *LOGGED, status=2)
    cli(f"{RUN} --rerun-changed", *LOGGED)
    assert outputs() == expected and lines("started") == ["a0", "b"]
    assert os.stat("out/a.txt").st_mtime_ns == stamps["a"]
    assert os.stat("out/c.txt").st_mtime_ns >= os.stat("in/c.txt").st_mtime_ns
    assert not job_status()["notes"]
    cli(f"{RUN} --rerun-changed -- cat")
    assert outputs() == {name: text.lower() for name, text in expected.items()}
    assert len(list(JOB.glob("samples/**/results/*/*.json"))) == 4


def test_a_touched_file_of_the_workers_leaves_the_outputs_newer():
    samples(a=1), write("ref", "x")
    run = f"{RUN} --rerun-changed --track ref -- cat"
    cli(run), os.utime("out/a.txt", ns=(0, os.stat("in/a.txt").st_mtime_ns)), os.utime("ref")
    cli(run)
    assert os.stat("out/a.txt").st_mtime_ns >= os.stat("ref").st_mtime_ns


def test_a_cleaned_sample_whose_output_was_edited_is_computed_again():
    expected = samples(a=1)
    cli(f"{RUN} --rerun-changed --clean", *UPPER), write("out/a.txt", "mine")
    cli(f"{RUN} --rerun-changed --clean --force", *UPPER)
    assert outputs() == expected


def test_a_name_within_a_program_is_filled_only_if_it_is_harmless():
    samples(a=1)
    awk = "--", "awk", '{print "{name}", ENVIRON["GPUSHARD_NAME"]}'
    cli(RUN, *awk)
    assert outputs() == {"a": "a a\n"}
    write('in/b" system("touch made") ".txt', "row\n")
    assert "GPUSHARD_NAME" in cli(f"{RUN} --rerun-changed", *awk, status=2)
    assert not os.path.exists("made")


def test_outputs_in_the_input_folder_do_not_become_samples():
    samples(a=1)
    for _ in range(2):
        cli("run --each -i in -o in/{name}.out.txt --rerun-changed", *UPPER)
    assert sorted(os.listdir("in")) == ["a.out.txt", "a.txt"]


def test_another_worker_is_refused_and_damage_is_computed_again():
    expected = samples(a=2, b=2)
    cli("run --each -i in", *UPPER)
    assert "--restart" in cli("run -- cat", status=2)
    next(JOB.glob("samples/*/results/1/*-*")).write_text("ROW99999\n")
    assert "damaged" in cli(RUN, *UPPER)
    assert outputs() == expected
    write("out/a.txt", expected["a"].lower())
    assert "--force" in cli(RUN, *UPPER, status=2)


def test_the_limit_of_skipped_records_is_for_all_samples():
    write("in/a.txt", "1\n0\n2\n"), write("in/b.txt", "1\n0\n2\n")
    worker = python("[2 // int(x) for x in b]")
    assert "used up" in cli(f"{RUN} --shards 1 --skip-bad 1", *worker, status=1)
    cli(f"{RUN} --skip-bad 2", *worker)
    assert outputs() == dict.fromkeys("ab", "0\t2\n2\t1\n")
    assert len(lines(JOB / "skipped.tsv")) == 3


def test_a_job_can_be_moved_with_its_inputs():
    expected = samples(a=3)
    cli("split --each in")
    os.mkdir("there"), os.rename("in", "there/in"), os.rename(JOB, "there" / JOB)
    cli(RUN, *UPPER, cwd="there")
    assert read("there/out/a.txt") == expected["a"]


@pytest.mark.slow
def test_a_trial_takes_the_largest_sample():
    samples(a=2, b=300)
    before = set(Path().rglob("*"))
    assert "300 records" in call("trial --each -i in -o out/{name}.txt", *UPPER).stdout
    assert set(Path().rglob("*")) == before
    cli("split --each in")
    call("trial -- awk", "{print NR}", status=1)


def test_a_lost_result_is_computed_before_its_sample_is_merged():
    expected = samples(a=6)
    cli(f"{RUN} --shards 3", *UPPER)
    os.remove("out/a.txt"), next(JOB.glob("samples/*/results/1/000001.*-*")).unlink()
    said = cli(RUN, *UPPER)
    assert outputs() == expected and "damage" not in said


def test_a_damaged_sample_does_not_stop_the_others():
    os.mkdir("in")
    for name in "ab":
        np.save(f"in/{name}.npy", np.ones((4, 2)))
    write("in/b.npy", Path("in/b.npy").read_bytes().replace(b"}", b" ", 1))
    assert "b.npy cannot be read" in cli(
        "run --each -i in -o out/{name}.npy", *python("b"), status=2
    )
    assert os.listdir("out") == ["a.npy"]


def test_the_skips_of_a_samples_earlier_versions_do_not_count():
    worker = python("list(map(int, b))")
    for number in range(3):
        write("in/a.txt", f"1\nbad\n{number}\n")
        cli(
            "run --each --rerun-changed -i in -o out/{name}.tsv --format lines --skip-bad 1",
            *worker,
        )
    write("in/b.txt", "1\nbad\n")
    assert "used up" in cli("run --rerun-changed --retries 0", status=1)
