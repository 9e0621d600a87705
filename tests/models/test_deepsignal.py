"""--model with deepsignal's checkpoints, on features."""

import gzip
import os
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from support.deepsignal import EXPECTED, FEATURES, NAME, RUNTIMES, assert_same_calls
from support.helpers import JOB, cli, lines, patch_python, read, result_of, write
from support.places import DATA

from gpushard.commands.demo import simulate
from gpushard.formats.checkpoint import Checkpoint
from gpushard.models import model_table
from gpushard.models.runtimes import runtime_table

pytestmark = pytest.mark.tensorflow

WITHOUT_TENSORFLOW = """
    import sys
    sys.modules["tensorflow"] = sys.modules["keras"] = None
    def count(event, arguments):
        if event == "import" and arguments[0] == "gpushard.formats.checkpoint":
            print("once", file=open("folds", "a"), flush=True)
    sys.addaudithook(count)
"""


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_simulated_features_give_deepsignals_calls(model, runtime):
    write("in.tsv", b"\xef\xbb\xbf" + FEATURES.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    cli(
        "run -i in.tsv -o calls.tsv --shards 3 --batch-size 8 --model",
        model.parent,
        "--runtime",
        runtime,
    )
    assert_same_calls("calls.tsv", DATA / "simulated_calls.tsv")


def test_calls_are_typed_and_give_one_table_of_frequencies_from_any_format(model):
    cli(f"run -i {FEATURES} -o calls.tsv --shards 2 --model", model.parent)
    for name in ("calls.csv", "calls.parquet", "calls.h5", "parts/"):
        cli(f"merge -o {name}")
    assert read("calls.csv") == read("calls.tsv").replace("\t", ",")
    assert "".join(map(read, sorted(Path("parts").iterdir()))) == read("calls.tsv")
    with h5py.File("calls.h5") as file:
        assert [file[name].dtype for name in ("pos", "prob_1", "label")] == ["i8", "f4", "i1"]
    for suffix in ("tsv", "csv", "parquet"):
        cli(f"frequency calls.{suffix} -o from_{suffix}.tsv")
    assert read("from_tsv.tsv") == read("from_csv.tsv") == read("from_parquet.tsv") != ""


@pytest.mark.public_data
@pytest.mark.parametrize("variant", ["", "no_base", "no_rnn", "no_cnn"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_real_features_give_deepsignals_calls(checkpoints, variant, runtime):
    name = "features_13x120.tsv.gz" if variant else "features.tsv.gz"
    count = None if runtime == "onnx" else 64  # test_real_reads.py gives the others every site
    features = gzip.decompress((EXPECTED / name).read_bytes()).splitlines(keepends=True)
    write("features.tsv", b"".join(features[:count]))
    cli("split features.tsv --group-by 5 --shards 2")
    cli(
        f"run --batch-size 32 --runtime {runtime} --model",
        checkpoints / (variant or "full") / "ckpt",
    )
    cli("merge -o calls.tsv")
    expected = f"calls_13x120_{variant}.tsv" if variant else "calls.tsv"
    assert_same_calls("calls.tsv", write("theirs", "\n".join(lines(EXPECTED / expected)[:count])))


def test_a_checkpoint_is_found_by_its_prefix_files_or_folder(model):
    for path in (model, model.parent, f"{model}.index", f"{model}.data-00000-of-00001"):
        assert model_table.find(Path(path))[1].path == model


def test_a_wrong_model_path(model):
    run = f"run -i {FEATURES} -o calls.tsv --model"
    assert f"Models in the same folder: {NAME}" in cli(run, model.with_name("typo.ckpt"), status=2)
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
    assert "TensorFlow sees no GPU" in said and "ONNX Runtime sees no GPU" in said
    assert "--cpu" in said


@pytest.mark.parametrize("runtime", ["onnx", RUNTIMES[2]])
@pytest.mark.processes
def test_the_weights_are_folded_once_and_nothing_needs_tensorflow(model, monkeypatch, runtime):
    patch_python(monkeypatch, WITHOUT_TENSORFLOW)
    said = cli(f"run -i {FEATURES} -o calls.tsv --cpu 2 --runtime {runtime} --model", model)
    assert_same_calls("calls.tsv", DATA / "simulated_calls.tsv")
    assert lines("folds") == ["once"] and said.count("Computing with") == 1


def test_a_folded_model_runs_by_itself_and_is_made_again_if_damaged(model):
    said = cli(f"run -i {FEATURES} --model", model)
    (folded,) = JOB.glob("folded/*")
    assert f"ONNX Runtime, in float32. The folded model is {folded.absolute()}" in said
    good = folded.read_bytes()
    write("kept", good), write(folded, good[:9999] + b"flaw" + good[10003:])
    assert "damaged" in cli(f"run -i {FEATURES} --job bad --model", folded, status=2)
    for flags in ("--restart -o again.tsv", f"-i {FEATURES} --job own -o own.tsv --model kept"):
        cli(f"run {flags}")
    assert read("own.tsv") == read("again.tsv")
    assert_same_calls("own.tsv", DATA / "simulated_calls.tsv")
    write("long.tsv", "".join(simulate.rows(4, 0, 17, 100)))
    assert "trained on 13" in cli("run -i long.tsv --job long --model kept", status=2)


def test_the_default_is_the_fastest_runtime_that_works(model, monkeypatch):
    run = f"run -i {FEATURES} --shards 1 --batch-size 40 --restart --model {model}"
    assert "cannot compute in" in cli(run, "--runtime", "onnx", "--precision", "bfloat16", status=2)
    monkeypatch.setattr(runtime_table.ONNX.module(), "open_session", lambda *_, **__: 1 / 0)
    assert "Computing with TensorFlow" in cli(run)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install '.[onnx]'" in cli(run, "--runtime", "onnx", status=2)


def test_a_job_resumes_on_another_runtime(model):
    cli(f"run -i {FEATURES} --shards 2 --batch-size 20 --runtime tensorflow --model", model)
    result_of(1).unlink()
    assert "1 of 2 shards are done" in cli("run --runtime onnx -o calls.tsv")
    assert_same_calls("calls.tsv", DATA / "simulated_calls.tsv")


@pytest.mark.parametrize(
    ("runtime", "precision"),
    [
        ("onnx", "float16"),
        ("tensorflow", "bfloat16"),
        pytest.param("torch", "bfloat16", marks=pytest.mark.torch),
    ],
)
def test_a_lower_precision_is_near_but_not_the_same(model, runtime, precision):
    flags = f"--shards 1 --batch-size 40 --runtime {runtime} --precision {precision}"
    # On a CPU without bfloat16, TensorFlow's oneDNN emulates it, at seconds for each row.
    count = 3 if runtime == "tensorflow" else 40
    write("in.tsv", "\n".join(lines(FEATURES)[:count]) + "\n")
    cli(f"run -i in.tsv -o out.tsv {flags} --model", model)
    ours = np.loadtxt("out.tsv", usecols=6)
    theirs = np.loadtxt(DATA / "simulated_calls.tsv", usecols=6)[:count]
    assert 1e-5 < np.abs(ours - theirs).max() < 0.05


def test_the_checkpoint_reader_agrees_with_tensorflows(model):
    import tensorflow as tf

    ours, theirs = Checkpoint(model), tf.train.load_checkpoint(str(model))
    assert ours.shapes == {k: tuple(v) for k, v in theirs.get_variable_to_shape_map().items()}
    for name in ours.shapes.keys() - {"modelglobal_step"}:
        assert np.array_equal(ours.read(name), theirs.get_tensor(name))


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_one_wrong_bit_in_a_checkpoint_is_found(model, suffix):
    shutil.copytree(model.parent, "model")
    damaged = bytearray((path := Path(f"model/{NAME}.{suffix}")).read_bytes())
    damaged[1000] ^= 1
    path.write_bytes(damaged)
    assert "checksum" in cli(f"run -i {FEATURES} --model model", status=2)


def test_samples_share_one_network(model):
    features = FEATURES.read_bytes().splitlines(keepends=True)
    write("in/a.tsv", b"".join(features[:25])), write("in/b.tsv", b"".join(features[25:]))
    write("in/a-readme.txt", "not features\n")
    said = cli("run --each -i in -o {name}.tsv --runtime onnx --model", model, status=2)
    assert "1 of 3 samples" in said
    write("calls.tsv", read("a.tsv") + read("b.tsv"))
    assert_same_calls("calls.tsv", DATA / "simulated_calls.tsv")
