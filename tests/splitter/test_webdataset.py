"""WebDataset tars, and folders with --group-by stem."""

import gzip
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest
from support.helpers import cli, lines, python, sh, tree, write
from support.tars import samples, tar_of, write_samples

from gpushard.formats import webdataset as webdataset_format
from gpushard.splitter.tars import plan

RUN = "run --cpu 1 --format webdataset"


def results(name="out.parquet"):
    return pq.read_table(name).to_pylist()


@pytest.fixture(params=["walking", "seeking"])
def both_ways_of_cutting(request, monkeypatch):
    if request.param == "seeking":
        monkeypatch.setattr(plan, "_MAX_WALKED_LOCAL_BYTES", 0)


@pytest.mark.parametrize("cut", ["--shards 1", "--shards 7", "--shards 900", "--shard-records 4"])
def test_every_sample_arrives_once_and_whole(cut, both_ways_of_cutting):
    written = write_samples("t-2.tar", samples(21)) + write_samples(
        "t-10.tar", samples(9, first=21)
    )
    cli(f"{RUN} -i t-*.tar -o out.parquet {cut}", *python("b"))
    assert results() == written


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_samples_are_those_of_the_real_reader(both_ways_of_cutting):
    import webdataset

    folder = tarfile.TarInfo("a")
    folder.type = tarfile.DIRTYPE
    members = [folder, ("__meta__/x.json", b"{}")]
    for number in range(30):
        stem = f"./a.b/{'long' * 40}{number}"
        members += [(f"{stem}.JPG", b"j%d" % number), (f"{stem}.seg.png", b"")]
    write("in.tar", tar_of(*members))
    cli(f"{RUN} -i in.tar -o out.parquet --shards 9", *python("b"))
    real = webdataset.WebDataset("in.tar", shardshuffle=False)
    assert results() == [{key: each[key] for key in ("__key__", "jpg", "seg.png")} for each in real]


def test_compressed_and_concatenated_tars_in_a_folder():
    first, second = tar_of(("1.txt", b"a"), ("._1.txt", b"junk")), tar_of(("2.txt", b"b"))
    write("in/1.tar.gz", gzip.compress(first + second))
    write("in/2.tar", first + second)
    write("in/2.json", "{}")
    assert "--glob '*.tar'" in cli(f"{RUN} -i in", *python("b"), status=2)
    cli(f"{RUN} -i in --glob *.tar* --shards 2 -o out.txt", *sh("tar -xO; echo; echo"))
    assert lines("out.txt") == ["ab", "", "ab", ""]


def test_a_command_gets_tars_and_is_counted_by_sample():
    write_samples("in.tar", samples(10))
    cli(f"{RUN} -i in.tar --shards 3 -o out.txt", *sh("tar -tf {input} | grep txt"))
    assert lines("out.txt") == [f"cats/{number:04}.txt" for number in range(10)]
    assert "for 1 record" in cli(f"{RUN} -i in.tar --job j --retries 0", *sh("tar -t"), status=1)


def test_keys_are_kept_and_a_bad_sample_is_named():
    write_samples("in.tar", samples(6))
    write("p.py", "def load(sample):\n    return 1 / int(sample['txt'][4:])\n")
    flags = "--prepare p.py:load --keep-columns __key__ --skip-bad 1 --shards 1"
    cli(f"{RUN} -i in.tar -o out.parquet {flags}", *python("{'y': np.array(b)}"))
    assert [row["__key__"] for row in results()] == [f"cats/{n:04}" for n in range(1, 6)]
    assert "in.tar, sample cats/0000" in Path("gpushard-job/skipped.tsv").read_text()


def link():
    header = tarfile.TarInfo("2.jpg")
    header.type, header.linkname = tarfile.SYMTYPE, "/etc/passwd"
    return header


WHOLE = tar_of(("1.jpg", b"a"), ("2.jpg", b"b"), ("3.jpg", b"c"))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (WHOLE[:2048], "cut off"),
        (WHOLE[:1024] + b"x" + WHOLE[1025:], "damaged at byte 1,024"),
        (tar_of(("1.jpg", b"a"), ("1.JPG", b"b")), "twice in one sample"),
        (tar_of(("1.jpg", b"a"), ("2.jpg", b"b"), ("1.txt", b"c")), "different places"),
        (tar_of(("1.jpg", b"a"), link()), "a link"),
        (tar_of(), "is empty"),
        (b"just text\n", "not a tar"),
    ],
    ids=range(7),
)
def test_a_doubtful_tar_is_refused(content, problem):
    write("in.tar", content)
    assert problem in cli(f"{RUN} -i in.tar -o out.parquet", *python("b"), status=2)


IMAGES = [(f"{number}.jpg", b"image") for number in range(40)]
CAPTIONS = [(f"{number}.txt", b"a") for number in range(40)]
PAIRED = [member for pair in zip(IMAGES, CAPTIONS, strict=True) for member in pair]


@pytest.mark.parametrize(
    "members",
    [
        IMAGES + CAPTIONS,
        [*PAIRED, ("3.cls", b"1")],
        PAIRED[:7] + PAIRED[8:] + PAIRED[7:8],
        [*PAIRED[:60], *PAIRED[61:], PAIRED[60]],
    ],
    ids=["by extension", "appended", "a late caption", "a late image"],
)
@pytest.mark.parametrize("is_command", [False, True])
def test_a_sample_whose_files_lie_in_different_shards_is_refused(
    both_ways_of_cutting, members, is_command
):
    write("in.tar", tar_of(*members))
    worker = sh("tar t | cut -d. -f1 | uniq") if is_command else python("[1] * len(b)")
    said = cli(f"{RUN} -i in.tar -o out.txt --shards 8", *worker, status=2)
    assert "in different places" in said
    assert not Path("out.txt").exists()


@pytest.mark.parametrize(("missing", "expected_walks"), [((), 0), ((21, 61), 1)])
def test_a_large_tar_is_walked_only_if_a_sample_lacks_a_file(monkeypatch, missing, expected_walks):
    monkeypatch.setattr(plan, "_MAX_WALKED_LOCAL_BYTES", 0)
    check = Mock(wraps=webdataset_format.check_no_sample_is_scattered)
    monkeypatch.setattr(webdataset_format, "check_no_sample_is_scattered", check)
    members = [*PAIRED[:40], ("20.png", b"another kind of image"), *PAIRED[41:]]
    members = [member for place, member in enumerate(members) if place not in missing]
    write("in.tar", tar_of(*members))
    cli(f"{RUN} -i in.tar -o out.txt --shards 8", *python("[s['__key__'] for s in b]"))
    assert lines("out.txt") == list(map(str, range(40)))
    assert check.call_count == expected_walks


def test_a_tar_within_a_tar_cannot_mislead_the_cuts(monkeypatch):
    monkeypatch.setattr(plan, "_MAX_WALKED_LOCAL_BYTES", 0)
    inner = tar_of(*((f"{number}.jpg", b"x") for number in range(40)))
    write("in.tar", tar_of(("1.tar", inner), ("2.tar", inner)))
    worker = python("[s['__key__'] for s in b]")
    assert "--shard-records" in cli(f"{RUN} -i in.tar -o out.txt --shards 5", *worker, status=2)
    cli(f"{RUN} -i in.tar -o out.txt --shard-records 1 --job j", *worker)
    assert lines("out.txt") == ["1", "2"]


def test_nothing_is_unpacked_to_a_path_that_a_tar_names():
    write("in/in.tar", tar_of(("../../escaped.txt", b"a"), ("/tmp/rooted.txt", b"b")))
    cli(f"{RUN} -i in/in.tar -o out.txt", *python("[s['__key__'] for s in b]"))
    assert lines("out.txt") == ["../../escaped", "/tmp/rooted"]
    said = cli(f"{RUN} -i in/in.tar -o out --files --job j --retries 0", *python("b"), status=1)
    assert "does not name a file inside the output folder" in said
    assert not Path("out").exists() and not list(Path().parent.rglob("escaped*"))


def test_a_trial_of_tars():
    write_samples("in.tar", samples(40))
    cli("trial --cpu 1 --format webdataset -i in.tar", *python("[s['txt'].decode() for s in b]"))


@pytest.fixture
def pairs():
    for name in ("1", "01", "1-a", "sub/1", "2"):
        write(f"in/{name}.jpg", name * 900)
        write(f"in/{name}.txt", f"caption {name}")
    write("in/1.k/3.jpg", "x")
    return ["01", "1", "1.k/3", "1-a", "2", "sub/1"]


@pytest.mark.parametrize("cut", ["--shards 11", "--shard-records 2"])
def test_files_of_one_stem_are_one_record(pairs, cut):
    cli(f"run --cpu 1 -i in --group-by stem -o out.parquet {cut}", *python("b"))
    assert [row["__key__"] for row in results()] == pairs
    assert results()[0] == {"__key__": "01", "jpg": b"01" * 900, "txt": b"caption 01"}
    cli(f"run --cpu 1 -i in --group-by stem -o out --files --job j {cut}", *python("b"))
    assert tree("out") == tree("in")


def test_a_command_and_a_trial_count_stems(pairs):
    flags = "--cpu 1 -i in --group-by stem --expect rows"
    cli(f"run {flags} -o out.txt --shards 11", *sh("ls {input} | grep jpg"))
    assert len(lines("out.txt")) == len(pairs)
    cli(f"trial {flags} --job j", *python("[len(s) for s in b]"))


def test_without_the_flag_a_cut_within_a_stem_is_reported(pairs):
    assert "--group-by stem" in cli("split in --shards 11")
    assert "--group-by stem" not in cli("split in --shards 1 --job j")
    assert "only stem" in cli("split in --group-by name --job k", status=2)
