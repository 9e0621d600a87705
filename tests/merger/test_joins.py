"""Commands that write several files: --join, by-shard/, and files beside {output}."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import h5py
import pandas as pd
import pytest
from support.helpers import call, cli, job_status, lines, needs, read, rows, write


def run(script, flags="", status=0):
    """The script has its shard in $1, and its output folder as the working directory."""
    words = "sh", "-c", f'cd "$2"; {script}', "sh", "{input}", "{output_dir}"
    return cli(
        f"run -i in.txt --shards 3 -o out --expect nonempty {flags} --", *words, status=status
    )


@pytest.fixture(autouse=True)
def text():
    return rows(6)


def test_a_name_that_several_shards_wrote_is_kept_for_each_until_it_is_joined(text):
    said = run('mkdir sub; cp "$1" sub/all.txt; echo $$ >log; touch $(head -n 1 "$1")')
    assert "Several shards wrote log, sub/all.txt" in said
    assert sorted(os.listdir("out")) == ["by-shard", "row00000", "row00002", "row00004"]
    assert read("out/by-shard/000002/sub/all.txt") == text[-18:]
    assert "matches no file" in cli("merge -o out --join *.txt --join nothing")
    assert read("out/sub/all.txt") == text and os.listdir("out/by-shard/000000") == ["log"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "script", "top"),
    [
        ("t.csv", "echo name,x; sed 's/$/,1/' \"$1\"", ["name,x"]),
        ("t.tsv", "echo '# v1'; printf 'name\\tx\\n'; sed 's/$/\\t1/' \"$1\"", ["# v1", "name\tx"]),
        ("t.txt", "sed 's/^/#/' \"$1\"", []),
        ("t.txt", 'printf %s "$(cat "$1")"', []),
    ],
)
def test_text_has_its_header_once(name, script, top):
    run(f"({script}) | tee {name} | gzip >{name}.gz", f"--join {name}*")
    found = lines(f"out/{name}")
    assert found[: len(top)] == top
    assert [line.strip("#")[:8] for line in found[len(top) :]] == lines("in.txt")
    assert gzip.decompress(Path(f"out/{name}.gz").read_bytes()).decode() == read(f"out/{name}")


def test_first_lines_that_may_be_results_are_not_dropped():
    assert "--keep-first-lines" in run('echo ok >n; cp "$1" all', "--join n --join all", 1)
    cli("merge -o out --join n --keep-first-lines")
    assert lines("out/n") == ["ok"] * 3
    cli("merge -o out --join n --join all --first-header")
    assert lines("out/n") == ["ok"] and read("out/all") == read("in.txt")


def test_headers_that_differ_and_files_that_cannot_be_joined():
    script = 'printf "$(head -n 1 "$1"),x\\n1,2\\n" >t.csv; echo {} >a.json; printf "\\0" >raw'
    assert "cannot be merged" in run(script, "--join t.csv", status=1)
    run(script)
    for name in ("a.json", "raw"):
        assert "would be broken" in cli(f"merge -o out --join {name}", status=2)
    assert "{output_dir}" in cli("run -i in.txt --job other -o x --join x -- cat", status=2)


@pytest.mark.slow
@needs("samtools")
def test_bam_parquet_and_hdf5():
    code = """
        import sys, h5py, pyarrow as pa, pyarrow.parquet as pq
        names = open(sys.argv[1]).read().split()
        pq.write_table(pa.table({"name": names}), "t.parquet")
        with h5py.File("t.h5", "w") as file:
            file["n"] = [int(name[3:]) for name in names]
        print(*(f"{name}\\t4\\t*\\t0\\t0\\t*\\t*\\t0\\t0\\tA\\tI" for name in names), sep="\\n")
        """
    tool = write("tool.py", code).absolute()
    run(f'{sys.executable} {tool} "$1" | samtools view -o t.bam -', "--join t.*")
    assert pd.read_parquet("out/t.parquet").name.tolist() == lines("in.txt")
    assert h5py.File("out/t.h5")["n"][:].tolist() == list(range(6))
    shown = subprocess.check_output(["samtools", "view", "out/t.bam"], text=True)
    assert [line[:8] for line in shown.splitlines()] == lines("in.txt")


def test_a_trial_compares_what_is_joined():
    trial = "trial -i in.txt -o out --expect nonempty --join all -- sh -c"
    for filter, status in (("cat", 0), ("nl", 1)):
        script = f'{filter} "$1" >"$2/all"; echo $$ >"$2/log"'
        call(trial, script, "sh", "{input}", "{output_dir}", status=status)


def test_files_beside_the_output_are_reported():
    said = cli("run -i in.txt -- sh -c", 'tee "$1" >"$1.stats"', "sh", "{output}")
    assert all("in.txt.stats" in text for text in (said, cli("merge -o x"), *job_status()["notes"]))


@needs("samtools")
@pytest.mark.parametrize("flags", ["--glob *.bam", "", "--shard-records 1"])
def test_an_index_is_beside_its_file_and_is_seen_once(flags):
    write("in.sam", "@SQ\tSN:c\tLN:9\nr\t0\tc\t1\t60\t1M\t*\t0\t0\tA\tI\n")
    for name, index in (("x/a", "x/a.bam.bai"), ("y/a", "y/a.bai"), ("y/b", "y/b.bam.csi")):
        os.makedirs(f"in/{name[0]}", exist_ok=True)
        subprocess.run(["samtools", "sort", "-o", f"in/{name}.bam", "in.sam"], check=True)
        kind = "-c" if index.endswith("csi") else "-b"
        subprocess.run(["samtools", "index", kind, f"in/{name}.bam", f"in/{index}"], check=True)
    script = 'for f in "$1"/*; do case $f in *.bam) samtools view -c $f c;; *) echo i; esac; done'
    cli(f"run -i in -o out.txt {flags} -- sh -ec", script, "sh", "{input}")
    assert sorted(lines("out.txt")) == list("111iii")
