"""A guess at a header, title, comment or FASTA never costs a row."""

import pytest
from support.helpers import cli, lines, python, read, write


def records(text, flags="", name="in.txt"):
    write(name, text)
    cli(f"run -i {name} -o out --shards 2 {flags}", *python("[x.replace('\\n', '|') for x in b]"))
    return lines("out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "The committee met in the spring of\nIt rained\nThe bridge was opened here in 1932\n",
        "# A heading\nSome words follow it\nand more\n",
        "#one\ntwo\n",
        "CCO\t>10000\nCCN\t12.5\nCCC\t3\n",
        "CCO\tND\nCCN\t12.5\nCCC\t3\n",
        "x\t5%\ny\t12.5\nz\t3\n",
        "sample1\tbroken\nsample2\t1\nsample3\t2\n",
        "img1.png\nimg2.png\tcat\tdog\nimg3.png\t1\t2\nimg4.png\t3\t4\n",
        "#ff0000\tred\n#00ff00\tgreen\nnone\tclear\n",
        "#metoo\t12\nhello\t3\nworld\t4\n",
        "#metoo\tpositive\nhello\tpositive\nworld\tpositive\n",
        "> she wrote this\nand I answered that\n> then more\n",
        ">10000\n12.5\n3\n",
    ],
)
def test_data_stay_data(text):
    assert records(text) == text.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "top", "body"),
    [
        ("--header", "#chrom\tstart\tend\n", "chr1\t10\t20\nchr1\t30\t40\n"),
        ("--header", "# a note\n#name\tcity\n", "ann\tRome\nbob\tOslo\n"),
        ("--header", "# x y\n", "1 2\n3 4\n"),
        ("--header", "id\n", "r1\tx\ty\nr2\tx\ty\n"),
        ("--header", "a\tb\n", "ann\tx\ty\tz\nbob\tu\tv\tw\n"),
        ("--header", "# made by a tool\nname\tcity\n", "ann\tRome\nbob\tOslo\n"),
        ("--header", "# made today\nyear\t2019\t2020\n", "a\t1\t2\nb\t3\t4\n"),
        ("--header", "Results of run 7\nname\tcity\n", "ann\tRome\nbob\tOslo\n"),
        ("", "#chrom\tstart\tend\n", "chr1\t10\t20\nchr1\t30\t40\n"),
        ("", "# the ids to do\n", "alpha\nbeta\n"),
        ("", "Run 7\n\nname\tscore\n", "ann\t1\nbob\t2\n"),
    ],
)
def test_what_stands_above_the_records_is_set_aside(flags, top, body):
    assert records(top + body, flags) == body.splitlines()


def test_split_quotes_what_it_sets_aside():
    write("in.tsv", "# one\n# two\nThe title\nname\tscore\na\t1\n")
    said = cli("split in.tsv")
    assert all(f"'{line}'" in said for line in ("# one", "# two", "The title", "name, score"))


@pytest.mark.parametrize("text", ["\na\n\n\nb\n\n", "\n\n\n"])
def test_blank_lines_can_be_records(text):
    assert records(text, "--keep-blank-lines") == text.splitlines()
    cli("run --restart -o out -- cat")
    assert read("out") == text
    assert "exited 0 but wrote" in cli("run --restart --retries 0 -- sed /^$/d", status=1)


@pytest.mark.parametrize("length", [4, 30_000])
def test_mates_stay_in_one_shard(length):
    write(
        "in.fq",
        "".join(
            f"@r{n // 2}/{n % 2 + 1} x\n{'A' * length}\n+\n{'@' * length}\n" for n in range(30)
        ),
    )
    cli("run -i in.fq --shards 7 -o out --expect nonempty -- wc -l")
    assert len(lines("out")) > 3 and all(int(count) % 8 == 0 for count in lines("out"))


@pytest.mark.parametrize(
    ("top", "flags", "is_thin"),
    [
        ("alice\tabsent", "", True),
        ("alice\tabsent", "--header", False),
        ("name\tabsences", "", False),
        ("pupil\tdays_absent", "", False),
    ],
)
def test_a_header_on_thin_evidence_is_warned_of(top, flags, is_thin):
    write("in.tsv", f"{top}\nbob\t3\ncarol\t4\n")
    assert ("--no-header" in cli(f"split in.tsv {flags}")) == is_thin


@pytest.mark.parametrize("top", [",0,1", "0,1,2", "gene,6,12"])
def test_whole_numbers_above_decimals_may_be_a_header(top):
    first = "G{}" if "gene" in top else "{}.5"
    text = top + "\n" + "".join(f"{first.format(n)},{n}.25,{n}.75\n" for n in range(5))
    write("in.csv", text), write("in.tsv", text.replace(",", "\t"))
    assert "Cannot tell" in cli("split in.csv", status=2)
    assert "use --header" in cli("split in.tsv")


def test_a_row_of_zeros_above_decimals_is_a_record():
    write("in.csv", "0,0\n" + "0.5,1.5\n" * 5)
    assert "warning" not in cli("split in.csv")


def test_a_word_beside_rising_whole_numbers_does_not_make_a_header():
    write("in.csv", "control,1,2\n" + "".join(f"{n},{n}.25,{n}.75\n" for n in range(5)))
    assert "Cannot tell" in cli("split in.csv", status=2)
