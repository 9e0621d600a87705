"""An output's name is a promise, and no line of a result is dropped on a guess."""

import gzip
import subprocess
from pathlib import Path

import pytest
from support.helpers import JOB, cli, job_status, lines, needs, python, read, rows, sh, write
from support.tables import text_of

TABLE = "id\tv\n" + "".join(f"{name}\t{n}\n" for n, name in enumerate("abcdef", 1))


@pytest.mark.parametrize("name", ["o.npz", "o.xlsx", "o.bcf", "o.png", "o.tif", "o.parquet.gz"])
def test_a_format_that_cannot_be_made_is_refused_before_any_computing(name):
    rows()
    assert name in cli(f"run -i in.txt -o {name} -- cat", status=2)
    assert not list(JOB.glob("results/*/*"))


@pytest.mark.parametrize("name", ["o.parquet", "o.bam", "o.jsonl", "o.h5", "o.txt.xz"])
def test_a_format_that_these_results_cannot_fill_stops_the_run_at_its_first(name):
    rows()
    assert "They are kept" in cli(f"run -i in.txt -o {name} -- cat", status=2)
    assert job_status()["shards"]["done"] == 1 and not Path(name).exists()


@needs("zstd")
def test_zstd_in_and_out():
    write("in.tsv", TABLE)
    subprocess.run(
        "(head -n 3 in.tsv | zstd; tail -n +4 in.tsv | zstd --long=28) >in.zst",
        shell=True,
        check=True,
    )
    cli("run -i in.zst --shards 3 -o out.tsv.zst -- zstd")
    assert text_of("out.tsv.zst") == TABLE
    assert "cut off" in cli(
        "split --job other", write("cut", Path("in.zst").read_bytes()[:-5]), status=2
    )


def test_raw_bytes_are_joined_and_containers_are_not():
    rows(3)
    cli("run -i in.txt --expect nonempty -o out.bin", *sh("printf '\\0%s' $1"))
    assert Path("out.bin").read_bytes() == b"\x000\x001\x002"
    assert "PNG files" in cli(
        "run --restart --expect nonempty -o out.bin", *sh("printf '\\211PNG\\r\\n'$1"), status=2
    )
    cli("run -o parts/")
    assert Path("parts/part-000002.png").read_bytes() == b"\x89PNG\r\n2"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.pod5",
            b"\x8bPOD\r\n\x1a\n",
            "POD5, which gpushard does not read. Put such files into a folder",
        ),
        ("a.bcf", gzip.compress(b"BCF\2\2", mtime=0), "bcftools view FILE"),
        ("a.xlsx", b"PK\3\4", "Save the sheet as CSV"),
    ],
)
def test_a_known_input_that_is_not_read_is_named_with_the_way_round(name, content, message):
    assert message in cli("split", write(name, content), status=2)


@pytest.mark.parametrize("expect", ["rows", "nonempty"])
def test_results_that_look_like_comments_are_kept(expect):
    write("in.tsv", "# made by x\n" + TABLE.partition("\n")[2])
    cli(
        f"run -i in.tsv --shards 3 --expect {expect} -o out -- awk", '!/^#/ { print "#ff0000", $1 }'
    )
    assert lines("out") == [f"#ff0000 {name}" for name in "abcdef"]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ('NR > 1 { print "negative" }', ["negative"] * 6),
        ("NR > 1 { print $1 }", list("abcdef")),
        ("NR == 1 || $2 > 4", ["id\tv", "e\t5", "f\t6"]),
        ('{ print NR == 1 ? "score" : $2 }', ["score", *"123456"]),
    ],
)
def test_an_uncounted_results_first_line_is_dropped_only_if_it_is_a_header(program, expected):
    write("in.tsv", TABLE)
    cli("run -i in.tsv --shards 3 --expect any -o out -- awk", program)
    assert lines("out") == expected


def test_a_first_line_that_could_be_either_needs_a_flag_but_no_recomputing():
    write("in.tsv", TABLE)
    cli("run -i in.tsv --shards 3 --expect any -- awk", '{ print NR == 1 ? "label" : $1 }')
    assert "--keep-first-lines" in cli("merge -o out", status=1)
    cli("merge -o out --first-header")
    assert lines("out") == ["label", *"abcdef"]
    cli("merge -o out --keep-first-lines")
    assert lines("out").count("label") == 3


def test_headers_that_differ_are_shown_where_they_do():
    write("in.tsv", TABLE)
    said = cli("run -i in.tsv --shards 3 -o out", *sh(f"sed 1s/$/{'x' * 200}_$1/"), status=1)
    assert "xx_1'" in said and "xx_0'" in said and "--restart" not in said
    cli("run -o out --first-header")
    assert read("out") == TABLE.replace("v", "v" + "x" * 200 + "_0")


def test_json_has_no_infinity():
    rows(1)
    assert "infinity" in cli("run -i in.txt -o out.jsonl", *python("np.full(1, np.inf)"), status=2)


@pytest.mark.parametrize("expression", ["b", "[None if '7' in x else x for x in b]"])
@pytest.mark.parametrize(
    ("suffix", "header", "record"),
    [
        (
            "vcf",
            "##fileformat=VCFv4.2\n#CHROM POS ID REF ALT QUAL FILTER INFO\n",
            "c {} . A G . . .",
        ),
        ("sam", "@SQ SN:c LN:99\n", "r 0 c {} 9 2M * 0 0 AC II"),
    ],
    ids=["vcf", "sam"],
)
def test_records_without_a_header_get_the_inputs(suffix, header, record, expression):
    def text(positions):
        return (header + "".join(f"{record.format(n)}\n" for n in positions)).replace(" ", "\t")

    write(f"in.{suffix}", text([5, 6, 7, 8]))
    cli(f"run -i in.{suffix} --shards 2 -o out.{suffix}", *python(expression))
    assert read(f"out.{suffix}") == text([5, 6, 7, 8] if expression == "b" else [5, 6, 8])
    said = cli(f"run --restart -o other.{suffix}", *python("['word'] * len(b)"), status=2)
    assert f"must be {suffix.upper()}" in said
