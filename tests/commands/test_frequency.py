import gzip
import random
from pathlib import Path

import pytest
from support import plain_frequency
from support.helpers import cli, leftovers, lines, write
from support.places import PUBLIC

import gpushard

PUBLISHED = PUBLIC / "nanopore/published"
CALL = "chr1\t5\t+\t5\tread\tt\t0.25\t0.75\t1\tACG\n"


@pytest.mark.public_data
def test_the_published_table():
    cli("frequency -o out.tsv", PUBLISHED / "calls.tsv.gz")
    theirs = [line.split("\t") for line in lines(PUBLISHED / "frequency.tsv")]
    theirs.sort(key=lambda row: (row[0], int(row[1])))
    for ours, row in zip((line.split("\t") for line in lines("out.tsv")), theirs, strict=True):
        assert float(ours.pop(9)) == pytest.approx(float(row.pop(9)), abs=0.0006)
        assert ours == row


@pytest.mark.slow
@pytest.mark.parametrize("cut_off", [0, 0.5])
def test_it_equals_the_plain_version_with_ties_and_several_files(cut_off):
    rng = random.Random(0)
    calls = []
    for site in range(300):
        for _ in range(rng.choice([1, 8, 32, 40])):
            p1 = rng.randrange(17) / 16  # so that sums and shares fall on ties
            where = f"chr{site % 11}\t{site * 7}\t{rng.choice('+-')}\t{rng.randrange(9)}"
            calls.append(
                f"{where}\tr\tt\t{1 - p1}\t{p1}\t{int(p1 > 0.5)}\t{rng.choice(['AC', 'GT'])}\n"
            )
    rng.shuffle(calls)
    write("all.tsv", "".join(calls))
    write("a[1]*.tsv", ("\ufeff" + "".join(calls[:99]) + "\n").replace("\n", "\r\n").encode())
    write("b", gzip.compress("".join(calls[99:]).rstrip().encode()))
    plain_frequency.plain("all.tsv", "plain.tsv", cut_off)
    cli(f"frequency a[1]*.tsv b -o out.tsv --prob_cf {cut_off}")
    assert lines("out.tsv") == lines("plain.tsv")
    cli(f"frequency all.tsv -o out.bed.gz --bed --prob-cf {cut_off}")
    with gzip.open("out.bed.gz", "rt") as file:
        for bed, row in zip(map(str.split, file), map(str.split, lines("plain.tsv")), strict=True):
            span, percent = [row[1], str(int(row[1]) + 1)], round(int(row[6]) / int(row[8]) * 100)
            assert bed == [row[0], *span, ".", row[8], row[2], *span, "0,0,0", row[8], str(percent)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        ((CALL * 2)[:-9].encode(), "Row #2"),
        ((CALL + CALL.replace("0.25", "nan")).encode(), "row 2"),
        (gzip.compress(CALL.encode() * 99_999)[:-9], "cut off"),
        (CALL.encode("utf-16"), "UTF-16"),
    ],
    ids=["empty", "cut off", "nan", "cut-off gzip", "utf-16"],
)
def test_bad_calls_give_no_output(content, message):
    write("calls", content)
    assert message in cli("frequency calls -o out.tsv", status=2)
    assert not Path("out.tsv").exists() and not leftovers()


def test_an_existing_output_needs_force():
    write("calls", CALL), write("out.tsv", "mine")
    assert "--force" in cli("frequency calls -o out.tsv", status=2)
    assert "is an input" in cli("frequency calls -o calls --force", status=2)
    cli("frequency calls -o out.tsv --force")
    assert lines("out.tsv") == ["chr1\t5\t+\t5\t0.250\t0.750\t1\t0\t1\t1.0000\tACG"]


def test_dots_are_kept_and_unplaced_calls_are_counted(capsys):
    dotted = CALL.replace("+\t5\tread\tt", "-\t.\tread\t.")
    unplaced = CALL.replace("\t5\t+", "\t-1\t+") + CALL.replace("chr1\t5", ".\t.")
    gpushard.frequency(write("calls", dotted * 1200 + unplaced), output=Path("out.tsv"))
    said = capsys.readouterr().err
    assert "Left out 2 calls" in said
    assert lines("out.tsv") == ["chr1\t5\t-\t.\t300.000\t900.000\t1200\t0\t1200\t1.0000\tACG"]
    gpushard.frequency(["calls"], output="out.bed")
    assert lines("out.bed")[0].split("\t")[4::5] == ["1000", "1200"]
    assert "tab-separated" in cli("frequency calls -o out.parquet", status=2)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_last_line_that_is_cut_off_in_its_kmer(compress):
    write("calls", compress((CALL * 2)[:-2].encode()))
    assert "cut off" in cli("frequency calls -o out.tsv", status=2)


def cpg_calls(name="calls.tsv"):
    """A CpG with two calls on its plus strand and three on its minus strand, and a lone one."""
    rows = [("10\t+\t10", 0.875), ("10\t+\t10", 0.125), *[("11\t-\t88", 0.75)] * 3]
    rows.append(("31\t-\t68", 0.4375))
    text = "".join(
        f"chr1\t{place}\t{name}{number}\tt\t{1 - p}\t{p}\t{int(p > 0.5)}\tACG\n"
        for number, (place, p) in enumerate(rows)
    )
    return write(name, text)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "-o out.bedGraph",
            ["chr1 10 11 50.00", "chr1 11 12 100.00", "chr1 31 32 0.00"],
        ),
        ("-o out.bedgraph --combine-strands --min-coverage 4", ["chr1 10 11 80.00"]),
        ("-o out.dss", ["chr pos N X", "chr1 11 5 4", "chr1 31 1 0"]),
        (
            "-o out.tsv --combine-strands",
            [
                "chr1 10 + 10 1.750 3.250 4 1 5 0.8000 ACG",
                "chr1 30 + 30 0.562 0.438 0 1 1 0.0000 ACG",
            ],
        ),
        (
            "-o out.bed --format modkit --combine-strands --prob-cf 0.6",
            ["chr1 10 11 m 2 . 10 11 255,0,0 2 50.00 1 1 0 0 3 0 0"],
        ),
    ],
)
def test_the_formats(flags, expected):
    cli(f"frequency {cpg_calls()} {flags}")
    assert lines(flags.split()[1]) == [line.replace(" ", "\t") for line in expected]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o out.wig", "does not write .wig"),
        ("-o out.bedgraph.gz --bed", "named like a bedgraph file"),
        ("-o {name}.tsv", "Add --each"),
        ("-o out.tsv --each", "{name}"),
    ],
)
def test_a_name_that_would_mislead_is_refused(flags, message):
    assert message in cli(f"frequency {cpg_calls()} {flags}", status=2)


def test_each_file_gets_its_own_table():
    cpg_calls("a.tsv"), write("b.tsv", CALL)
    cli("frequency a.tsv b.tsv --each -o sites/{name}.bedgraph")
    assert len(lines("sites/a.bedgraph")) == 3
    assert lines("sites/b.bedgraph") == ["chr1\t5\t6\t100.00"]


def test_only_a_cpg_is_combined():
    write("calls", CALL.replace("+", "-").replace("ACG", "GAT"))
    assert "not combined" in cli("frequency calls -o out.bedgraph --combine-strands")
    assert lines("out.bedgraph") == ["chr1\t5\t6\t100.00"]


def test_calls_that_are_given_twice_get_a_warning():
    write("copy.gz", gzip.compress(cpg_calls("a.tsv").read_bytes())), cpg_calls("b.tsv")
    assert "twice" not in cli("frequency a.tsv b.tsv -o pooled.tsv")
    assert "given twice" in cli("frequency a.tsv b.tsv copy.gz -o out.tsv")
