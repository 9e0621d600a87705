"""Each kind of model from input to output in its GPU configuration, on a simulated card."""

import json
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import onnx_models
from support.cards import onnx_card
from support.deepsignal import FEATURES, assert_same_calls
from support.helpers import JOB, cli, finish, lines, needs, read, rows, start, write
from support.places import DATA, ROOT

from gpushard.models.runtimes import shortcuts

CALLS = DATA / "simulated_calls.tsv"


def logs():
    return "".join(map(read, JOB.glob("logs/*")))


@pytest.fixture
def shortcut_is_faster(monkeypatch):
    times = iter([1.0, 2.0] * 20)  # The shortcut is timed first.
    monkeypatch.setattr(shortcuts, "_best_seconds", lambda *_: next(times))


@pytest.mark.torch
@pytest.mark.tensorflow
def test_deepsignal_on_pytorch_with_preparers_and_a_halving(model, monkeypatch, shortcut_is_faster):
    from support.cards import torch_card

    with torch_card.installed(monkeypatch, max_bytes=1_200_000, is_slow=True) as card:
        flags = "--runtime torch --batch-size 64 --shards 1 --prepare-workers 2"
        said = cli(f"run -i {FEATURES} -o calls.tsv {flags} --model", model)
    assert_same_calls("calls.tsv", CALLS)
    assert "halved to 32" in said and card.overlaps
    assert "The fused signal branch is used" in logs()


@pytest.mark.torch
@pytest.mark.tensorflow
def test_deepsignal_on_pytorch_in_bfloat16(model, monkeypatch):
    from support.cards import torch_card

    write("in.tsv", "\n".join(lines(FEATURES)[:2]))
    with torch_card.installed(monkeypatch):
        flags = "--runtime torch --batch-size 2 --shards 1 --precision bfloat16"
        cli(f"run -i in.tsv -o calls.tsv {flags} --prepare-workers 1 --model", model)
    errors = np.loadtxt("calls.tsv", usecols=6) - np.loadtxt(CALLS, usecols=6)[:2]
    assert 1e-5 < np.abs(errors).max() < 0.05


@pytest.mark.torch
@pytest.mark.parametrize("signals", [17, 33, 100, 120, 360])
def test_the_fused_signal_branch_is_the_same_for_a_third_less(signals):
    import torch
    from support import make_checkpoint
    from support.cards import torch_costs

    from gpushard.models.deepsignal import network, weights
    from gpushard.models.deepsignal.torch_blocks import SignalBranch
    from gpushard.models.runtimes.torch import TorchOperations

    variables = dict(make_checkpoint.variables(signals, cnn=True, rnn=False, base=False))
    variant = weights.detect_variant({name: value.shape for name, value in variables.items()})
    folded = weights.fold("seeded", variables.__getitem__, variant)
    plain = partial(network.signal_branch, folded, TorchOperations(torch.float32))
    fused = SignalBranch(folded, torch.float32)
    x = torch.randn(16, signals, generator=torch.manual_seed(0))
    assert_allclose(fused(x), plain(x), atol=1e-5)
    if signals == 360:
        before, after = torch_costs.count(plain, x), torch_costs.count(fused, x)
        assert after.launches <= before.launches * 2 / 3
        assert after.traffic_bytes <= before.traffic_bytes * 2 / 3


@pytest.mark.parametrize(
    ("shortcut", "seconds", "verdict"),
    [
        (lambda x: x + 1e-7, [1, 2], "is used"),
        (lambda x: x + 1e-7, [2, 1], "not faster"),
        (lambda x: x + 1e-3, [1, 2], "results differ"),
        (lambda x: x * np.nan, [1, 2], "results differ"),
        (lambda x: x[:1], [1, 2], "results differ"),
        (lambda x: x.missing, [1, 2], "fails with AttributeError"),
    ],
)
def test_a_shortcut_must_agree_and_be_faster(shortcut, seconds, verdict, monkeypatch, capsys):
    monkeypatch.setattr(shortcuts, "_best_seconds", lambda *_: seconds.pop(0))
    chosen = shortcuts.Shortcut(
        "It", lambda x: lambda: x, lambda: lambda x: lambda: shortcut(x), "float32"
    )
    result = chosen(np.zeros((2, 2)))()
    assert verdict in capsys.readouterr().err
    assert result.tolist() == [[1e-7 if verdict == "is used" else 0] * 2] * 2


@pytest.mark.torch
def test_an_exported_model_gets_large_batches_of_one_shape_that_overlap(monkeypatch):
    import torch
    from support.cards import torch_card

    module = torch.nn.Linear(3, 2)
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(module, (torch.zeros(5, 3),), dynamic_shapes=shapes)
    torch.export.save(program, "model.pt2")
    x = torch.randn(4500, 3)
    np.save("in.npy", x.numpy())
    with torch_card.installed(monkeypatch, is_slow=True) as card:
        cli("run -i in.npy -o out.npy --shards 2 --unsafe-model --model model.pt2")
    assert_allclose(np.load("out.npy"), module(x).detach(), atol=1e-5)
    assert card.uploads == [(2, 3)] * 2 + [(1024, 3)] * 6  # The first two are a check.
    assert card.overlaps


@pytest.mark.tensorflow
def test_deepsignal_on_tensorflow(model, monkeypatch, shortcut_is_faster):
    from support.cards import tensorflow_card

    card = tensorflow_card.install(monkeypatch)
    monkeypatch.setattr(tensorflow_card.tf.raw_ops, "CudnnRNN", tensorflow_card.cudnn_lstm)
    flags = "--runtime tensorflow --batch-size 16 --shards 1 --prepare-workers 1"
    cli(f"run -i {FEATURES} -o calls.tsv {flags} --model", model)
    assert_same_calls("calls.tsv", CALLS)
    assert "LSTM for inference is used" in logs()
    assert card.operations_without_a_kernel() == set()
    assert {graph.inputs[0].shape[0] for graph in card.graphs} == {2, 16}  # 2 is for a check.


@pytest.mark.tensorflow
def test_the_real_cudnn_operation_accepts_the_lstm():
    from support.cards.tensorflow_card import has_gpu_kernel, tf

    from gpushard.models.runtimes.operations import Lstm
    from gpushard.models.runtimes.tensorflow import CudnnOperations

    layer = Lstm("l", np.ones((3, 16), "f4"), np.ones((4, 16), "f4"), np.ones(16, "f4"))
    lstm = partial(CudnnOperations(tf.float16, fused=True).lstm, layers=[layer], reverse=True)
    traced = tf.function(lambda x: lstm(x), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((5, 7, 3), tf.float16)).graph
    (cudnn,) = (operation for operation in graph.get_operations() if "Cudnn" in operation.type)
    assert has_gpu_kernel(cudnn) and not cudnn.get_attr("is_training")
    assert graph.outputs[0].shape == (5, 4)


@pytest.mark.tensorflow
@pytest.mark.filterwarnings("ignore:Layer .* mask")  # The last layer has no mask to pass on.
def test_a_keras_lstm_with_a_mask_stays_off_cudnn(monkeypatch):
    import keras
    from keras.src.backend.tensorflow import rnn
    from support.cards import tensorflow_card

    layers = keras.layers
    embedding = layers.Embedding(5, 3, mask_zero=True)
    recurrent = layers.Bidirectional(layers.LSTM(2))
    masked = keras.Sequential([keras.Input((4,), dtype="int32"), embedding, recurrent])
    masked.save("model.keras")
    x = np.random.default_rng(0).integers(0, 5, (30, 4))
    np.save("in.npy", x)
    expected = masked(x)
    card = tensorflow_card.install(monkeypatch)
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    cli("run -i in.npy -o out.npy --shards 2 --model model.keras")
    assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    assert card.operations_without_a_kernel() == set()


@pytest.mark.tensorflow
def test_a_saved_model(monkeypatch):
    from support.cards import tensorflow_card

    tf = tensorflow_card.tf
    negate = tf.function(lambda x: {"y": -x}, autograph=False)
    tf.saved_model.save(
        tf.Module(), "saved", negate.get_concrete_function(tf.TensorSpec((None, 2)))
    )
    np.save("in.npy", x := np.arange(74, dtype="f4").reshape(37, 2))
    tensorflow_card.install(monkeypatch)
    cli("run -i in.npy -o out.npy --shards 2 --batch-size 8 --model saved")
    assert_allclose(np.load("out.npy"), -x)


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["care-2d", "n2v-3d"])
def test_all_of_cares_tiles_have_one_shape(name, monkeypatch):
    from support.cards import tensorflow_card

    from gpushard.models.tile_parts import SplittingPredictor

    shapes = []
    predict = SplittingPredictor.__call__

    def recording(self, arrays):
        shapes.append(arrays[0].shape)
        return predict(self, arrays)

    monkeypatch.setattr(SplittingPredictor, "__call__", recording)
    card = tensorflow_card.install(monkeypatch)
    shutil.copytree(DATA / "care" / name, "model")
    axes = json.loads(read("model/axes.json"))
    cli(f"run -i model/image.npy -o out.npy --model model --tile 13 --axes {axes}")
    expected = np.load("model/prediction.npy")
    assert np.abs(np.load("out.npy") - expected).max() < 1e-3 * expected.std()
    assert len(shapes) > 2 and len(set(shapes)) == 1
    assert card.operations_without_a_kernel() == set()


@pytest.fixture
def onnx_gpu(make_once, monkeypatch):
    if not onnx_card.PROVIDER.exists():
        pytest.skip("onnxruntime-gpu is not installed (make onnx-card)")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(make_once("cuda", onnx_card.__file__)))
    monkeypatch.setenv("PYTHONPATH", str(onnx_card.PACKAGES))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@needs("cc")
@pytest.mark.processes
def test_onnx_operators_that_fall_to_the_cpu_are_reported(onnx_gpu):
    np.save("in.npy", np.ones((6, 1, 4, 4), "f4"))
    pool = "p = MaxPool<kernel_shape = [2, 2]>(x)"
    signature = "(float[n, 1, 4, 4] x) => (float[n, 1, 3, 3] y)"
    onnx_models.model(f"{signature} {{ {pool} y = Softmax(p) }}", opset=22)
    run = "run -i in.npy -o out.npy --shards 1 --restart --allow-nan --model model.onnx"
    assert "model's MaxPool, with its types" in cli(run)
    assert np.load("out.npy").shape == (6, 1, 3, 3)
    onnx_models.model(f"{signature} {{ {pool} y = Identity(p) }}", opset=22)
    assert "the GPU would be idle" in cli(run, status=2)


@needs("cc")
@pytest.mark.processes
@pytest.mark.parametrize(("dtype", "name", "use_tf32"), [("f4", "float", 0), ("f2", "float16", 1)])
def test_onnx_keeps_the_tensor_cores_for_float16(onnx_gpu, dtype, name, use_tf32):
    signature = f"({name}[n, 3] x) => ({name}[n, 2] y)"
    onnx_models.model(f"{signature} {{ y = MatMul(x, w) }}", w=np.ones((3, 2), dtype))
    np.save("in.npy", np.ones((6, 3), dtype))
    write(
        "spy/sitecustomize.py",
        """
        import sys
        def spy(frame, event, argument):
            if event == "return" and frame.f_code.co_name == "open_session":
                options = argument.get_provider_options()["CUDAExecutionProvider"]
                open("use_tf32", "w").write(options["use_tf32"])
                sys.setprofile(None)
        if any("workers.main" in word for word in sys.orig_argv):
            sys.setprofile(spy)
        """,
    )
    path = f"{Path('spy').absolute()}:{onnx_card.PACKAGES}"
    run = "run -i in.npy -o out.npy --shards 1 --allow-nan --model model.onnx"
    assert "warning: ONNX" not in cli(run, env={"PYTHONPATH": path})
    assert read("use_tf32") == str(use_tf32)
    assert np.load("out.npy").shape == (6, 2)


def run_under_nvml(monkeypatch, *compiler_flags, flags=""):
    source = ROOT / "tests/support/cards/nvml.c"
    compile_command = ["cc", "-shared", "-fPIC", *compiler_flags, "-o", "libnvidia-ml.so.1", source]
    subprocess.run(compile_command, check=True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()))
    data = rows()
    said = finish(start(f"run -i in.txt -o out.txt --shards 1 {flags} -- cat")).stderr
    assert read("out.txt") == data
    return said


@needs("cc")
def test_the_driver_is_started_once_for_eight_cards(monkeypatch):
    monkeypatch.setenv("CARDS", "gghggggl")
    monkeypatch.setenv("NVML_LOG", "starts")
    said = run_under_nvml(monkeypatch, flags="--gpus 0,1,2,3,4,5,6")
    assert "GPU 2 is already in use" in said and "=GPU-00000007" in said
    assert lines("starts") == ["start"]


@needs("cc")
def test_an_old_driver_with_a_name_that_is_not_utf8(monkeypatch):
    monkeypatch.setenv("CARD_NAME", "\udcf8\udc95\udca0\udc81")
    assert "=GPU-00000002" in run_under_nvml(monkeypatch, "-DBEFORE_510")
