"""`train --deepsignal`, mostly in the test's own process and on short rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from support.deepsignal_training import largest_difference, saved_weights
from support.helpers import JOB, cli, finish, start, write
from support.places import DATA

import gpushard
from gpushard.commands.demo import simulate

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("inline_trainer")]
TRAIN = "train --deepsignal --no-cnn -i rows.tsv --batch-size 32 -o model"
ROWS = list(simulate.rows(300, seed=0, base_count=5, signal_count=16))


def with_label(row, label):
    return f"{row[:-2]}{label}\n"


@pytest.mark.parametrize("pos_weight", [1, 2])
def test_run_calls_what_the_training_has_validated(pos_weight):
    rows = [with_label(row, int(row.split()[6][-1] in "AC")) for row in ROWS]  # An easy rule.
    write("rows.tsv", "".join(rows[:200])), write("other.tsv", "".join(rows[200:]))
    found = gpushard.train(
        input="rows.tsv",
        validation="other.tsv",
        output="model",
        deepsignal=True,
        no_cnn=True,
        pos_weight=pos_weight,
        batch_size=20,
        epochs=3,
        keep_prob=1,
        learning_rate=0.003,
    )
    cli("run -i other.tsv --model model --keep-columns label -o calls.parquet")
    calls = pd.read_parquet("calls.parquet")
    assert found["best_validation_accuracy"] == (calls.label == calls.true_label).mean() > 0.7
    auc = metrics.roc_auc_score(calls.true_label, calls.prob_1)
    assert found["best_validation_auc"] == pytest.approx(auc, abs=1e-3)
    assert gpushard.evaluate("calls.parquet", output="accuracy.tsv")[0]["auc"] == pytest.approx(auc)
    history = pd.read_csv(JOB / "training/history.tsv", sep="\t")
    assert found["best_validation_auc"] in history.validation_auc.tolist()


def test_a_resumed_training_has_the_same_dropout_and_weights():
    write("rows.tsv", "".join(ROWS[:70]))
    cli(f"{TRAIN} --validation 0 --steps 8 --job once.job -o once")
    cli(f"{TRAIN} --validation 0 --steps 2")
    assert "Resuming from step 2" in cli(f"{TRAIN} --validation 0 --steps 8")
    assert largest_difference("model", "once") == 0
    assert "--keep-prob" in cli(f"{TRAIN} --validation 0 --keep-prob 1", status=2)


def test_dropout_and_weights_are_the_same_on_two_devices():
    write("rows.tsv", "".join(ROWS[:65]))  # One device has no row in the last batch.
    train = f"{TRAIN} --validation 0 --steps 4"
    cli(f"{train} --job one -o one.model")
    assert "2 logical devices" in finish(start(f"{train} --cpu 2")).stderr
    assert largest_difference("model", "one.model") < 1e-4


def test_the_trained_network_is_the_one_that_run_computes(model):
    """Both branches, from the checkpoint for which deepsignal's own calls are frozen."""
    from gpushard.models.deepsignal import rows
    from gpushard.training.deepsignal import checkpoint, network, setup

    files = setup.find_model(str(model))
    variant = setup.read_variant(files)
    values = checkpoint.load(files, variant)
    trained = network.Network(values, variant, "float32")
    features = (DATA / "simulated_features.tsv").read_bytes().splitlines()
    arrays = rows.parse(features, rows.Shape(13, 100), str, allow_nan=False)
    inputs = [arrays["bases"].astype("i4"), arrays["events"], arrays["signals"]]
    sigmoids = 1 / (1 + np.exp(-trained.logits(inputs, lambda x: x, None).numpy()))
    theirs = pd.read_csv(DATA / "simulated_calls.tsv", sep="\t", header=None)
    assert_allclose(sigmoids[:, 1] / sigmoids.sum(axis=1), theirs[7], atol=1e-5)
    for name, value in trained.values().items():
        assert_allclose(value, values[name], atol=2e-7)


def test_fine_tuning_starts_from_the_checkpoint_and_keeps_its_variant():
    write("rows.tsv", "".join(ROWS[:32]))
    cli(f"{TRAIN} --no-base --validation 0 --steps 1")
    tune = "train -i rows.tsv --model model --job tuning --validation 0 --steps 1"
    cli(f"{tune} --learning-rate 1e-5 -o tuned")
    assert saved_weights("tuned").keys() == saved_weights("model").keys()
    assert 0 < largest_difference("model", "tuned") < 2e-5
    assert "--no-rnn leaves out a part" in cli(f"{tune} --no-rnn -o other", status=2)
    write("rows.tsv", "".join(simulate.rows(32, seed=0, base_count=7, signal_count=16)))
    assert "rows.tsv, line 1" in cli(f"{tune} --restart -o other", status=2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS[:40], with_label(ROWS[40], 2), *ROWS[41:]], "rows.tsv, line 41"),
        ([*ROWS, *simulate.rows(1, seed=0, base_count=7, signal_count=16)], "rows.tsv, line 301"),
        ([with_label(row, 1) for row in ROWS], "has the label 1 in column 12"),
        (ROWS[:4], "too few reads"),
    ],
    ids=["label", "k-mer", "one class", "one read"],
)
def test_bad_rows_are_refused_before_any_step(rows, message):
    write("rows.tsv", "".join(rows))
    assert message in cli(TRAIN, status=2)
    assert not Path("model").exists() and not list(JOB.rglob("checkpoint-*"))


def test_overlapping_inputs_get_warnings():
    flipped = [with_label(row, 1 - int(row[-2])) for row in ROWS[:5]]
    write("rows.tsv", "".join(ROWS[:32] + flipped)), write("other.tsv", "".join(ROWS[20:50]))
    said = cli(f"{TRAIN} --no-base --validation other.tsv --steps 1 --quiet")
    assert "with both labels" in said and "also trained on" in said and "given twice" not in said


def test_dropout_does_not_depend_on_how_a_batch_is_divided():
    from gpushard.models.runtimes.tensorflow import tf
    from gpushard.training.deepsignal.dropout import Dropout

    def masks(first_row, count):
        dropout = Dropout(0.25, 7, tf.constant(first_row, tf.int64))
        return np.stack([dropout(tf.ones((count, 3, 333))) for _ in range(2)])

    whole = masks(100, 9)
    assert (whole == np.concatenate([masks(100, 4), masks(104, 5)], axis=1)).all()
    assert set(whole.flat) == {0, 4} and whole.mean() == pytest.approx(1, abs=0.05)
    assert (whole[0] != whole[1]).any() and (whole[0, 0] != whole[0, 1]).any()
