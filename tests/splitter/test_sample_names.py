"""Samples that are named by their folders or by a sheet, and patterns for inputs."""

import os
import sys
from pathlib import Path

import pytest
from support.helpers import cli, job_status, lines, python, read, sh, tree, write

import gpushard


@pytest.mark.parametrize(
    ("files", "inputs", "names"),
    [
        ("liver/pass/r.txt brain/pass/r.txt", "-i in", "brain liver"),
        ("A/1/r.txt A/2/r.txt B/1/r.txt", "-i in", "A_1 A_2 B_1"),
        ("x/bc1/a.txt x/bc2/a.txt x/bc2/b.txt", "-i in", "x_bc1_a x_bc2_a x_bc2_b"),
        ("x/lang=de/p.txt x/lang=en/p.txt", "-i in/x/*/p.txt", "lang=de lang=en"),
        ("a/1.txt b/2.txt", "-i in", "1 2"),
    ],
)
def test_samples_with_one_file_name_are_named_by_their_folders(files, inputs, names):
    for name in files.split():
        write(f"in/{name}", name)
    cli(f"run --cpu 1 --each {inputs} -o out/{{name}}.txt", *python("b"))
    contents = [f"{name}\n".encode() for name in sorted(files.split())]
    assert tree("out") == dict(
        zip((f"{name}.txt" for name in names.split()), contents, strict=True)
    )


def test_names_that_folders_cannot_tell_apart_are_refused():
    for name in ("a_b/c/r.txt", "a/b_c/r.txt"):
        write(f"in/{name}", "x")
    assert "--sheet" in cli("split in --each", status=2)


def test_patterns_are_expanded_in_natural_order():
    for name in ("2", "10", "1", ".3", "[1]"):
        write(f"in/{name}.txt", f"{name}\n")
    expected = {"*": "1 2 10 [1]", "{10,1}": "10 1", "{1..2}": "1 2", "[1]": "[1]", "?": "1 2"}
    for number, (pattern, names) in enumerate(expected.items()):
        cli(f"run --cpu 1 -i in/{pattern}.txt -o {number}.out --job j{number}", *python("b"))
        assert lines(f"{number}.out") == names.split()
    assert "in/3.txt does not exist" in cli("split in/{1..3}.txt", status=2)
    assert "nothing matches" in cli("split in/*.csv", status=2)
    assert "would repeat" in cli("split in/**", status=2)


SHEET = 'Sample ID,path,dose,Note\nliver,data/a.txt,0.5,007\nbrain,data/b*.txt,2,"x, y"\n'
RUN = "run --cpu 1 --sheet lab/sheet.csv -o out/{name}.txt"


@pytest.fixture(autouse=True)
def sheet():
    for name in ("a", "b1", "b2"):
        write(f"lab/data/{name}.txt", f"{name}\n")
    write("lab/sheet.csv", SHEET)


@pytest.mark.parametrize(
    "content",
    [
        SHEET,
        "\ufeff" + SHEET.replace("\n", "\r\n"),
        SHEET.replace("\n", "\r"),
        SHEET.replace("\n", ",,\n") + ",,,,,\n\n",
        SHEET.replace(",", ";").replace("x; y", "x, y"),
        "sep=;\n" + SHEET.replace(",", ";").replace("x; y", "x, y"),
        SHEET.replace(",", "\t").replace("x\t y", "x, y"),
        SHEET.replace(",", " , ").replace("x ,  y", "x, y").rstrip(),
    ],
    ids=range(8),
)
def test_a_sheet_as_spreadsheets_save_it(content):
    write("lab/sheet.csv", content.encode())
    cli(RUN, *sh('while read r; do echo "$r {name} {sheet.dose} {sheet.note}"; done'))
    assert lines("out/liver.txt") == ["a liver 0.5 007"]
    assert lines("out/brain.txt") == ["b1 brain 2 x, y", "b2 brain 2 x, y"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (SHEET.replace('"', ""), "line 3 has 5 cells"),
        (SHEET.replace(",007", ""), "line 2 has 3 cells"),
        (SHEET.replace('y"', "y"), "quotes are wrong"),
        (SHEET.replace("brain", "liver"), "two rows"),
        (SHEET.replace("brain", "../x"), "cannot be a sample's name"),
        (SHEET.replace("brain", "#brain"), "no comments"),
        (SHEET.replace("a.txt", "c.txt"), "line 2: The input"),
        (SHEET.replace("data/a.txt", ""), "is empty"),
        (SHEET.replace("Note", "DOSE"), "two columns"),
        (SHEET.replace("Note", "sample"), "Call the one"),
        (SHEET.replace("path", "reads"), "needs a column called path"),
        (SHEET.replace("007", "https://u:secret@h/x"), "a password"),
        (SHEET.replace("007", "é").encode("cp1252"), "line 2: the text is not UTF-8"),
        (SHEET.encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04", "Save it as CSV"),
        (SHEET.partition("\n")[0], "is empty"),
    ],
    ids=range(16),
)
def test_a_doubtful_sheet_is_refused(content, problem):
    write("lab/sheet.csv", content)
    said = cli(RUN, *python("b"), status=2)
    assert problem in said and "secret" not in said


WORKERS = """
    def f(batch, dose, note, fixed):
        return [repr((r, dose, note, fixed)) for r in batch]
    class C:
        def __init__(self, fixed):
            self.fixed = fixed
        def __call__(self, batch, dose, note):
            return f(batch, dose, note, self.fixed)
    class Once:
        def __init__(self, fixed, dose=1): pass
        def __call__(self, batch, **_): return batch
"""
PARAMS = "--param dose={sheet.dose} --param note={sheet.dose:text} --param fixed=1"


@pytest.mark.parametrize("worker", ["f", "C", f"C --interpreter {sys.executable}"], ids=range(3))
def test_cells_as_parameters(worker):
    write("w.py", WORKERS)
    cli(f"{RUN} {PARAMS} --python w.py:{worker}")
    assert lines("out/liver.txt") == ["('a', 0.5, '0.5', 1)"]
    assert lines("out/brain.txt")[1] == "('b2', 2, '2', 1)"


def test_a_cell_that_cannot_reach_its_parameter_is_refused():
    write("w.py", WORKERS)
    write("p.py", "def load(record, dose=0):\n    return record\n")
    assert "made only once" in cli(f"{RUN} {PARAMS} --python w.py:Once", status=2)
    prepared = f"{RUN} {PARAMS} --python w.py:f --prepare p.py:load --job j"
    assert "only the --python worker" in cli(prepared, status=2)
    assert "names no column" in cli(f"{RUN} --job k", "--", "echo", "{sheet.x}", status=2)
    plain = f"run --cpu 1 -i lab/data/a.txt --job m {PARAMS} --python w.py:f"
    assert "only for a job with --sheet" in cli(plain, status=2)


def test_a_cell_stays_text_in_a_command_and_an_output():
    write("lab/sheet.csv", SHEET.replace("007", "$(touch hacked)/../../x"))
    cli(RUN, *sh("while read r; do echo {sheet.note}; done"))
    assert lines("out/liver.txt") == ["$(touch hacked)/../../x"]
    assert "could be executed" in cli(f"{RUN} --job j", *sh("eval echo {sheet.note}"), status=2)
    assert "part of an output's path" in cli("merge -o {sheet.note}/{name}.txt", status=2)
    cli("merge -o by-dose/{sheet.dose}.txt")
    assert list(tree("by-dose")) == ["0.5.txt", "2.txt"] and not Path("hacked").exists()


def test_only_the_samples_whose_rows_changed_are_computed_again():
    write("ref.fa", "old")
    write("lab/sheet.csv", SHEET.replace("007", "ref.fa"))
    command = sh("echo {name} >> started; while read r; do echo $r {sheet.dose}; done")
    cli(RUN, *command)
    write("ref.fa", "newer")
    assert "ref.fa, which the row of the sample liver names" in cli("run --cpu 1", status=2)
    write("lab/sheet.csv", read("lab/sheet.csv").replace("0.5", "9") + "gut,data/a.txt,3,\n")
    assert "The row of the sample liver" in cli("run --cpu 1", status=2)
    write("started", "")
    cli(f"{RUN} --rerun-changed", *command)
    assert sorted(lines("started")) == ["gut", "liver"] and lines("out/liver.txt") == ["a 9"]
    write("lab/sheet.csv", read("lab/sheet.csv") + "lung,data/b1.txt,3,\n")
    assert "appeared in the input" in cli("run --cpu 1")


def test_pairs_and_the_api():
    write("pairs.tsv", "name\tpath\tpath2\ns\tlab/data/b1.txt\tlab/data/b2.txt\n")
    gpushard.split(sheet="pairs.tsv", paired=True)
    cli("run --cpu 1 -o {name}.txt", *python("['+'.join(pair) for pair in b]"))
    assert lines("s.txt") == ["b1+b2"] and job_status()["shards"]["done"] == 1
    assert "leave out" in cli("split lab --sheet pairs.tsv", status=2)


@pytest.mark.parametrize(
    "doses", [("0,5", "1,5"), ("1 200", "3"), ("1.200.000", "3"), ("n/a", "3"), ("", "3")]
)
def test_a_doubtful_number_is_a_parameter_only_as_text(doses):
    write("a.txt", "a\n")
    write("s.csv", f"name;path;dose\nx;a.txt;{doses[0]}\ny;a.txt;{doses[1]}\n")
    write("w.py", "def f(batch, dose):\n    return [repr(dose)]\n")
    line = "run --sheet s.csv -o {name}.out --python w.py:f --param"
    assert ":text" in cli(line, "dose={sheet.dose}", status=2)
    cli(line, "dose={sheet.dose:text}")
    assert lines("x.out") == [repr(doses[0])]


def test_a_point_that_may_separate_thousands_gets_a_warning():
    write("a.txt", "a\n")
    write("s.csv", "name;path;dose\nx;a.txt;1.200\n")
    assert "separates thousands" in cli("split --sheet s.csv")


def test_the_name_of_a_sheets_folder_is_no_pattern():
    write("run[1]{a,b}/x.txt", "right\n"), write("run1a/x.txt", "wrong\n")
    write("run[1]{a,b}/s.csv", "name,path\nx,*.txt\n")
    cli("run --sheet run[1]{a,b}/s.csv -o {name}.out -- cat")
    assert lines("x.out") == ["right"]


def test_merge_and_status_tell_of_an_edited_sheet():
    write("a.txt", "a\n"), write("s.csv", "name,path,dose\nx,a.txt,1\n")
    cli("run --sheet s.csv -- cat")
    write("s.csv", "name,path,dose\nx,a.txt,2\ny,a.txt,3\n")
    said = cli("merge -o {name}.out")
    assert "an earlier sheet" in said and "the sample y" in said and "up to date" not in said
    assert len(job_status()["notes"]) == 2


@pytest.mark.parametrize("flags", ["-o all.out", "--each -o {name}.out"])
def test_a_pattern_is_expanded_again_even_after_a_move(flags, monkeypatch):
    write("old/p1.txt", "1\n")
    monkeypatch.chdir("old")
    cli(f"run -i p*.txt {flags} -- cat")
    monkeypatch.chdir("..")
    os.rename("old", "new")
    write("new/p2.txt", "2\n")
    monkeypatch.chdir("new")
    assert "p2.txt" in job_status()["notes"][0]
    cli(f"run --rerun-changed {flags} -- cat")
    assert [line for name in sorted(Path().glob("*.out")) for line in lines(name)] == ["1", "2"]


def test_a_loop_of_links_is_refused_and_a_renamed_sample_gets_a_warning():
    write("in/b1/r.txt", "1\n")
    line = "run --each -i in -o {name}.out --rerun-changed -- cat"
    cli(line)
    write("in/b2/r.txt", "2\n")
    assert "r is now b1" in cli(line)
    os.symlink("..", "in/b1/up")
    assert "links back" in cli("split in/**/*.txt --job j", status=2)


@pytest.mark.parametrize("flags", ["-i *.txt -o o.txt", "--each -i **/z*.txt -o o/{name}.txt"])
def test_a_pattern_does_not_match_the_jobs_own_output(flags):
    write("z.txt", "a\n")
    for more in ("", "", "--rerun-changed"):
        cli(f"run {flags} {more} -- cat")
    assert job_status()["records_in"] == 1 and not job_status()["notes"]


def test_the_mark_of_a_complete_folder_is_no_record():
    write("in/a.txt", "a\n"), write("in/_SUCCESS", "")
    cli(f"run -i file://{Path.cwd()}/in -o names.out", *python("[p.name for p in b]"))
    cli("run -i in/* -o lines.out --job j -- cat")
    assert (lines("names.out"), lines("lines.out")) == (["a.txt"], ["a"])


def test_ditto_marks_do_not_swallow_a_row_and_a_second_path_is_not_forgotten():
    write("a.txt", "a\n")
    write("s.tsv", 'name\tpath\tnote\nx\ta.txt\t"\ny\ta.txt\t"\nz\ta.txt\t\n')
    assert "stray quotes" in cli("split --sheet s.tsv", status=2)
    write("s.csv", 'name,path,path2,note\nx,a.txt,a.txt,"two lines,\nwith a comma, too"\n')
    assert "--paired" in cli("split --sheet s.csv --job j")


def test_a_later_match_is_reported_by_the_same_command():
    write("p1.txt", "1\n")
    cli("run -i p*.txt -o out -- cat")
    write("p2.txt", "2\n")
    assert "1 file appeared" in cli("run -i p*.txt -o out -- cat") and lines("out") == ["1"]
