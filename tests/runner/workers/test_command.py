from pathlib import Path

import pytest
from support.helpers import alive, cli, leftovers, lines, read, rows, sh, write


def test_placeholders_are_filled_and_other_braces_are_not():
    rows(4)
    program = '{ print "{shard}", "{other}", "${input}", $0 }'
    cli("run -i in.txt --shards 2 -o out.txt -- awk", program)
    assert lines("out.txt") == [f"{n // 2} {{other}} ${{input}} row0000{n}" for n in range(4)]


def test_input_is_a_private_file_named_like_the_original():
    data = rows(name="my $(data).tsv")
    Path("fast").mkdir()
    script = 'test -f "$1" && echo "$1|$2" >>paths && cp "$1" "$2" && touch "$1.marker" "$2.index"'
    flags = "run --shards 2 --scratch fast --output-suffix .calls -o out.txt -i"
    cli(flags, "my $(data).tsv", "--", "sh", "-c", script, "sh", "{input}", "{output}")
    given, written = map(Path, lines("paths")[0].split("|"))
    assert given.name == "my $(data).tsv" and given.parents[1].name == "fast"
    assert written.suffix == ".calls"
    assert read("out.txt") == data
    assert not leftovers() and not list(Path("fast").iterdir())


def test_a_file_name_is_never_run_by_the_users_shell():
    data = rows(name="a b;touch owned.txt")
    cli("run -o out.txt -i", "a b;touch owned.txt", "--", "sh", "-c", "cat {input} >{output}")
    assert read("out.txt") == data
    assert not Path("owned.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("cat >/dev/null", "0 results for 10 records"),
        ("head -n 7", "7 results for 10 records"),
        ("head -c -3", "cut off, with no line end (10 results for 10 records)"),
        ("cat; echo more", "11 results for 10 records"),
        (": {output}", "0 results for 10 records"),
    ],
)
def test_exit_0_is_not_believed(script, message):
    rows(20)
    said = cli("run -i in.txt --shards 2 -o out.txt -- sh -c", script, status=1)
    assert message in said and "--expect" in said
    assert not Path("out.txt").exists()


def test_a_filter_needs_a_weaker_expectation():
    rows(20)
    script = sh("grep 1$ | grep row0000; true")
    assert "--expect any" in cli("run -i in.txt --shards 2 --expect nonempty", *script, status=1)
    cli("run --expect any -o out.txt")
    assert lines("out.txt") == ["row00001"]


def test_results_without_a_last_line_end_are_not_run_together():
    rows(6)
    cli("run -i in.txt --shards 3 --expect nonempty -o out.txt", *sh("printf shard$1"))
    assert lines("out.txt") == ["shard0", "shard1", "shard2"]


@pytest.mark.processes
def test_a_background_writer_does_not_pass_for_a_finished_command():
    rows()
    script = "(while :; do echo more; sleep .1; done) & echo $! >pid"
    said = cli("run -i in.txt --shards 1 --retries 0 --expect any", *sh(script), status=1)
    assert "background process" in said
    assert not alive(int(read("pid")))


def test_a_command_that_cannot_run_is_refused_before_any_work():
    rows(), write("tool.sh", "cat")
    assert "was not found" in cli("run -i in.txt -- no-such-tool", status=2)
    assert "chmod +x" in cli("run -i in.txt -- ./tool.sh", status=2)
    assert "exactly one worker" in cli("run -i in.txt", status=2)
    assert "--scratch" in cli("run -i in.txt --scratch nowhere -- cat {input}", status=2)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('for f in "$1"/*; do echo rois >"$f.zip"; echo done; done', "wrote a.png.zip into"),
        ('ls "$1"/*', "results name temporary paths"),
        ('echo "## ran on $1"', None),
    ],
)
def test_what_a_command_leaves_of_its_private_folder_is_reported(script, said):
    write("in/a.png", "pixels\n")
    messages = cli("run -i in -o out -- sh -c", script, "sh", "{input}")
    assert said in messages if said else "temporary" not in messages
