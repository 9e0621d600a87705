"""deepsignal checkpoints straight on fast5 files."""

import gzip
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import JOB, ROOT, SHARED, cli, job_status, lines, needs_shared, write
from numpy.testing import assert_allclose
from test_deepsignal import EXPECTED, NAME, assert_same_calls, make

import gpushard
from gpushard.job.worker_spec import WorkerSpec
from gpushard.models.deepsignal import fast5, rows, settings
from gpushard.models.deepsignal.extraction import extract

NANOPORE = SHARED / "data/nanopore"
OTHER = {"motifs": "GATC,CAWG", "mod_loc": 1, "normalize_method": "zscore"}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make(ROOT / "tests/checkpoint.py", tmp_path_factory.mktemp("model") / NAME)


def extracted(paths, shape, **flags):
    chosen = settings.of(WorkerSpec(".", model="m", **flags), rows.Shape(*shape))
    found = [columns for path in paths if (columns := extract(path, chosen).columns)]
    return {name: np.concatenate([one[name] for one in found]) for name in found[0]}


def simulated_read(path, bases="ACGT" * 10, lengths=5, group="RawGenomeCorrected_000", signal=None):
    lengths = np.broadcast_to(lengths, len(bases))
    events = np.zeros(len(bases), [("start", "u4"), ("length", "u4"), ("base", "S1")])
    events["start"], events["length"] = np.cumsum(lengths) - lengths, lengths
    events["base"] = list(bases)
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["Raw/Reads/Read_1/Signal"] = (
            np.arange(lengths.sum() + 3, dtype="i2") if signal is None else signal
        )
        file["Raw/Reads/Read_1"].attrs["read_id"] = Path(path).stem.encode()
        channel = file.create_group("UniqueGlobalKey/channel_id")
        channel.attrs.update({"offset": 4, "range": 1400, "digitisation": 8192})
        aligned = file.create_group(f"Analyses/{group}/BaseCalled_template")
        aligned.create_dataset("Events", data=events).attrs["read_start_rel_to_raw"] = 3
        place = {"mapped_chrom": "chr1", "mapped_strand": "-", "mapped_start": 100}
        aligned.create_group("Alignment").attrs.update(place)
    return Path(path)


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape", "flags"),
    [("features.tsv.gz", (17, 360), {}), ("features_13x120.tsv.gz", (13, 120), OTHER)],
)
def test_extraction_equals_deepsignals(name, shape, flags):
    table = gzip.decompress((EXPECTED / name).read_bytes()).splitlines()
    theirs = rows.parse(table, rows.Shape(*shape), str, allow_nan=False)
    ours = extracted(NANOPORE.glob("reads/*"), shape, **flags)
    our_order, their_order = np.argsort(ours["site"]), np.argsort(theirs["site"])
    for column in ("site", "kmer", "bases"):
        assert ours[column][our_order].tolist() == theirs[column][their_order].tolist()
    for column in ("events", "signals"):
        assert_allclose(ours[column][our_order], theirs[column][their_order], atol=2e-6, rtol=0)


@needs_shared
def test_real_reads_give_deepsignals_calls_and_the_unusable_one_is_reported():
    make(SHARED / "deepsignal/make_checkpoint.py", "model/ckpt")
    cli("split", NANOPORE / "reads")
    said = cli("run --cpu 2 --model model -o calls.tsv")
    assert "1 read unusable: Tombo could not re-squiggle it" in said
    assert "ch177_read479" in lines(JOB / "unusable-reads.tsv")[0]
    assert "1 read unusable" in job_status()["notes"][0]
    for name, source in (("ours", "calls.tsv"), ("theirs", EXPECTED / "calls.tsv")):
        write(name, "\n".join(sorted(lines(source))))
    assert_same_calls("ours", "theirs")


@needs_shared
def test_with_a_reference_the_sites_are_the_published_ones():
    write(
        "ref.fa.gz", gzip.compress(b">NC_000913.3 E. coli\r\n" + b"ACGT\r\n" * (4_641_652 // 4), 1)
    )
    ours = extracted(NANOPORE.glob("reads/ecoli*"), (17, 360), reference="ref.fa.gz")
    found = {
        (*site.split(b"\t"), kmer) for site, kmer in zip(ours["site"], ours["kmer"], strict=True)
    }
    with gzip.open(NANOPORE / "published/calls.tsv.gz") as file:
        published = {(*cells[:6], cells[9]) for cells in map(bytes.split, file)}
    reads = {site[4] for site in found}
    assert len(reads) == 3 and found == {site for site in published if site[4] in reads}


@needs_shared
def test_a_vbz_signal_needs_no_set_up():
    shutil.copyfile(NANOPORE / "other-fast5/vbz_single_read.fast5", "vbz.fast5")
    with h5py.File("vbz.fast5", "a") as file, h5py.File(simulated_read("plain.fast5")) as plain:
        plain.copy("Analyses", file)
    assert (
        fast5.load(Path("vbz.fast5"), "RawGenomeCorrected_000", "BaseCalled_template").raw.std() > 1
    )


@needs_shared
def test_a_job_with_no_usable_read_fails_early_with_the_causes(model):
    simulated_read("mine/a.fast5", group="RawGenomeCorrected_001")
    said = cli("run -i mine --model", model, "-i", NANOPORE / "other-fast5", status=2)
    for cause in ("not re-squiggled", "multi-read", "but RawGenomeCorrected_001"):
        assert said.count(cause) == 1


def test_simulated_reads_with_deepsignals_spellings_and_extracting_processes(model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    for number in range(12):
        simulated_read(f"reads/{number}.fast5", group="Mine")
    simulated_read("reads/flat.fast5", group="Mine", signal=np.zeros(999, "i2"))
    simulated_read("reads/no-site.fast5", "A" * 40, group="Mine")
    write("reads/notes.txt", "no read"), write("ref.fa", ">chr2\nACGT\n")
    flags = (
        "--corrected_group Mine --mod_loc 1 --reference_path ref.fa --kmer_len 13 --batch-size 16"
    )
    said = cli(f"run -i reads --shards 2 -o calls.tsv {flags} --model", model)
    assert [line.split("\t")[4] for line in lines("calls.tsv")] == [str(n // 7) for n in range(84)]
    assert "no deviation" in said and "not a fast5 file" in said and "13 reads called, but" in said
    assert "--precision was None" in cli("run --precision bfloat16", status=2)
    cli("run --precision bfloat16 --restart -o half.tsv")
    full, half = (np.loadtxt(name, usecols=6) for name in ("calls.tsv", "half.tsv"))
    assert 0 < np.abs(full - half).max() < 0.05


def test_a_base_with_more_samples_than_the_window_is_thinned_evenly():
    read = simulated_read("a.fast5", "AACGA", [2, 2, 40, 2, 2])
    (signals,) = extracted([read], (3, 10))["signals"]
    (all_of_it,) = extracted([read], (1, 41))["signals"]
    assert signals.tolist() == all_of_it[:40:4].tolist()


def test_overlapping_motifs_give_each_site_once_and_positions_narrow_them():
    read = simulated_read("a.fast5", "TCCCGT")
    found = extracted([read], (3, 10), motifs="cn,CC")
    assert [site.split()[1] for site in found["site"]] == [b"104", b"103", b"102"]
    write("sites.tsv", "\ufeffchrom\tpos\tstrand\r\nchr1\t103\t-\r\n\r\nchr1\t104\t+\r\n".encode())
    assert extracted([read], (3, 10), motifs="C", positions="sites.tsv")["kmer"].tolist() == [
        b"CCC"
    ]
    write("sites.tsv", "chr1\t103\t-\nchr1\t104\n")
    with pytest.raises(gpushard.Error, match="line 2"):
        extracted([read], (3, 10), positions="sites.tsv")
