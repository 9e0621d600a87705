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
    gpushard.frequency(write("calls", dotted * 1200 + unplaced), output=Path("out.bed"))
    said = capsys.readouterr().err
    assert "Left out 2 calls" in said and "without --bed" in said
    assert lines("out.bed") == ["chr1\t5\t-\t.\t300.000\t900.000\t1200\t0\t1200\t1.0000\tACG"]
    gpushard.frequency(["calls"], output="out.bed", bed=True, force=True)
    assert lines("out.bed")[0].split("\t")[4::5] == ["1000", "1200"]
    assert "tab-separated" in cli("frequency calls -o out.parquet", status=2)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_last_line_that_is_cut_off_in_its_kmer(compress):
    write("calls", compress((CALL * 2)[:-2].encode()))
    assert "cut off" in cli("frequency calls -o out.tsv", status=2)
