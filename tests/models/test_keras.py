"""--model with Keras files and SavedModels."""

import json
import os
import shutil
import subprocess

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.arrays import load, save
from support.helpers import cli, lines, needs, write
from support.places import DATA, PUBLIC, ROOT

pytestmark = pytest.mark.tensorflow

REAL = PUBLIC / "hdf5/deepmp_features.h5"


@pytest.fixture(scope="session")
def models(make_once):
    return make_once("models", ROOT / "tests/support/make_models.py", ".", *[REAL] * REAL.exists())


def assert_predicted(found, models, key):
    assert_allclose(found, np.load(models / "expected.npz")[key], atol=1e-5)


@pytest.mark.parametrize("name", ["three.keras", "two.keras", "two.h5"])
def test_datasets_meet_inputs_by_name_whatever_the_files_extension(models, name):
    shutil.copy(models / name, "model.bin")
    cli("run --model model.bin --keep-columns id --batch-size 2 -o out.h5 -i", models / "data.h5:/")
    merged = load("out.h5")
    assert merged.keys() == {"id", "z", "a"} and merged["id"].tolist() == list(range(50))
    assert_predicted(merged["z"], models, f"{name}:z")
    assert_predicted(merged["a"], models, f"{name}:a")


@pytest.mark.public_data
def test_a_real_feature_set(models):
    cli("run --cpu 2 -o out.h5 --model", models / "real.keras", "-i", f"{REAL}:/")
    assert_predicted(load("out.h5")["methylated"], models, "real")


def test_a_model_from_tensorflow_1_13():
    saved = np.load(DATA / "keras_1.13_predictions.npz")
    np.save("in.npy", saved["events"])
    cli("run -i in.npy --shards 4 -o out.npy --model", DATA / "keras_1.13.h5")
    assert_allclose(np.load("out.npy"), saved["call"], atol=1e-5)


def test_a_saved_models_signatures(models):
    run = "run -o out.h5 --shards 3 --model", models / "saved", "-i", models / "data.h5:/"
    assert "--signature: fixed, free" in cli(*run, status=2)
    cli(*run, "--signature", "fixed")
    data = load(models / "data.h5")
    assert_allclose(load("out.h5")["sum"], 3 * data["left"][:, 0] + data["right"][:, 0], atol=1e-5)
    assert "--signature was 'fixed'" in cli(*run, "--signature", "free", status=2)


def test_names_that_do_not_match_show_both_lists(models):
    save("in.h5", x=np.zeros((5, 3)), y=np.zeros((5, 4)))
    said = cli("run -i in.h5:/ --model", models / "three.keras", status=2)
    assert "inputs are right [4, 1], left [3], and the data have x [3], y [4]" in said
    cli("run --columns y,x -o out.h5")
    assert load("out.h5")["z"].shape == (5, 2)


def test_code_in_a_model_runs_only_when_asked(models):
    np.save("in.npy", np.ones((4, 3)))
    assert "--unsafe-model" in cli("run -i in.npy --model", models / "lambda.h5", status=2)
    cli("run --unsafe-model -o out.npy")
    assert np.load("out.npy").tolist() == [[2, 2, 2]] * 4


def changed(source, old, new):
    shutil.copy(source, "changed.h5")
    with h5py.File("changed.h5", "r+") as file:
        assert old in file.attrs["model_config"]
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
    return "changed.h5"


@pytest.mark.parametrize("spelling", ['"\\u004cambda"', '\n\t"Lambda"', '"keras>Lambda"'])
def test_a_lambda_is_found_however_it_is_spelled(models, spelling):
    np.save("in.npy", np.ones((4, 3)))
    path = changed(models / "lambda.h5", '"Lambda"', spelling)
    assert "--unsafe-model" in cli("run -i in.npy --model", path, status=2)


@pytest.mark.parametrize(
    "part",
    [
        {"module": "math", "class_name": "function", "config": "sqrt"},
        {"module": "builtins", "class_name": "function", "config": "print"},
        {"module": "keras", "class_name": "function", "config": "utils.plot_model"},
        {"class_name": "DropoutWrapper", "config": {"dropout_fn_type": "lambda"}},
        {"class_name": "TFOpLambda", "config": {"function": "io.write_file"}},
        {"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "WriteFile"}}},
    ],
)
def test_other_ways_to_name_code_need_the_flag_too(models, part):
    path = changed(models / "two.h5", '"linear"', json.dumps(part))
    assert "--unsafe-model" in cli("run --model", path, "-i", models / "data.h5:/", status=2)


@pytest.mark.parametrize("name", ["arithmetic.h5", "arithmetic.keras"])
def test_tensorflows_arithmetic_between_layers_needs_no_flag(models, name):
    cli("run -o out.npy --model", models / name, "-i", models / "data.h5:/left")
    assert_predicted(np.load("out.npy"), models, "arithmetic")


@pytest.mark.parametrize(("name", "way"), [("stateful", "--shards 1"), ("norm", "--batch-size 1")])
def test_a_model_that_mixes_records_is_refused_unless_it_cannot_matter(models, name, way):
    words = "--model", models / f"{name}.h5", "-i", models / "data.h5:/left"
    assert way in cli("run", *words, status=2)
    cli(f"run --job other {way}", *words)


@needs("cc")
@pytest.mark.processes
def test_hdf5_loads_on_a_file_system_without_locks(models, monkeypatch):
    write("no.c", "#include <errno.h>\nint flock(int a, int b) { errno = ENOLCK; return -1; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "no.so", "no.c"], check=True)
    monkeypatch.setenv("LD_PRELOAD", os.path.abspath("no.so"))
    cli("run -o out.npy --model", models / "table.h5", "-i", models / "data.h5:/left")
    assert_predicted(np.load("out.npy"), models, "table")


def test_a_table_as_a_spreadsheet_saves_it(models):
    left = load(models / "data.h5")["left"]
    body = [f'"site;{n}";{a};{b}; {c};x'.replace(".", ",") for n, (a, b, c) in enumerate(left)]
    write("in.csv", "\r\n".join(["\ufeffname;a;b;c;note", *body, ";;;;"]).encode())
    cli(
        "run -i in.csv --columns a,3-4 --keep-columns name -o out.tsv --model",
        models / "table.keras",
    )
    header, *found = (line.split("\t") for line in lines("out.tsv"))
    assert header == ["name", "score"]
    assert [row[0] for row in found] == [f"site;{n}" for n in range(50)]
    assert_predicted([[float(row[1])] for row in found], models, "table")


def test_a_cell_that_is_no_number_is_located(models):
    write("in.tsv", "1\t2\t3\n" * 5 + "1\tlots\t3\n")
    said = cli("run -i in.tsv --model", models / "table.keras", status=2)
    assert "in.tsv, line 6" in said and "column_2 is 'lots'" in said
