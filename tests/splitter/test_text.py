import random
from itertools import pairwise
from pathlib import Path

import pytest
from support.helpers import JOB, cli, read, rows, write

import gpushard
from gpushard.base.flags import parse_size
from gpushard.formats import text as framing
from gpushard.job import plan
from gpushard.job.paths import Job
from gpushard.splitter.text import cuts


def pieces(name):
    data = Path(name).read_bytes()
    return [data[shard.start : shard.stop] for shard in plan.load(Job.at(JOB)).shards]


def random_text(rng):
    end = rng.choice([b"\n", b"\r\n"])
    lengths = [rng.choice([0, 1, 5, 80, 80, 80]) for _ in range(rng.choice([0, 3, 60]))]
    lengths += rng.choice([[], [], [3_000_000]])
    rng.shuffle(lengths)
    alphabet = bytes(b'ab \t,"\xe9z'[number % 8] for number in range(256))
    body = [b"first", *(rng.randbytes(length).translate(alphabet) for length in lengths)]
    return end.join(body) + rng.choice([end, end, b""])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_cat_gives_back_the_input_for_any_shard_count(seed):
    rng = random.Random(seed)
    data = write("in.txt", random_text(rng)).read_bytes()
    gpushard.split("in.txt", shards=rng.choice([1, 2, 7, 30, 5000]))
    gpushard.run(rng.choice([["cat"], ["cp", "{input}", "{output}"]]), cpu=2, output="out.txt")
    assert Path("out.txt").read_bytes() == data


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_groups_are_never_cut(seed):
    rng = random.Random(seed)
    keys = [f"read{n}" for n in range(30) for _ in range(rng.choice([1, 2, 400]))]
    data = write("in.tsv", "".join(f"{at}\t{key}\r\n" for at, key in enumerate(keys))).read_bytes()
    gpushard.split("in.tsv", shards=rng.choice([2, 9, 100]), group_by=2)
    found = pieces("in.tsv")
    assert len(found) > 1
    assert b"".join(found) == data
    assert all(one.split()[-1] != other.split()[1] for one, other in pairwise(found))


def test_a_large_file_is_not_read_through():
    def bytes_read():
        return int(read("/proc/self/io").split()[1])

    gpushard.split(write("warm.txt", "imports\n"), job="warm")
    write("in.tsv", (b"1\t" + b"x" * 3000 + b"\n") * 30_000)
    before = bytes_read()
    assert gpushard.split("in.tsv", shards=20) == 20
    assert bytes_read() - before < 15e6


def test_shard_sizes():
    assert [parse_size("--shard-size", size) for size in ("512MB", "2MiB", "1.5k", 7)] == [
        512e6,
        2 << 20,
        1500,
        7,
    ]
    rows(1000)
    assert gpushard.split("in.txt", shard_size="900B") == 10
    assert gpushard.split("in.txt", job="default") == 16


def test_repeating_a_split_changes_nothing_and_another_is_refused():
    rows(), rows(name="other.txt")
    cli("split in.txt --shards 4")
    before = read(JOB / "plan.json")
    cli("split in.txt --shards 4")
    assert "--job" in cli("split in.txt --shards 5", status=2)
    assert "--job" in cli("split other.txt --shards 4", status=2)
    assert "--job" in cli("run --shards 5 -- cat", status=2)
    assert read(JOB / "plan.json") == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (b"\n \r\n", "empty"),
        (b"\x7fELF\x02\x01\x01\0\0\0\x03", "binary"),
        ("a\tb\n1\t2\n".encode("utf-16"), "UTF-16"),
        (b"a\tb\r1\t2\r", "CR alone"),
    ],
)
def test_unusable_input(content, message):
    if content is not None:
        write("in.tsv", content)
    said = cli("split in.tsv", status=2)
    assert message in said and "in.tsv" in said
    assert not (JOB / "plan.json").exists()


def test_zero_bytes_deep_in_a_file_are_located():
    write("in.txt", b"good\n" * 100_000 + b"b\0d\n" + b"good\n")
    assert "in.txt, line 100,001" in cli("run -i in.txt -o out.txt -- cat", status=2)
    assert not Path("out.txt").exists()


def test_a_line_above_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(framing, "MAX_RECORD", 100_000)
    monkeypatch.setattr(cuts, "MAX_RECORD", 100_000)
    write("in.txt", b"a\n" + b"x" * 1_000_000 + b"\nb\n")
    with pytest.raises(gpushard.Error, match="over the limit"):
        gpushard.split("in.txt")


def test_a_folder_of_the_users_files_is_not_taken_as_the_job():
    rows(), write("mine/notes.txt", "mine")
    assert "not a job folder" in cli("split in.txt --job mine", status=2)
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


TABLE = "name\tscore\n" + "".join(f"n{number}\t{number}.5\n" for number in range(20))


def test_a_header_is_given_to_every_shard_and_written_once():
    write("in.tsv", TABLE)
    assert "the header 'name, score'" in cli("split in.tsv --shards 4")
    cli("run -o out.tsv -- awk", "NR == 1 && !/^name/ { exit 1 } { print }")
    assert read("out.tsv") == TABLE


def test_a_command_that_drops_the_header_is_told_of_the_flag():
    write("in.tsv", TABLE)
    assert "--output-header 0" in cli("run -i in.tsv -- tail -n +2", status=1)
    cli("run --output-header 0 -o out.tsv")
    assert read("out.tsv") == TABLE.partition("\n")[2]


def test_headers_that_differ_name_the_shard():
    rows()
    cli("run -i in.txt --output-header 1 -- sh -c", "echo head{shard}; cat")
    assert "header of shard 1" in cli("merge -o out.txt", status=1)
    assert not Path("out.txt").exists()


def test_an_ambiguous_csv_needs_a_decision():
    write("in.csv", "a,b\nc,d\ne,f\n")
    assert "--header or --no-header" in cli("split in.csv", status=2)
    assert gpushard.split("in.csv", header=False) == 3
    assert gpushard.split("in.csv", header=True, job="other") == 2
