"""--model with deepsignal's checkpoints, on features."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from support.deepsignal import EXPECTED, FEATURES, NAME, assert_same_calls
from support.helpers import DATA, cli, write

from gpushard.models import kinds as models

pytestmark = pytest.mark.tensorflow


def test_simulated_features_give_deepsignals_calls(model):
    write("in.tsv", b"\xef\xbb\xbf" + FEATURES.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    cli("run -i in.tsv -o calls.tsv --shards 3 --batch-size 8 --model", model.parent)
    assert_same_calls("calls.tsv", DATA / "simulated_calls.tsv")


@pytest.mark.public_data
@pytest.mark.parametrize("variant", ["", "no_base", "no_rnn", "no_cnn"])
def test_real_features_give_deepsignals_calls(checkpoints, variant):
    name = "features_13x120.tsv.gz" if variant else "features.tsv.gz"
    write("features.tsv", gzip.decompress((EXPECTED / name).read_bytes()))
    cli("split features.tsv --group-by 5")
    cli("run --cpu 2 --model", checkpoints / (variant or "full") / "ckpt")
    cli("merge -o calls.tsv")
    expected = f"calls_13x120_{variant}.tsv" if variant else "calls.tsv"
    assert_same_calls("calls.tsv", EXPECTED / expected)


def test_a_checkpoint_is_found_by_its_prefix_files_or_folder(model):
    for path in (model, model.parent, f"{model}.index", f"{model}.data-00000-of-00001"):
        assert models.find(Path(path))[1].path == model


def test_a_wrong_model_path(model):
    run = f"run -i {FEATURES} -o calls.tsv --model"
    assert f"Beside it there is {NAME}" in cli(run, model.with_name("typo.ckpt"), status=2)
    assert "is not a" in cli(run, write("notes.txt", "text"), status=2)
    shutil.copy(f"{model}.index", "a.index")
    assert ".data file of this checkpoint is missing" in cli(run, "a", status=2)
    write("a.data-00000-of-00001", b"cut off")
    assert "damaged or incomplete" in cli(run, "a", status=2)
    shutil.copy(f"{model}.index", "b.index")
    assert "several checkpoints" in cli(run, ".", status=2)
    assert not Path("calls.tsv").exists()


def test_a_checkpoint_among_a_commands_words_is_part_of_its_identity(model):
    shutil.copytree(model.parent, "model")
    cli(f"run -i {FEATURES} -- sh -c cat --model=model/{NAME}")
    os.truncate(f"model/{NAME}.data-00000-of-00001", 5)
    assert f"the content of model/{NAME} differs" in cli("run", status=2)


def test_a_cut_off_file_names_its_line(model):
    write("in.tsv", FEATURES.read_bytes()[:-300])
    said = cli("run -i in.tsv -o calls.tsv --shards 2 --batch-size 8 --model", model, status=2)
    assert said.count("in.tsv, line 40") == 1 and "cut off" in said
    assert not Path("calls.tsv").exists()


@pytest.mark.parametrize(
    ("bases", "signals", "message"), [(13, 360, "takes 97 to 112"), (17, 100, "trained on 13")]
)
def test_features_that_do_not_fit_the_model(model, bases, signals, message):
    from gpushard.commands.demo import simulate

    write("in.tsv", "".join(simulate.rows(40, 0, bases, signals)))
    said = cli("run -i in.tsv --model", model, status=2)
    assert said.count(message) == 1 and "in.tsv, line 1" in said


def test_nan_from_the_model_fails(checkpoints):
    said = cli(
        f"run -i {FEATURES} -o calls.tsv --batch-size 4 --model", checkpoints / "nan", status=1
    )
    assert said.count("the model gave NaN") == 1 and "line 1 " in said
    assert not Path("calls.tsv").exists()


@pytest.mark.processes
def test_a_worker_that_cannot_see_its_gpu_does_not_fall_back(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-none-such")
    said = cli(f"run -i {FEATURES} --shards 1 --retries 0 --model", model, status=1)
    assert "TensorFlow sees no GPU" in said and "--cpu" in said
