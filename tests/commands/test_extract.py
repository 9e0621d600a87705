import gzip
import shutil
from pathlib import Path

import pytest
from support.deepsignal import EXPECTED, assert_same_calls
from support.fast5 import simulated_read, simulated_sample
from support.helpers import cli, lines, write
from support.places import NANOPORE

import gpushard

EXTRACT = "extract -i reads -o out.tsv --cpu 1"
SHORT = "--kmer-len 13 --cent-signals-len 100"


def labelled_sites(name="out.tsv"):
    return [(int(row[1]), int(row[11])) for row in map(str.split, lines(name))]


@pytest.fixture
def read():
    """A read on the minus strand of chr1, with sites at 110, 114, 118, 122, 126 and 130."""
    return simulated_read("reads/a.fast5")


@pytest.mark.public_data
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("features.tsv.gz", ""),
        (
            "features_13x120.tsv.gz",
            "--kmer-len 13 --cent-signals-len 120 --motifs GATC,CAWG --mod-loc 1 "
            "--normalize-method zscore",
        ),
    ],
)
def test_the_rows_are_deepsignals_byte_for_byte(name, flags):
    said = cli(f"extract -o out.tsv.gz --shards 2 {flags} -i", NANOPORE / "reads")
    ours, theirs = (
        sorted(gzip.decompress(path.read_bytes()).splitlines())
        for path in (Path("out.tsv.gz"), EXPECTED / name)
    )
    assert ours == theirs and "1 read unusable" in said


@pytest.mark.tensorflow
def test_features_give_the_calls_of_their_reads_and_keep_their_label(model):
    simulated_sample("reads", 3, shift=0, seed=0)
    cli(f"{EXTRACT} {SHORT} --label 0")
    cli("run -i reads -o direct.tsv --model", model)
    cli("run -i out.tsv --job second -o labelled.tsv --keep-columns label --model", model)
    assert {line[-2:] for line in lines("labelled.tsv")} == {"\t0"}
    write("unlabelled.tsv", "\n".join(line[:-2] for line in lines("labelled.tsv")))
    assert_same_calls("unlabelled.tsv", "direct.tsv")


def test_it_resumes_and_another_label_is_refused(read):
    assert gpushard.extract(input="reads", output="out.tsv", cpu=1)["state"] == "done"
    assert labelled_sites() == [(position, 1) for position in range(130, 109, -4)]
    results = {path: path.stat().st_ino for path in Path("out.tsv.job").glob("results/*/*")}
    cli(EXTRACT)
    assert results and {path: path.stat().st_ino for path in results} == results
    assert "--label" in cli(f"{EXTRACT} --label 0", status=2)
    assert "--label" in cli(f"{EXTRACT} --label 2 --restart", status=2)


def test_files_that_are_named_directly_are_reads(read):
    shutil.copy(read, "b.fast5")
    cli("extract -o out.tsv --cpu 1 -i reads/a.fast5 -i b.fast5")
    assert len(lines("out.tsv")) == 12


def test_positions_give_each_site_its_label(read):
    write("sites.csv", "\ufeffchrom,pos,strand,label\r\nchr1,114,-,0\r\nchr1,122,-,1\r\n".encode())
    cli(f"{EXTRACT} --positions sites.csv")
    assert labelled_sites() == [(122, 1), (114, 0)]
    assert "--label" in cli(f"{EXTRACT} --positions sites.csv --label 1 --restart", status=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("chr1 114 - 1\nchr1 118 -\n", "line 2"),
        ("chr1 114 - 0.7\n", "line 1"),
        ("chr1 114 - 1\nchr1 114 - 0\n", "both the label 0 and the label 1"),
    ],
)
def test_unclear_labels_are_refused(read, content, message):
    write("sites.txt", content)
    assert message in cli(f"{EXTRACT} --positions sites.txt", status=2)
    assert not Path("out.tsv").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 114 -", "spells the name of its contig differently"),
        ("chr1 115 -", "one base before its --positions"),
        ("chr9 114 -", "must name the contigs as the reads do"),
    ],
)
def test_positions_that_match_nothing_get_a_warning_with_the_cause(read, content, cause):
    said = cli(f"{EXTRACT} --positions", write("sites.txt", content))
    assert "No site in the reads is among --positions" in said and cause in said


def test_a_reference_of_another_assembly_gets_a_warning(read):
    write("right.fa", ">chr1\n" + "N" * 100 + "ACGT" * 10 + "N" * 60 + "\n")
    assert "assembly" not in cli(f"{EXTRACT} --reference right.fa")
    assert lines("out.tsv")[0].split()[1:4] == ["130", "-", "69"]
    write("other.fa", ">chr1\n" + "A" * 200 + "\n")
    assert "assembly" in cli(f"{EXTRACT} --reference other.fa --restart")
    write("short.fa", ">chr1\nACGT\n")
    assert "assembly" in cli(f"{EXTRACT} --reference short.fa --restart")
    assert {line.split()[3] for line in lines("out.tsv")} == {"-1"}


def test_pod5_files_are_named_as_the_cause():
    write("reads/a.pod5", b"\x8bPOD\r\n\x1a\n" + bytes(100))
    assert "POD5" in cli(EXTRACT, status=2)


def test_a_file_that_is_also_in_a_named_folder_is_read_once(read):
    cli(EXTRACT)
    cli(f"{EXTRACT} -i", next(Path("reads").iterdir()), "-o", "both.tsv")
    assert sorted(lines("both.tsv")) == sorted(lines("out.tsv"))
