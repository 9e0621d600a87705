"""Job folders that a release wrote must resume and merge. Never make these fixtures anew."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet
import pysam
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.deepsignal_training import saved_weights
from support.helpers import JOB, call, cli, read, tree, write
from support.places import DATA
from support.training import weights

import gpushard


def thaw(name, version=1):
    """Copy a frozen job and its input into the current folder."""
    shutil.copytree(DATA / f"frozen-{version}" / name, ".", dirs_exist_ok=True)
    for path, modified in json.loads(read("times.json")).items():
        os.utime(path, ns=(modified, modified))  # git does not keep times


def resume(flags):
    """Finish the job, and see that the three finished shards were not computed again."""
    finished = {path: path.stat().st_ino for path in JOB.glob("results/1/*")}
    assert gpushard.status()["shards"]["done"] == 3
    assert "Resuming: 3 of 6" in cli(f"run {flags}")
    assert {path: path.stat().st_ino for path in finished} == finished
    assert len(list(JOB.glob("results/*/*"))) == len(finished) + 2 * 3


def test_text():
    thaw("text")
    shards = gpushard.status()["shards"]
    assert shards == {"total": 6, "done": 3, "running": 0, "failed": 1, "waiting": 2}
    resume("-o out.tsv")
    assert read("out.tsv") == read("scores.tsv").upper()


def test_gzip():
    thaw("gzip")
    resume("-i in.csv.gz --group-by name -o out.csv.gz")
    with gzip.open("out.csv.gz") as ours, gzip.open("in.csv.gz") as original:
        assert ours.read() == original.read().upper()


def test_arrays():
    thaw("arrays")
    resume("-o out.h5")
    with h5py.File("out.h5") as file:
        assert_array_equal(file["x"], np.arange(24).reshape(12, 2))
        assert file["id"][:].tolist() == list(range(12)) and file["x"].attrs["unit"] == "pA"


def test_tiles():
    thaw("tiles")
    resume("-o out.npy --python worker.py:double")
    assert_array_equal(np.load("out.npy"), 2 * np.load("in.npy"))


def test_a_folder():
    thaw("folder")
    resume("-i in -o out")
    found = {path.name: read(path) for path in Path("out").iterdir()}
    assert found == {f"{n}.txt": f"file {n}\n" for n in (1, 2, 3, 10, 11, 12)}


def test_parquet():
    thaw("parquet", 2)
    resume("-o out.parquet --python worker.py:double --columns x --keep-columns id,run")
    rows = [{"id": 2**60 + n, "run": "ab"[n // 6], "twice": [n, n][: n % 3]} for n in range(12)]
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == rows


def test_cells_and_blank_lines():
    thaw("cells", 2)
    resume("-o out.parquet --python worker.py:measure")
    found = pyarrow.parquet.read_table("out.parquet").to_pydict()
    lines = read("in.txt").splitlines()
    assert found["output_0"] == [f"{line}\n" for line in lines]
    assert found["output_1"] == [len(line) or None for line in lines]


def test_bam():
    thaw("bam", 2)
    resume("-o out.bam")
    with pysam.AlignmentFile("out.bam") as ours, pysam.AlignmentFile("in.bam") as original:
        assert [one.to_string() for one in ours] == [one.to_string() for one in original]
        assert ours.header["HD"]["SO"] == "coordinate"


def test_a_watched_file_is_still_watched():
    thaw("watched", 2)
    reference = read("reference.txt")
    write("reference.txt", "another\n")
    assert "reference.txt differs" in cli("run -- sed -f reference.txt", status=2)
    write("reference.txt", reference)
    resume("-o out.vcf -- sed -f reference.txt")
    assert read("out.vcf") == read("in.vcf").replace("DP=1", "DP=2")


def test_a_span():
    thaw("spans", 3)
    resume("-o out.txt -- tr a-z A-Z")
    assert read("out.txt") == read("in.txt").upper()


def test_a_skipped_record():
    thaw("skipped", 3)
    resume("-o out.tsv --skip-bad 1 --python worker.py:inverse")
    expected = [f"{n}\t{12 // (n - 2)}" for n in range(12) if n != 2]
    assert read("out.tsv").splitlines() == expected
    assert "line 3" in read(JOB / "skipped.tsv")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Python 3.11 saved the function")
def test_a_function():
    thaw("function", 3)
    resume("-o out.txt --python function-73931286a9f02dfe8a79f2ddfee81410:<lambda>")
    assert read("out.txt").split() == [str(3 * n) for n in range(10, 22)]


@pytest.mark.tensorflow
def test_a_model():
    thaw("model")
    shutil.copy(DATA / "keras_1.13.h5", "model.h5")
    resume("-o out.h5 --model model.h5 --columns events --keep-columns id")
    with h5py.File("out.h5") as file:
        assert file["id"][:].tolist() == list(range(12))
        expected = np.load(DATA / "keras_1.13_predictions.npz")["call"][:12]
        assert_allclose(file["call"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("digest", "flags"),
    [
        (
            "2df0184bd6770aea1fdc213da9ad1ada",
            "--model=m --track=tracked.txt --signature=s --columns=1-2,x --keep-columns=id "
            "--precision=float16 --corrected-group=G --basecall-subgroup=S --motifs=CG,GC "
            "--mod-loc=0 --normalize-method=zscore --reference=ref.fa --positions=sites.tsv "
            "--kmer-len=13 --cent-signals-len=100 --expect=any --allow-nan --unsafe-model "
            "--batch-size=7",
        ),
        ("93499f0687d0e4b2c3a2c448491e1384", "--output-suffix=.x --output-header=0 -- cat"),
        ("429af51f9307445f3e92eac0e325043a", "--python=w:f"),
        ("6373fc118c59a6ee5e804c3fb6d8e11b", "--python=w.py:f --output-header=0 --unsafe-model"),
    ],
    ids=["model", "command", "module", "file"],
)
def test_a_saved_slurm_script_still_names_the_same_worker(digest, flags):
    """Each digest is that of a worker's identity, as d1405e0 put it into its scripts."""
    write("m.index", bytes.fromhex("57fb808b247547db")), write("m.data-00000-of-00001", "weights\n")
    for name in ("ref.fa", "sites.tsv", "tracked.txt", "in.txt"):
        write(name, f"{name}\n")
    write("w.py", "f = list.copy\n")
    script = call(f"submit --dry-run --tasks 2 -i in.txt --retries=2 {flags}").stdout
    assert f"export GPUSHARD_SUBMITTED_WORKER={digest}\n" in script
    assert set(flags.split()) <= set(script.split())


def test_samples_in_a_later_edition():
    thaw("samples", 4)
    finished = {path: path.stat().st_ino for path in JOB.glob("samples/**/results/1/*")}
    said = cli("run --each -i in --shards 3 -o {name}.txt --rerun-changed -- tr a-z A-Z")
    assert "Resuming: 3 of 6" in said
    assert {path: path.stat().st_ino for path in finished} == finished
    assert [read(f"{name}.txt") for name in "ab"] == [read(f"in/{n}.txt").upper() for n in "ab"]


def test_pairs():
    thaw("pairs", 4)
    resume("-o out.txt -- paste {input} {input2}")
    assert read("out.txt") == "".join(f"{n}\t{n + 99}\n" for n in range(1, 13))


def test_several_records_in_a_result():
    thaw("records", 4)
    resume("-o out.txt -- seq {record}")
    assert read("out.txt").split() == [str(at + 1) for n in range(1, 13) for at in range(n)]


def test_named_axes_and_normalisation():
    thaw("axes", 4)
    resume("-o out.npy -- cat")
    image, space = np.load("in.npy"), {"axis": (1, 2, 3), "keepdims": True}
    assert_allclose(
        np.load("out.npy"), (image - image.mean(**space)) / image.std(**space), atol=1e-6
    )


@pytest.mark.tensorflow
def test_a_training(inline_trainer):
    thaw("training", 4)
    train = "train -i in.csv --model model.keras --targets y --batch-size 4 --epochs 4"
    assert "Resuming from step 6" in cli(f"{train} -o out.keras")
    cli(f"{train} --job again -o again.keras")
    assert_allclose(weights("out.keras"), weights("again.keras"), atol=1e-5)


@pytest.mark.tensorflow
def test_a_deepsignal_training(inline_trainer):
    """Each array in the checkpoint is a different constant, so a mix-up changes a mean."""
    thaw("deepsignal", 5)
    flags = "-i rows.tsv --validation other.tsv --balance --batch-size 8 --steps 2"
    assert "Resuming from step 2" in cli(f"train --deepsignal {flags} -o model")
    found = saved_weights("model")
    with np.load("means.npz") as frozen:
        assert set(found) == set(frozen["names"])
        means = [found[name].mean(dtype="f8") for name in frozen["names"]]
        assert_allclose(means, frozen["means"], atol=1e-6)


def test_cells_and_later_results_have_one_form():
    thaw("values", 4)
    resume("-o out.parquet --python worker.py:pair")
    found = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert found == {"output_0": list(range(12)), "output_1": [n / 2 for n in range(12)]}


def test_arrow_results_from_parts_that_differ():
    thaw("arrow", 5)
    resume("-o out.jsonl --python worker.py:spans --explode --keep-columns id")
    rows = [{"id": n, "span": [at, "x"]} for n in range(12) for at in range(n % 3)]
    assert list(map(json.loads, read("out.jsonl").splitlines())) == rows


def test_tuples_and_an_empty_sample():
    thaw("empty", 5)
    assert "Resuming: 3 of 4" in cli("run -o {name}.csv --python worker.py:pair")
    assert (read("a.csv"), read("b.csv")) == ("", "1,x\n2,x\n3,x\n")


def test_a_chosen_series_and_channels_with_a_watched_file():
    thaw("selection", 5)
    flags = "-o out.npy --python worker.py:scaled --param factor=factor.txt"
    write("factor.txt", "3\n")
    assert "factor.txt differs" in cli(f"run {flags}", status=2)
    write("factor.txt", "2\n")
    resume(flags)
    assert_array_equal(np.load("out.npy"), 2 * np.arange(72).reshape(6, 4, 3)[..., [2, 0]])


def test_prepared_records():
    thaw("prepared", 5)
    assert gpushard.status()["devices"][0]["preparing_seconds"] > 0
    resume("-o out.txt --prepare worker.py:letters --python worker.py:count --batch-budget 8")
    assert read("out.txt").split() == [str(len(line)) for line in read("in.txt").split()]


def test_tars_with_a_file_for_each_sample():
    thaw("tars", 5)
    resume("-o out --files --python worker.py:upper")
    assert tree("out") == {f"a/{n}.up": b"CAT %d" % n for n in range(6)}


def test_a_sheet_of_folders_that_are_grouped_by_stem():
    thaw("sheet", 5)
    worker = "--python worker.py:repeat --param times={sheet.times}"
    assert "Resuming: 3 of 6" in cli(f"run -o {{name}}.txt {worker}")
    assert (read("x.txt"), read("y.txt")) == ("a00\na11\na22\n", "b00b00\nb11b11\nb22b22\n")


@pytest.mark.slow
def test_an_arrow_stream_by_url(bucket):
    thaw("remote", 5)
    bucket.client.put_file("in.arrows", "ready/frozen/in.arrows")
    resume("-o out.csv --python worker.py:double")
    assert read("out.csv").split() == ["twice", *(str(2 * n) for n in range(12))]


def test_a_limited_job_with_its_history():
    thaw("limit", 5)
    resume("-o out.txt -- tr a-z A-Z")
    assert read("out.first-6.txt") == "".join(f"ROW {n}\n" for n in range(6))
    assert [run["is_current"] for run in gpushard.status()["provenance"]] == [True, True]
