"""From fast5 files to deepsignal's features."""

import gzip
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.deepsignal import EXPECTED
from support.fast5 import simulated_read
from support.helpers import write
from support.places import NANOPORE

import gpushard
from gpushard.job.worker_spec import WorkerSpec
from gpushard.models.deepsignal import fast5, rows, settings
from gpushard.models.deepsignal.extraction import extract
from gpushard.models.deepsignal.options import ReadOptions

OTHER = {"motifs": "GATC,CAWG", "mod_loc": 1, "normalize_method": "zscore"}


def extracted(paths, shape, **flags):
    chosen = settings.build_settings(WorkerSpec(".", (ReadOptions(**flags),)), rows.Shape(*shape))
    found = [columns for path in paths if (columns := extract(path, chosen).columns)]
    return {name: np.concatenate([one[name] for one in found]) for name in found[0]}


@pytest.mark.public_data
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


@pytest.mark.public_data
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


@pytest.mark.public_data
def test_a_vbz_signal_needs_no_set_up():
    shutil.copyfile(NANOPORE / "other-fast5/vbz_single_read.fast5", "vbz.fast5")
    with h5py.File("vbz.fast5", "a") as file, h5py.File(simulated_read("plain.fast5")) as plain:
        plain.copy("Analyses", file)
    assert (
        fast5.load(Path("vbz.fast5"), "RawGenomeCorrected_000", "BaseCalled_template").raw.std() > 1
    )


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
