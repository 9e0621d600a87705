"""Folders of files, as inputs and as outputs."""

import os
from pathlib import Path

import pytest
from support.helpers import JOB, cli, leftovers, lines, read, write

import gpushard
from gpushard.job import plan
from gpushard.job.paths import Job

CONTENTS = "--", "sh", "-c", 'cat "$1"/*', "sh", "{input}"
COPIES = "--", "sh", "-c", 'cp "$1"/* "$2"', "sh", "{input}", "{output_dir}"


def files(*names):
    for name in names:
        write(name, f"{name}\n")


def test_files_come_in_natural_order_fixed_at_split():
    wanted = ["d/2.x", "d/10.x", "d/sub2/1 é.x", "d/sub10/1.x"]
    files(*wanted, "d/skipped.y", "d/._2.x")
    os.symlink(".", "d/zloop")
    assert "4 files, leaving out 1" in cli("split d --glob *.x")
    files("d/3.x")
    write("w.py", "def f(paths):\n    return [path.read_text() for path in paths]\n")
    cli("run -i d -o out.txt --python w.py:f")
    assert lines("out.txt") == wanted
    cli("run --restart -o paths.txt -- cat")
    assert lines("paths.txt") == [str(Path(name).absolute()) for name in wanted]


@pytest.mark.slow
def test_two_trees_with_repeated_names_lose_nothing():
    names = [f"{tree}/{sub}/{n}.fast5" for tree in "ab" for sub in range(10) for n in range(100)]
    files(*names)
    cli("split a b --shards 8")
    assert len(list(JOB.rglob("*"))) < 10
    cli("run --cpu 2 -o out.txt", *CONTENTS)
    assert sorted(lines("out.txt")) == sorted(names)
    assert not leftovers()
    cli("run --restart -o copies", *COPIES)
    assert sorted(read(path).strip() for path in Path("copies").iterdir()) == sorted(names)


def test_shards_are_balanced_by_size():
    for number, size in enumerate([900, 100, 100, 100, 100, 100, 100]):
        write(f"d/{number}", bytes(size * 1000))
    gpushard.split("d", shards=3)
    assert [shard[1:3] for shard in plan.load(Job.at(JOB)).shards] == [(0, 1), (1, 4), (4, 7)]


def test_the_job_and_the_output_are_not_scanned_and_an_input_is_no_output():
    files("d/a", "d/b")
    cli("run -i . -o out.txt", *CONTENTS, cwd="d")
    cli("run -i . -o out.txt --job second --force", *CONTENTS, cwd="d")
    assert lines("d/out.txt") == ["d/a", "d/b"]
    assert "is an input" in cli("merge -o a --force", cwd="d", status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (os.remove, "it is gone"),
        (lambda name: write(name, "longer text"), "its size was 4"),
        (lambda name: os.utime(name, (1, 1)), "--accept-input"),
    ],
)
def test_a_changed_file_is_refused(change, message):
    files("d/a", "d/b")
    cli("split d")
    change("d/b")
    assert message in cli("run", *CONTENTS, status=2)
    cli("run --accept-input", status=0 if "accept" in message else 2)


def test_nothing_to_take():
    files("d/a.txt")
    assert "no file that matches *.fast5" in cli("split d --glob *.fast5", status=2)
    os.symlink("gone", "d/b.txt")
    assert "broken link" in cli("split d", status=2)


def test_a_command_on_a_folder_must_give_something():
    files("d/a")
    assert "--expect any" in cli("run -i d -- true {input}", status=1)
    assert "0 files in {output_dir}" in cli("run -- true {output_dir}", status=1)


def test_gathered_files_replace_only_the_jobs_own_folder():
    files("d/a", "d/b", "mine/precious")
    cli("run -i d -o out", *COPIES)
    assert "already holds" in cli("merge -o out")
    cli("run --restart -o out -- touch {output_dir}/{shard}")
    assert sorted(os.listdir("out")) == ["0", "1"]
    assert "--force" in cli("merge -o mine", status=2)
    cli("merge -o mine --force")
    assert read(next(Path().glob("mine.old-*/precious"))) == "mine/precious\n"
    for place in ("d", ".", "-"):
        cli("merge --force -o", place, status=2)
    assert not leftovers()


def test_a_name_that_is_a_file_in_one_shard_and_a_folder_in_another():
    files("d/a", "d/b")
    script = 'cd "$1"; if [ $0 = 0 ]; then echo 0 >same; else mkdir same; echo 1 >same/x; fi'
    cli("run -i d -o out -- sh -c", script, "{shard}", "{output_dir}")
    assert (read("out/by-shard/000000/same"), read("out/same/x")) == ("0\n", "1\n")
