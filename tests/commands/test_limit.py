"""--limit: the first records, as a job of their own."""

import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pysam
import pytest
from support.helpers import JOB, call, cli, lines, python, read, rows, tree, write
from support.tars import samples, write_samples

import gpushard
from gpushard.commands import limited
from gpushard.splitter import limits


def make_text(name, numbers):
    write(f"{name}.csv", "id,note\n" + "".join(f'{n},"a\nb"\n\n' for n in numbers))
    return f"{name}.csv"


def make_gzip(name, numbers):
    write(f"{name}.fa.gz", gzip.compress("".join(f">{n}\nAC\nGT\n" for n in numbers).encode()))
    return f"{name}.fa.gz"


def make_parquet(name, numbers):
    pq.write_table(pa.table({"id": numbers}), f"{name}.parquet", row_group_size=2)
    return f"{name}.parquet"


def make_array(name, numbers):
    np.save(name, np.array(numbers))
    return f"{name}.npy"


def make_folder(name, numbers):
    for number in numbers:
        write(f"{name}/{number}.txt", "x")
    return name


def make_stems(name, numbers):
    for number in numbers:
        write(f"{name}/{number}.jpg", "x")
    return make_folder(name, numbers)


def make_tar(name, numbers):
    write_samples(f"{name}.tar", samples(len(numbers), first=numbers[0]))
    return f"{name}.tar"


def make_bam(name, numbers):
    with pysam.AlignmentFile(f"{name}.bam", "wb", header={"HD": {"VN": "1.6"}}) as file:
        for number in numbers:
            line = f"{number}\t4\t*\t0\t0\t*\t*\t0\t0\tA\t*"
            file.write(pysam.AlignedSegment.fromstring(line, file.header))
    return f"{name}.bam"


KINDS = {
    make_text: ("", "[x.split(',')[0] for x in b]"),
    make_gzip: ("", "[x.split()[0][1:] for x in b]"),
    make_parquet: ("", "list(map(str, b['id']))"),
    make_array: ("", "list(map(str, b))"),
    make_folder: ("", "[p.stem for p in b]"),
    make_stems: ("--group-by stem", "[s['__key__'][2:] for s in b]"),
    make_tar: ("--format webdataset", "[str(int(s['__key__'][5:])) for s in b]"),
    make_bam: ("", "[x.split()[0] for x in b]"),
}


@pytest.mark.parametrize("make", KINDS)
def test_the_first_records_of_several_inputs(make):
    flags, expression = KINDS[make]
    inputs = f"-i {make('a', range(4))} -i {make('b', range(4, 13))}"
    for limit in (1, 4, 7, 99):
        line = f"run {inputs} -o out.txt {flags} --limit {limit} --shard-records 2"
        cli(line, *python(expression))
        assert lines(f"out.first-{limit}.txt") == list(map(str, range(13)))[:limit]
        assert "Nothing to run" in cli(line, *python(expression))
    assert not JOB.exists() and not os.path.exists("out.txt")


def test_it_is_never_taken_for_the_whole():
    rows()
    cli("run -i in.txt -o out.txt -- cat")
    whole = tree(JOB)
    status = gpushard.run(["cat"], input="in.txt", output="out.txt", limit=3)
    assert "limited to the first 3 records" in status["notes"][0] and status["records_in"] == 3
    job = "--job gpushard-job-first-3"
    cli(f"merge {job} -o merged.txt"), cli(f"run {job} -o again.txt")
    assert {name for name in os.listdir() if name.endswith(".txt")} == {
        *("in.txt", "out.txt", "out.first-3.txt", "merged.first-3.txt", "again.first-3.txt")
    }
    assert "For the whole input" in cli(f"run {job} -i in.txt -o all.txt -- cat", status=2)
    assert tree(JOB) == whole and read("out.txt") == read("in.txt")


def test_an_edited_worker_or_input_is_computed_again():
    write("in/2.txt", ""), write("in/3.txt", "")
    line = "run -i in -o - --limit 1"
    assert call(line, *python("[p.name for p in b]")).stdout == "2.txt\n"
    assert call(line, *python("[p.stem for p in b]")).stdout == "2\n"
    write("in/1.txt", "")
    assert call(line, *python("[p.stem for p in b]")).stdout == "1\n"


def test_groups_pairs_and_samples():
    write("a.tsv", "r\t1\nr\t2\nr\t3\ns\t4\n"), write("b.tsv", "x\t5\ny\t6\nz\t7\nw\t8\n")
    assert call("run -i a.tsv -o - --group-by 1 --limit 2 -- cat").stdout.count("\n") == 3
    paired = call("run -i a.tsv -i b.tsv --paired -o - --limit 1 -- paste {input} {input2}")
    assert paired.stdout == "r\t1\tx\t5\n"
    cli("run --each -i a.tsv -i b.tsv -o out/{name}.tsv --limit 1 --job each -- cat")
    assert tree("out") == {"a.first-1.tsv": b"r\t1\n", "b.first-1.tsv": b"x\t5\n"}


@pytest.mark.parametrize("limit", [10, 2500])
def test_only_as_much_of_a_compressed_input_is_copied_as_is_needed(limit, monkeypatch):
    monkeypatch.setattr(limits, "_FIRST_HEAD_BYTES", 1 << 20)
    records = [f"@{n}\n{'A' * 500}\n+\n{'I' * 500}\n" for n in range(4000)]
    write("in.fq.gz", gzip.compress("".join(records).encode(), 1))
    cli(f"run -i in.fq.gz -o out.fq --limit {limit} -- cat")
    assert read(f"out.first-{limit}.fq") == "".join(records[:limit])
    (copy,) = JOB.parent.glob("gpushard-job-first-*/prepared/*/0.gz")
    assert (len(gzip.decompress(copy.read_bytes())) <= 1 << 20) == (limit == 10)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("a.b/out.tsv.gz", "a.b/out.first-5.tsv.gz"),
        ("s3://b/out/", "s3://b/out.first-5/"),
        ("v1.2/", "v1.2.first-5/"),
        ("out.hf/", "out.first-5.hf/"),
        ("{name}_{sheet.x}", "{name}_{sheet.x}.first-5"),
        ("out.first-5.csv", "out.first-5.csv"),
        ("out.first-50.csv", "out.first-50.first-5.csv"),
    ],
)
def test_the_name_of_an_output(output, expected):
    assert limited.output_name(output, 5) == expected


def test_what_is_refused():
    write("in/a.txt", "a\n"), np.save("v.npy", np.zeros((4, 4)))
    assert "-i" in cli("run --limit 1 -- cat", status=2)
    assert "holes" in cli("run -i v.npy --tile 2 --limit 1", *python("b"), status=2)
    assert "input folder" in cli("run -i in -o in/out.txt --limit 1 -- cat", status=2)
    assert "would match" in cli("run -i in/*.txt -o in/out.txt --limit 1 -- cat", status=2)
    os.mkfifo("pipe")
    assert "plain file" in cli("run -i in -o pipe --limit 1 -- cat", status=2)
    for function, keywords in ((gpushard.trial, {}), (gpushard.submit, {"tasks": 1})):
        with pytest.raises(gpushard.Error, match="--limit belongs to `run`"):
            function(["cat"], input="in", limit=1, **keywords)
