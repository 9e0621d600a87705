"""Compressed and piped text, tables, and sequences."""

import csv
import gzip
import io
import lzma
import random
import sys
from pathlib import Path

import pytest
from support.helpers import JOB, cli, lines, read, rows, sh, write
from support.places import PUBLIC

import gpushard
from gpushard.formats import bgzf

TABLES = sorted((PUBLIC / "tables").glob("*"))


def records(name, **flags):
    """What a Python worker is given, with the shards' count."""
    write("show.py", "def f(batch):\n    return [ascii(record) for record in batch]\n")
    gpushard.run(python="show.py:f", input=name, output="shown.txt", job="showing", **flags)
    return lines("shown.txt")


def plain(path):
    data = Path(path).read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


@pytest.mark.public_data
@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.name)
def test_real_tables_pass_through_unchanged(path):
    if not plain(path):
        assert "is empty" in cli("split", path, status=2)
        return
    for shards in (1, 2, 9):
        header = True if path.suffix == ".csv" else None
        flags = {"job": f"job{shards}", "output": f"out{shards}", "shards": shards}
        gpushard.run(["cat"], input=path, header=header, **flags)
        assert plain(f"out{shards}") == plain(path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_gzip_in_and_out(seed):
    rng = random.Random(seed)
    count = rng.choice([3, 30_000])
    text = "".join(f"{n // 7}\t{rng.randbytes(40).hex()}\n" for n in range(count)).encode()
    middle = rng.randrange(len(text))
    members = gzip.compress(text[:middle], 1) + gzip.compress(text[middle:], 1)
    write("no-suffix", b"".join(bgzf.compressed([text])) if seed % 2 else members)
    assert gpushard.split("no-suffix", shards=3) == 3
    assert sum(path.stat().st_size for path in JOB.glob("prepared/*/*")) < len(text) * 0.7 + 200
    gpushard.run(rng.choice([["cat"], ["gzip", "-1"]]), output="out.tsv.gz")
    assert plain("out.tsv.gz") == text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: gzip.compress(text)[:-30], "cut off"),
        (lambda text: b"".join(bgzf.compressed([text]))[:-28], "cut off"),
        (lambda text: gzip.compress(text)[:-8] + bytes(8), "damaged gzip"),
        (lambda text: gzip.compress(text.decode().encode("utf-16")), "UTF-16"),
        (lzma.compress, "xzcat"),
    ],
)
def test_unusable_compressed_input_leaves_no_plan(spoil, message):
    write("in.gz", spoil(rows(1000).encode()))
    assert message in cli("split in.gz", status=2)
    assert not list(JOB.glob("prepared/*")) and not (JOB / "plan.json").exists()


def test_a_damaged_copy_is_noticed():
    write("in.gz", gzip.compress(rows(1000).encode()))
    cli("split in.gz")
    (copy,) = JOB.glob("prepared/*/0.gz")
    write(copy, copy.read_bytes()[:-20] + bytes(20))
    assert "is damaged" in cli("run -- cat", status=2)


@pytest.mark.slow
def test_a_pipe_is_kept_for_resuming_and_compared_when_repeated():
    data, _ = rows(), rows(41, "other.txt")
    write("in.gz", gzip.compress(data.encode()))
    with open("in.gz") as piped:
        cli("split - --shards 4", stdin=piped)
    with open("other.txt") as piped:
        assert "piped data differ" in cli("run -i - -- cat", status=2, stdin=piped)
    with open("in.txt") as piped:
        cli("split - --shards 4", stdin=piped)
    cli("run -o out.txt -- cp {input} {output}")
    assert read("out.txt") == data


def test_several_inputs_form_one_dataset_with_one_header():
    write("b.csv", "\ufeffid,x\r\nb,1".encode())
    write("a.csv.gz", gzip.compress(b"# note\nid,x\n" + b"a,2\n" * 5))
    cli("run -i b.csv -i a.csv.gz -o out.csv -- cat")
    assert lines("out.csv") == ["\ufeff# note", "id,x", "b,1", *["a,2"] * 5]
    write("c.csv", "id,y\nc,3\n")
    assert "headers differ" in cli("split b.csv c.csv --job other", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_csv_is_cut_between_records(seed):
    rng = random.Random(seed)
    cells = ["a", "b,c;d", 'say "x"', "two\nlines", '"\n"', ""]
    table = [[rng.choice(cells), f"k{n // 3}", str(n)] for n in range(40)]
    text, delimiter = io.StringIO(), rng.choice(",;")
    csv.writer(text, delimiter=delimiter).writerows([["note", "key", "n"], *table])
    write("in.csv", text.getvalue().encode())
    script = "import csv, sys; rows = list(csv.reader(sys.stdin, delimiter=sys.argv[1]))[1:]\n"
    script += "for row in rows: print(row[2], len(rows) % 3 == 0 or rows[-1][2] == '39')"
    flags = {"shards": rng.choice([2, 5]), "group_by": "key", "output_header": 0}
    gpushard.run(
        [sys.executable, "-S", "-c", script, delimiter], input="in.csv", output="out.txt", **flags
    )
    assert lines("out.txt") == [f"{n} True" for n in range(40)]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffid;x\r\na;1\r\nb;2",
        "# made by a tool\n#\nid;x\n\na;1\n\n\nb;2\n\n",
        "Results of run 7\n\nid;x\na;1\nb;2\n",
        "Results of run 7;\n;\nid;x\na;1\nb;2\n",
    ],
)
def test_an_ordinary_table_gives_the_records_of_a_clean_one(saved):
    assert records(write("in.csv", saved.encode())) == ["'a;1'", "'b;2'"]


def test_json_lines_have_no_header_and_no_quoted_cells():
    objects = ['{"a": "x\\",", "n": "y"}', '{"a": 1, "n": 2}', '{"a": 3, "n": 4}']
    assert records(write("in.jsonl", "\n".join(objects))) == list(map(ascii, objects))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_sequences_are_cut_between_records(seed):
    rng = random.Random(seed)
    wanted = []
    for number in range(30):
        length = rng.choice([1, 50, 20_000])
        bases = "".join(rng.choices("ACGT", k=length))
        if seed % 2:
            wanted.append(f"@r{number}\n{bases}\n+\n{''.join(rng.choices('@+>I', k=length))}")
        else:
            wrapped = (bases[at : at + 60] for at in range(0, length, 60))
            wanted.append("\n".join([f">r{number} a > b", *wrapped]))
    text = rng.choice(["\n", "\n\n"]).join(wanted) + rng.choice(["", "\n"])
    data = text.replace("\n", rng.choice(["\n", "\r\n"])).encode()
    write("reads", gzip.compress(data) if seed % 3 == 0 else data)
    assert records("reads", shards=rng.choice([3, 200])) == list(map(ascii, wanted))
    gpushard.run(["cat"], input="reads", output="out", shards=4)
    assert plain("out") == data


def test_a_command_may_turn_sequences_into_a_table():
    write("in.fa", ">a\nAC\nGT\n>b\nA\n>c\nC\n")
    cli("run -i in.fa --shards 2 -o out.txt", *sh("sed -n 's/^>//p'"))
    assert lines("out.txt") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [("@c\nACGT\n+\nII", "cut off"), ("@c\nAC\nGT\n+\nII\nII\n", "unwrapped")],
)
def test_broken_fastq_is_located(ending, message):
    write("in.fq", "@a\nAC\n+\nII\n" * 2 + ending)
    said = cli("run -i in.fq --shards 1 -- cat", status=2)
    assert "in.fq, line 9" in said and message in said


def test_a_json_document_is_not_taken_for_json_lines():
    write("in.json", '[\n  {"a": 1},\n  {"a": 2}\n]\n')
    assert "Convert it to JSON Lines" in cli("split in.json", status=2)


@pytest.mark.parametrize(
    "saved", ["a,b\nr1,1,2\nr2,3,4\n", "a,b\nr1,x,y\nr2,x,y\n", "a\nr1,x\nr2,y\n"]
)
def test_a_short_header_does_not_cost_the_first_record(saved):
    assert records(write("in.csv", saved), header=True) == list(map(ascii, saved.split()[1:]))


def test_plain_lines_may_begin_with_a_hash():
    assert records(write("in.txt", "#one\ntwo\n"), format="lines") == ["'#one'", "'two'"]


def test_comments_that_a_filter_adds_to_are_written_once():
    write("a.vcf", "##v\n#CHROM\tmine\n" + "1\tx\n" * 6), write("b.vcf", "#CHROM\tyours\n1\tx\n")
    cli("run -i a.vcf --shards 3 --expect any -o out.vcf -- sed 1a##added")
    assert lines("out.vcf") == ["##v", "##added", "#CHROM\tmine", *["1\tx"] * 6]
    assert "headers differ" in cli("split a.vcf b.vcf --job other", status=2)


def test_a_header_that_went_unseen_is_warned_of():
    write("in.tsv", "id\tsequence\n" + "a\tACGT\n" * 11)
    assert "--header" in cli("run -i in.tsv --shards 3 -o out.tsv -- sed 1cid,score")
