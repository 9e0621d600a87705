"""The built-in trainer on one device, in the test's own process."""

import inspect
import json
import os
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from support.helpers import JOB, call, cli, job_status, write
from support.training import make_data, make_model, weights
from support.volumes import load, save

import gpushard
from gpushard import api
from gpushard.base import flags
from gpushard.formats import volume_files
from gpushard.formats.volumes.geometry import Box
from gpushard.job import Job, plan
from gpushard.splitter.tiles.source import TileSource

pytestmark = [pytest.mark.tensorflow, pytest.mark.usefixtures("inline_trainer")]
TRAIN = "train -i data.h5:/ --model model.keras --targets label --batch-size 50 -o out.keras"


def history():
    return pd.read_csv(JOB / "training/history.tsv", sep="\t")


def test_the_apis_keywords_are_the_flags():
    declared = {
        one.name: one.default or None
        for group in api.TRAINING_GROUPS
        for one in flags.declared(group)
    }
    keywords = inspect.signature(gpushard.train).parameters
    assert {name: one.default or None for name, one in keywords.items()} == declared | {
        "command": None
    }


def test_a_step_is_the_one_that_keras_takes():
    import keras

    make_data(rows=50), make_model()
    cli(f"{TRAIN} --validation 0 --steps 3")
    model = keras.models.load_model("model.keras")
    with h5py.File("data.h5") as file:
        fitted = model.fit(file["x"][:], file["label"][:], 50, 3, verbose=0)
    model.save("fitted.keras")
    assert_allclose(weights("out.keras"), weights("fitted.keras"), atol=1e-5)
    assert_allclose(history().loss, fitted.history["loss"], rtol=1e-5)
    assert keras.models.load_model("out.keras").loss


def test_training_longer_resumes_and_changes_are_refused():
    make_data(), make_model()
    cli(f"{TRAIN} --epochs 3 --job once -o once.keras")
    cli(f"{TRAIN} --steps 15 --checkpoint-seconds 0")
    write(JOB / "training/1/checkpoint-15.npz", "torn")
    said = cli(f"{TRAIN} --epochs 3 --preview curves.png")
    assert "Resuming from step 14" in said and "501 records" in said
    assert_array_equal(weights("out.keras"), weights("once.keras"))
    assert history().step.tolist() == [11, 22, 33] and Image.open("curves.png").width == 640
    assert "Nothing to train" in cli(f"{TRAIN} --epochs 3")
    assert "--seed was None" in cli(f"{TRAIN} --seed 1", status=2)
    os.utime("data.h5")
    assert "--accept-input" in cli(TRAIN, status=2)
    cli(f"{TRAIN} --epochs 3 --accept-input")
    make_model(width=8)
    assert "the model differs" in cli(TRAIN, status=2)
    assert job_status()["state"] == "done" and "step 33/33" in call("status").stdout
    assert "Resuming" not in cli(f"{TRAIN} --steps 1 --restart")


def linear(outputs=1):
    import keras

    given = keras.Input((2,))
    heads = [keras.layers.Dense(1, name=name)(given) for name in "yz"[:outputs]]
    keras.Model(given, heads).save("model.keras")


def test_a_table_and_the_model_with_the_best_validation_loss():
    """The two inputs disagree, so the loss on one rises as the other is learned."""
    linear(2)
    x = np.random.default_rng(0).normal(size=(200, 2))
    for name, factor in (("in", 8), ("other", 2)):
        pd.DataFrame({"z": x[:, 1], "a": x[:, 0], "b": x[:, 1], "y": factor * x[:, 0]}).to_csv(
            f"{name}.csv", index=False
        )
    pd.read_csv("other.csv")[["y", "b", "a", "z"]].to_csv("other.csv", index=False)
    settings = {"targets": "z,y", "loss": "mse", "learning_rate": 0.1, "validation": "other.csv"}
    found = gpushard.train(input="in.csv", model="model.keras", output="out.keras", **settings)
    assert found["best_step"] < found["steps"] == 70
    cli("run -i other.csv --model out.keras --columns a,b -o out.csv")
    errors = (pd.read_csv("out.csv") - pd.read_csv("other.csv")[["y", "z"]]) ** 2
    assert errors.mean().sum() == pytest.approx(history().validation_loss.min(), rel=1e-4)
    assert {"shards", "training"} <= job_status().keys()


def test_a_loss_that_is_not_finite_stops_and_keeps_the_checkpoint():
    linear()
    rows = [f"{n},1,{1e30 if n == 1 else 1}" for n in range(40)]
    write("in.csv", "\n".join(["a,b,y", *rows]))
    train = "train -i in.csv --model model.keras --targets y --loss mse -o out.keras --validation 0"
    said = cli(f"{train} --batch-size 1 --checkpoint-seconds 0", status=1)
    found = job_status()["training"]
    assert f"The checkpoint of step {found['checkpoint_step']} is kept" in said
    assert found["state"] == "failed" and not Path("out.keras").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--targets y", "--loss"),
        ("--targets y --loss mine", "not one of Keras's"),
        ("--targets y,b --columns a,c --loss mse", "needs numbers for"),
        ("--targets y --columns y,a --loss mse", "among both"),
        ("--targets y --columns a,b --loss mse --validation 0.01", "too few"),
        ("--targets c --columns a,b --loss mse --validation 0", "line 3"),
        ("--targets y --columns a,b --loss categorical_crossentropy", "one unit"),
        ("--targets y --denoise", "one thing"),
        ("--targets y --depth 2", "only to --denoise"),
        ("--targets y -o model.keras", "is an input"),
        ("--targets y -o out.h5", ".keras"),
        ("-- true", "cannot be used with a script"),
    ],
)
def test_what_is_refused(words, message):
    linear(), write("in.csv", "a,b,c,y\n1,2,3,4\n1,2,inf,4\n")
    assert message in cli(f"train -i in.csv --model model.keras -o out.keras {words}", status=2)


def test_only_flags_that_train_has_are_advised():
    linear()
    train = "train --model model.keras --targets y --loss mse --validation 0 --epochs 1 --restart"
    table = pd.DataFrame({"a": [1, np.nan], "b": [2.0, 3.0], "y": [0.0, 1.0]})
    table.to_csv("in.csv", index=False), table.to_parquet("in.parquet")
    for name in ("in.csv", "in.parquet"):
        assert "leave out its row" in cli(f"{train} -i {name} -o out.keras", status=2)
    table.fillna(0).to_csv("in.dat", index=False)
    assert "2 records" in cli(f"{train} -i in.dat --format csv -o out.keras")
    with h5py.File("in.h5", "w") as file:
        file["x"], file["y"], file["classes"] = np.ones((5, 2)), np.ones(5), np.arange(3)
    assert "--dataset" in cli(f"{train} -i in.h5:/ -o out.keras", status=2)
    assert "5 records" in cli(f"{train} -i in.h5 --dataset x --dataset y --as-stored -o out.keras")


@pytest.mark.parametrize(("label", "message"), [(2, "Wrote"), (3, "0 to 2"), (0.5, "whole")])
def test_the_numbers_of_classes(label, message):
    import keras

    keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")]).save("model.keras")
    write("in.csv", f"a,b,y\n1,2,0\n2,1,{label}\n")
    train = "train -i in.csv --model model.keras --targets y --validation 0 -o out.keras --loss"
    assert message in cli(train, "sparse_categorical_crossentropy", status=0 if label == 2 else 2)


@pytest.mark.parametrize("halves", [2, 1])
def test_a_denoiser_denoises(halves):
    rng = np.random.default_rng(0)
    clean = ndimage.gaussian_filter(rng.normal(size=(2, 96, 120)), (0, 3, 3))
    clean = (100 + 10 * clean / clean.std()).astype("f4")
    for half in ("even", "odd"):
        os.mkdir(half)
        for name, image in zip("ab", clean, strict=True):
            tifffile.imwrite(
                f"{half}/{name}.tif", image + rng.normal(0, 10, image.shape).astype("f4")
            )
    inputs = " ".join(["-i even", "-i odd"][:halves])
    small = "--depth 1 --filters 6 --patch 24 --batch-size 8 --learning-rate 0.005 --steps 150"
    assert ("Noise2Void" in cli(f"train {inputs} --denoise -o net {small} --preview p.png")) == (
        halves == 1
    )
    cli("run -i even/a.tif --model net -o out.tif")
    assert ((load("out.tif") - clean[0]) ** 2).mean() < 100 / 4
    assert json.loads(Path("net/norm.json").read_text())["mean"] == pytest.approx(100, abs=2)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_lower_precision_is_near_float32_and_is_not_saved(precision):
    import keras

    make_data(rows=50), make_model()
    train = f"{TRAIN} --validation 0 --steps 3 --learning-rate 0.001"
    cli(f"{train} --job full -o full.keras")
    cli(f"{train} --precision {precision}")
    assert 0 < np.abs(weights("out.keras") - weights("full.keras")).mean() < 5e-4
    layers = keras.models.load_model("out.keras").layers
    assert {layer.dtype_policy.name for layer in layers} == {"float32"}
    assert "cannot be used" in cli(f"{train} --precision float64 --restart", status=2)


def test_a_training_whose_every_step_overflows_gives_no_model():
    import keras

    layers = [keras.Input((1,)), keras.layers.Dense(4), keras.layers.Dense(1)]
    keras.Sequential(layers).save("model.keras")
    write("in.csv", "a,y\n1,3e7\n2,4e7\n")
    train = "train -i in.csv --model model.keras --targets y --loss mse --validation 0 --steps 3"
    assert "3 of the 3 steps" in cli(f"{train} --precision float16 -o out.keras", status=2)
    assert not Path("out.keras").exists()


def test_volumes_that_cannot_be_trained_on():
    save("flat.npy", np.zeros((2, 40, 40))), save("same.npy", np.zeros((140, 40)))
    assert "--axes TYX" in cli("train -i flat.npy --denoise -o net", status=2)
    assert "same value" in cli("train -i same.npy --denoise -o net", status=2)
    assert "one shape" in cli("train -i same.npy -i flat.npy --denoise -o net", status=2)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_the_loss_is_scaled_as_keras_does(is_wrapped):
    import keras

    make_data(rows=50)
    dense = keras.layers.Dense(1, kernel_initializer="zeros", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((8,)), dense, keras.layers.Identity(dtype="float32")])
    optimizers = [keras.optimizers.SGD(0.1, clipnorm=0.3) for _ in range(2)]
    scaled = [keras.optimizers.LossScaleOptimizer(optimizer) for optimizer in optimizers]
    model.compile(scaled[0] if is_wrapped else keras.optimizers.SGD(0.1, clipnorm=0.3), "mse")
    model.save("model.keras")
    cli(f"{TRAIN} --validation 0 --steps 8")
    model.compile(scaled[1], "mse")
    with h5py.File("data.h5") as file:
        model.fit(file["x"][:], file["label"][:], 50, 8, verbose=0)
    model.save("fitted.keras")
    assert weights("fitted.keras").max() > 0.1
    assert_allclose(weights("out.keras"), weights("fitted.keras"), atol=1e-3)


def test_threads_that_read_tiles_at_once_get_their_own_boxes(monkeypatch):
    save("in.npy", volume := np.arange(16.0).reshape(4, 4))
    cli("split in.npy --tile 4")
    source = TileSource(Job.at(JOB), plan.load(Job.at(JOB)))
    opened, other = volume_files.open_volume, Box((2, 2), (4, 4))

    def interrupted(*arguments):
        monkeypatch.setattr(volume_files, "open_volume", opened)
        source.read(0, 0, other)
        return opened(*arguments)

    monkeypatch.setattr(volume_files, "open_volume", interrupted)
    assert_array_equal(source.read(0, 0, Box((0, 0), (2, 2))), volume[:2, :2])
