"""--paired and --shard-records: cuts that go by the number of records."""

import gzip
import os
import random
import subprocess

import numpy as np
import pandas as pd
import pytest
from support.helpers import call, cli, job_status, lines, needs, python, read, rows, write

PAIR = "run --paired -i R1.fq -i R2.fq -o out.txt"
NAMES = "[(a.split()[0], c.split()[0]) for a, c in b]"


def fastq(names, length=4):
    return "".join(f"@{name}\n{'A' * length}\n+\n{'@' * length}\n" for name in names)


def output_of(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
@needs("minimap2", "samtools")
@pytest.mark.parametrize("flags", ["", "--shards-per-start 3"])
def test_minimap2_gives_the_records_of_one_run(flags):
    rng = random.Random(0)
    genome = "".join(rng.choices("ACGT", k=30_000))
    write("ref.fa", f">chr1\n{genome}\n")
    sides = [], []
    for number in range(300):
        at = rng.randrange(29_000)
        mate = genome[at + 300 :][: rng.randrange(60, 90)][::-1].translate(
            str.maketrans("ACGT", "TGCA")
        )
        for side, bases in enumerate((genome[at:][: rng.randrange(100, 150)], mate)):
            sides[side].append(f"@r{number}/{side + 1}\n{bases}\n+\n{'I' * len(bases)}\n")
    for name, records in zip(("R1.fq.gz", "R2.fq.gz"), sides, strict=True):
        write(name, gzip.compress("".join(records).encode()))
    align = ["minimap2", "-t", "1", "-ax", "sr", "ref.fa"]
    run = f"run --paired -i R1.fq.gz -i R2.fq.gz -o out.bam --shards 5 {flags} --"
    cli(run, *align, "{input}", "{input2}")
    write("once.sam", output_of(*align, "R1.fq.gz", "R2.fq.gz"))
    assert output_of("samtools", "view", "out.bam") == output_of("samtools", "view", "once.sam")


@pytest.mark.slow
@pytest.mark.parametrize("marks", [("", ""), ("/1", "/2"), (".1", ".2"), (" 1:N", " 2:N")])
def test_a_python_worker_gets_pairs(marks):
    names = [[f"r{n}{mark}" for n in range(50)] for mark in marks]
    (
        write("R1.fq", fastq(names[0], 30)),
        write("R2.fq", "\n" + fastq(names[1]).replace("\n", "\r\n")),
    )
    cli(f"{PAIR} --batch-size 2", *python(NAMES))
    pairs = zip(*names, strict=True)
    assert lines("out.txt") == [f"@{a.split()[0]}\t@{b.split()[0]}" for a, b in pairs]
    assert "agree" in call("trial", *python(NAMES)).stdout


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("abc", "R1.fq, line 13 (byte 45): this record has no mate"),
        ("abcde", "R2.fq, line 17 (byte 60): this record has no mate"),
        ("abdc", "names of read 3 do not match"),
    ],
)
def test_mates_that_are_out_of_step(second, message):
    write("R1.fq", fastq("abcd")), write("R2.fq", fastq(second))
    assert message in cli(PAIR, *python(NAMES), status=2)


def test_a_worker_must_take_both_and_a_change_of_either_is_seen():
    write("R1.fq", fastq("ab")), write("R2.fq", fastq("ab"))
    assert "{input2}" in cli(f"{PAIR} -- cat {{input}}", status=2)
    assert "two inputs" in cli("split --paired R1.fq", status=2)
    cli("split --paired R1.fq R2.fq"), write("R2.fq", fastq("ab", 5))
    assert "R2.fq changed" in cli("run", *python(NAMES), status=2)


def test_tables_with_headers_and_one_name():
    write("a/t.csv", "id,x\n" + "".join(f"r{n},{n}\n" for n in range(30)))
    write("b/t.csv", "long name,y\n" + "".join(f"{n**5},1\n\n" for n in range(30)))
    script = 'grep . "$2" | paste -d, "$1" -'
    cli(
        "run --paired -i a/t.csv -i b/t.csv -o out.csv -- sh -c",
        script,
        "sh",
        "{input}",
        "{input2}",
    )
    assert lines("out.csv") == ["id,x,long name,y", *(f"r{n},{n},{n**5},1" for n in range(30))]


@pytest.mark.slow
def test_arrays_tables_and_folders():
    np.save("a.npy", np.arange(20)), np.save("b.npy", np.ones((20, 3), int))
    for side in "ab":
        pd.DataFrame({side: range(20)}).to_parquet(f"{side}.parquet")
        for number in range(20):
            write(f"{side}/{side}{number}", "x" * (number if side == "a" else 1))
    for suffix, expression, expected in [
        (".npy", "x + y.sum()", range(3, 23)),
        (".parquet", "x['a'] + y['b']", range(0, 40, 2)),
        ("", "x.name + y.name", [f"a{n}b{n}" for n in range(20)]),
    ]:
        run = f"run --paired -i a{suffix} -i b{suffix} -o out.txt --rerun-changed"
        cli(run, *python(f"[{expression} for x, y in b]"))
        assert lines("out.txt") == list(map(str, expected))
    np.save("b.npy", np.ones(19))
    assert "has 19" in cli("split --paired a.npy b.npy --job other", status=2)


def test_many_pairs_by_two_patterns():
    for sample in ("s2", "s10"):
        for side in "12":
            write(f"in/{sample}_R{side}.fq", fastq(f"{sample}.{n}/{side}" for n in range(3)))
    run = "run --each --paired -i in --glob *_R1.fq --glob *_R2.fq -o {name}.txt --rerun-changed"
    said = cli(run, *python(NAMES))
    assert f"Pair s2_R1: {os.getcwd()}/in/s2_R1.fq and {os.getcwd()}/in/s2_R2.fq" in said
    assert lines("s10_R1.txt")[0] == "@s10.0/1\t@s10.0/2"
    write("in/s3_R1.fq", fastq("a"))
    assert "cannot be paired" in cli(run, status=2)
    write("in/s4_R2.fq", fastq("a"))
    assert "s3_R1.fq goes with" in cli(run, status=2)


def test_folders_of_even_and_odd_volumes():
    os.mkdir("even"), os.mkdir("odd")
    for number, size in enumerate((6, 9)):
        np.save(f"even/t{number}.npy", np.full((size, 8), 1.0 + number))
        np.save(f"odd/t{number}.npy", np.full((size, 8), 10.0))
    run = "run --each --paired -i even -i odd --tile 4 -o {name}.npy"
    cli(run, *python("sum(b.values())"))
    assert np.array_equal(np.load("t1.npy"), np.full((9, 8), 12.0))


@pytest.mark.slow
@needs("samtools")
@pytest.mark.parametrize("name", ["in.txt", "in.npy", "in.parquet", "in.bam", "in"])
def test_shard_records(name):
    rows(10), np.save("in.npy", np.arange(10))
    pd.DataFrame({"x": range(10)}).to_parquet("in.parquet")
    write("in.sam", "".join(f"r{n}\t4\t*\t0\t0\t*\t*\t0\t0\tA\tI\n" for n in range(10)))
    output_of("samtools", "view", "-o", "in.bam", "in.sam")
    for number in range(10):
        write(f"in/{number}", "x" * number**3)
    count = "len(b['x'] if isinstance(b, dict) else b)"
    cli(f"run -i {name} -o out.txt --shard-records 4", *python(f"[{count}] * {count}"))
    assert read("out.txt").split() == list("4444444422")


def test_shard_records_keeps_groups_whole():
    write("in.tsv", "".join(f"{key}\t1\n" for key in "aaabcddd"))
    cli("split in.tsv --shard-records 2 --group-by 1")
    assert job_status()["shards"]["total"] == 3
    assert "only one" in cli("split in.tsv --shard-records 2 --shards 2", status=2)


@pytest.mark.parametrize(
    ("firsts", "seconds", "status"),
    [
        ("c1.x c2.x c3.x", "c1.x c3.x c4.x", 2),
        ("ctrl_1_R1.x ctrl_2_R1.x", "trt_1_R2.x trt_2_R2.x", 2),
        ("S1_R1.x", "S2_R2.x", 2),
        ("1.jpg 11.jpg", "true_mask_1.png true_mask_11.png", 0),
        ("s1_R1_001.x s2_R1_001.x", "s1_R2_001.x s2_R2_001.x", 0),
    ],
)
@pytest.mark.parametrize("each", ["", "--each"])
def test_the_names_of_paired_files_must_match(firsts, seconds, status, each):
    for side, names in (("a", firsts), ("b", seconds)):
        for name in names.split():
            write(f"{side}/{name}", "x\n")
    assert ("do not match" in cli(f"split --paired {each} a b", status=status)) == bool(status)


def test_blank_lines_at_different_places_do_not_shift_the_pairs():
    write("a.txt", "one\n\nthree\n"), write("b.txt", "eins\nzwei\n\n")
    run = "run --paired -i a.txt -i b.txt -o out.txt"
    assert "--keep-blank-lines" in cli(run, *python("b"), status=2)
    cli(f"{run} --keep-blank-lines", *python("map('|'.join, b)"))
    assert lines("out.txt") == ["one|eins", "|zwei", "three|"]


@pytest.mark.parametrize(
    ("names", "status"),
    [
        ("a_R1 b_R1 a_R2 b_R2", 2),
        ("a_1 b_1 c_1 a_2 b_2 c_2", 2),
        ("a_R1 a_R2 b_R1 b_R2", 0),
        ("image_1 mask_1 image_2 mask_2", 0),
        ("raw/a_R1 clean/a_R1 raw/a_R2 clean/a_R2", 0),
        ("liver first kidney second", 0),
        ("w x y z", 0),
    ],
)
def test_files_that_are_listed_by_side_are_not_paired_in_a_row(names, status):
    for name in names.split():
        write(f"{name}.txt", "1\n")
    inputs = " ".join(f"{name}.txt" for name in names.split())
    said = cli(f"split --each --paired {inputs}", status=status)
    assert ("pair by pair" in said) == bool(status)
