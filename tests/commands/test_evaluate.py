import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics
from support.helpers import cli, leftovers, write

import gpushard


def write_calls(name, prob_1, truths=None):
    rows = []
    for number, p in enumerate(prob_1):
        row = f"chr1\t{number}\t+\t{number}\t{name}\tt\t{1 - p}\t{p}\t{int(p > 0.5)}\tACG"
        rows.append(row if truths is None else f"{row}\t{truths[number]}")
    return write(name, "\n".join(rows) + "\n")


@pytest.mark.slow
def test_the_figures_for_calls_are_scikit_learns():
    rng = np.random.default_rng(0)
    truths = np.repeat([1, 0], [700, 1300])
    prob_1 = np.round(rng.beta(2 + truths, 3 - truths) * 64) / 64  # Many calls are tied.
    write_calls("pos.tsv", prob_1[:700]), write_calls("neg.tsv", prob_1[700:])
    said = cli("evaluate --positive pos.tsv --negative neg.tsv -o out.tsv --preview out.png")
    table = pd.read_csv("out.tsv", sep="\t")
    assert table.auc[0] == pytest.approx(metrics.roc_auc_score(truths, prob_1), abs=1e-12)
    assert f"AUC {table.auc[0]:.4f}" in said and Image.open("out.png").width > 500
    for row in table[:30].itertuples():
        kept = abs(1 - 2 * prob_1) >= row.cut_off
        truth, called = truths[kept], prob_1[kept] > 0.5
        assert row.share_kept == pytest.approx(kept.mean())
        assert row.accuracy == pytest.approx(metrics.accuracy_score(truth, called))
        assert row.precision == pytest.approx(metrics.precision_score(truth, called))
        assert row.recall == pytest.approx(metrics.recall_score(truth, called))
        counts = [row.true_negatives, row.false_positives, row.false_negatives, row.true_positives]
        assert counts == metrics.confusion_matrix(truth, called).ravel().tolist()
    gpushard.evaluate(write_calls("both.tsv", prob_1, truths), output="labelled.tsv")
    assert Path("labelled.tsv").read_text() == Path("out.tsv").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positive pos.tsv", "Every call is on a site with the true label 1"),
        ("pos.tsv neg.tsv", "pos.tsv has no true labels"),
        ("--positive both.tsv --negative neg.tsv", "both.tsv, row 2: the true label is 0"),
        ("--positive pos.tsv --negative pos.tsv", "twice"),
        ("--positive pos.tsv --bisulfite neg.tsv", "Give either calls"),
    ],
)
def test_calls_without_a_clear_truth_are_refused(flags, message):
    write_calls("pos.tsv", [0.75]), write_calls("neg.tsv", [0.25])
    write_calls("both.tsv", [0.75, 0.25], [1, 0])
    assert message in cli(f"evaluate {flags} -o out.tsv", status=2)
    assert not Path("out.tsv").exists() and not leftovers()


def test_swapped_files_get_a_warning():
    write_calls("pos.tsv", [0.75]), write_calls("neg.tsv", [0.25])
    assert "swapped" in cli("evaluate --positive neg.tsv --negative pos.tsv -o out.tsv")


@pytest.fixture
def sites():
    """Sixty CpGs with both strands. Their calls are in calls.tsv."""
    rng = np.random.default_rng(1)
    sites = pd.DataFrame({"pos": np.arange(120) // 2 * 10 + np.arange(120) % 2})
    sites["strand"] = ["+", "-"] * 60
    sites["percent"] = rng.integers(0, 11, 120) * 10
    sites["coverage"] = rng.integers(1, 13, 120)
    sites["modified"] = rng.binomial(sites.coverage, sites.percent / 100)
    with open("calls.tsv", "w") as file:
        for site in sites.itertuples():
            for read in range(site.coverage):
                label = int(read < site.modified)
                place = f"chr1\t{site.pos}\t{site.strand}\t-1\tr{read}\tt"
                print(place, 1 - label, label, label, "ACG", sep="\t", file=file)
    return sites


def bedmethyl(sites, chrom="chr1", shift=0):
    rows = []
    for site in sites.itertuples():
        span = f"{site.pos + shift}\t{site.pos + shift + 1}"
        rows.append(f"{chrom}\t{span}\t.\t10\t{site.strand}\t{span}\t0,0,0\t10\t{site.percent}\n")
    return "".join(rows)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["deepsignal", "modkit"])
def test_the_correlations_are_scipys(sites, format):
    cli(f"frequency calls.tsv --format {format} -o ours.txt")
    saved = "track name=x\n" + bedmethyl(sites[10:].sample(frac=1, random_state=0))
    write("theirs.bed.gz", gzip.compress(saved.replace("\n", "\r\n").encode()))
    rows = gpushard.evaluate(
        frequency="ours.txt", bisulfite="theirs.bed.gz", output="out.tsv", preview="out.png"
    )
    assert [row["min_coverage"] for row in rows] == [1, 2, 3, 4, 5, 10]
    for row in rows:
        kept = sites[10:].query(f"coverage >= {row['min_coverage']}")
        x, y = kept.modified / kept.coverage, kept.percent / 100
        assert row["sites"] == len(kept)
        assert row["pearson"] == pytest.approx(stats.pearsonr(x, y).statistic)
        assert row["spearman"] == pytest.approx(stats.spearmanr(x, y).statistic)
        assert row["rmse"] == pytest.approx(metrics.root_mean_squared_error(x, y))
    assert Image.open("out.png").width > 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_table", "message"),
    [
        (lambda sites: bedmethyl(sites, chrom="1"), "no site in common"),
        (lambda sites: bedmethyl(sites, shift=1), "seem to count from 1"),
        (lambda sites: bedmethyl(sites[::2]), "--combine-strands"),
        (lambda sites: bedmethyl(sites) * 2, "more than one row"),
        (lambda sites: bedmethyl(sites.assign(percent=101)), "row 1"),
        (lambda sites: bedmethyl(sites)[:-12], "cut off"),
        (lambda sites: bedmethyl(sites)[:-2], "no line end"),
        (lambda sites: bedmethyl(sites.assign(percent=sites.percent / 100)), "fractions"),
        (lambda sites: bedmethyl(sites[::2].assign(strand=".")), "--combine-strands"),
        (lambda sites: bedmethyl(sites.assign(strand="+")), "opposite strands"),
        (lambda sites: bedmethyl(sites).replace("\t.\t", "\t5hmC\t"), "no site of 5mC"),
        (lambda sites: bedmethyl(sites[::2].assign(strand="."), shift=1), "combined"),
        (lambda sites: "chr1\t1\t1\t50\t1\t1\n", "neither"),
    ],
)
def test_tables_that_do_not_fit_are_refused(sites, make_table, message):
    cli("frequency calls.tsv -o ours.tsv")
    write("theirs.bed", make_table(sites))
    said = cli("evaluate --frequency ours.tsv --bisulfite theirs.bed -o out.tsv", status=2)
    assert message in said and not Path("out.tsv").exists()


@pytest.mark.slow
def test_modkits_codes_may_name_a_motif(sites):
    cli("frequency calls.tsv --format modkit -o ours.bed")
    write("theirs.bed", Path("ours.bed").read_text().replace("\tm\t", "\tm,CG,0\t", 50))
    rows = gpushard.evaluate(frequency="ours.bed", bisulfite="theirs.bed", output="out.tsv")
    assert (rows[0]["sites"], rows[0]["rmse"]) == (120, 0)


@pytest.mark.slow
@pytest.mark.parametrize("has_strands", [True, False])
@pytest.mark.parametrize("step", [1, 5])  # With 5, no CpG has both of its strands.
def test_combined_strands_are_noticed_beside_other_motifs(sites, has_strands, step):
    with open("calls.tsv", "a") as file:
        file.write("chr1\t905\t-\t-1\tr\tt\t1\t0\t0\tACA\n")
    sites.loc[120] = {"pos": 905, "strand": "-", "percent": 0, "coverage": 1, "modified": 0}
    sites = sites[::step]
    write("theirs.bed", bedmethyl(sites if has_strands else sites.assign(strand=".")))
    cli("frequency calls.tsv -o apart.tsv"), cli("frequency calls.tsv --combine-strands -o one.tsv")
    said = cli("evaluate --frequency apart.tsv --bisulfite theirs.bed -o out.tsv")
    assert f"share {len(sites)} " in said
    said = cli("evaluate --frequency one.tsv --bisulfite theirs.bed -o other.tsv", status=2)
    assert "without --combine-strands" in said
