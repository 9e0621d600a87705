"""--model with ONNX files."""

import os

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from support.arrays import load, save
from support.helpers import cli, job_status, lines, write
from support.onnx_models import model

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def linear(rows="n", **options):
    text = f"(float[{rows}, 3] x) => (float[{rows}, 2] y) {{ y = MatMul(x, w) }}"
    np.save("in.npy", x := noise(50, 3))
    model(text, w=(w := noise(3, 2)), **options)
    return x @ w


@pytest.mark.parametrize("rows", ["n", 1, 8])
def test_rows_whatever_the_extension_and_the_batch_size(rows):
    expected = linear(rows, path="model.bin")
    cli("run -i in.npy -o out.npy --shards 3 --model model.bin")
    assert_allclose(np.load("out.npy"), expected, atol=1e-5)


def test_a_group_that_is_larger_than_a_fixed_batch():
    expected = linear(4)
    write(
        "in.csv",
        "".join(f"g{n // 9},{a},{b},{c}\n" for n, (a, b, c) in enumerate(np.load("in.npy"))),
    )
    cli("run -i in.csv -o out.npy --group-by 1 --shards 2 --columns 2-4 --model model.onnx")
    assert_allclose(np.load("out.npy"), expected, atol=1e-5)


def test_datasets_meet_inputs_by_name():
    whole = model(
        "(float[n, 3] a, int64[n] b) => (float[n, 3] z, int64[n] y) { z = Tanh(a) y = Neg(b) }"
    )
    save("in.h5", b=np.arange(20), a=noise(20, 3))
    cli("run -i in.h5:/ -o out.h5 --model model.onnx")
    found, (z, y) = load("out.h5"), whole(**load("in.h5"))
    assert_allclose(found["z"], z, atol=1e-5)
    assert found["y"].tolist() == y.tolist()


def test_a_table_with_words_and_a_classifiers_map():
    model("""(string[n] word, float[n, 1] x) => (int64[n] code, seq(map(string, float)) p) {
        code = ai.onnx.ml.LabelEncoder<keys_strings = ["é", "b"], values_int64s = [1, 2]>(word)
        p = ai.onnx.ml.ZipMap<classlabels_strings = ["yes"]>(x) }""")
    write("in.csv", "id,x,word\nr1,0.5,é\nr2,0.25,b\n")
    cli("run -i in.csv -o out.csv --keep-columns id --model model.onnx")
    assert lines("out.csv") == ["id,code,p_yes", "r1,1,0.5", "r2,2,0.25"]
    save("in.h5", x=np.ones(2), word=np.array(["é".encode(), b"b"]))
    cli("run -i in.h5:/ -o out.h5 --job arrays --model model.onnx")
    assert load("out.h5")["code"].tolist() == [1, 2]


def test_external_weights_are_part_of_the_model():
    expected = linear(path="m/model.onnx", external="weights")
    cli("run -i in.npy -o out.npy --model m/model.onnx")
    assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    write("m/weights", noise(3, 2).tobytes())
    assert "the content of the model differs" in cli("run", status=2)
    os.truncate("m/weights", 8)
    assert "cannot be loaded" in cli("run --restart", status=2)
    os.remove("m/weights")
    assert "should be beside it, in weights" in cli("run", status=2)


def test_a_command_that_names_an_onnx_file_keeps_the_identity_that_it_had_at_release():
    linear(external="weights")
    write("in.txt", "a\n")
    cli("run -i in.txt -- sh -c cat model.onnx")
    assert '"files": {}' in lines("gpushard-job/generations/1.json")[0]
    write("weights", noise(3, 2).tobytes())
    assert "weights" in cli("run", status=2) and job_status()["state"] == "done"


def test_a_cut_off_file_and_flags_that_do_not_apply():
    linear()
    assert "applies only to" in cli("run -i in.npy --runtime torch --model model.onnx", status=2)
    os.truncate("model.onnx", os.path.getsize("model.onnx") - 30)
    assert "it is incomplete" in cli("run -i in.npy --model model.onnx", status=2)


def test_a_model_without_an_output_is_refused():
    model("(float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }")
    damaged = onnx.load("model.onnx")
    damaged.graph.ClearField("output")
    onnx.save(damaged, "model.onnx")
    np.save("in.npy", noise(4, 2))
    assert "has no output" in cli("run -i in.npy --model model.onnx", status=2)


def test_a_model_in_training_mode_is_refused():
    text = "(float[n, 3] x) => (float[n, 3] y) { y = Dropout(x, p, on) }"
    np.save("in.npy", noise(4, 3))
    model(text, p=np.array(0.5, "f4"), on=np.ones((), bool))
    assert "training mode" in cli("run -i in.npy --model model.onnx", status=2)
    model(text, p=np.array(0.5, "f4"), on=np.zeros((), bool))
    cli("run -i in.npy --model model.onnx")


CONV = "y = Conv<pads = [1, 1, 1, 1]>(x, w)"
LAST = "x = Transpose<perm = [0, 3, 1, 2]>(z) " + CONV + " v = Transpose<perm = [0, 2, 3, 1]>(y)"


@pytest.mark.parametrize(
    ("text", "channels", "made"),
    [
        (f"(float[n, 1, h, w] x) => (float[n, 1, h, w] y) {{ {CONV} }}", 1, 1),
        (f"(float[n, c, h, w] x) => (float[n, 2, h, w] y) {{ {CONV} }}", 3, 2),
        (f"(float[2, 1, 12, 12] x) => (float[2, 12, 12, 12] y) {{ {CONV} }}", 1, 12),
        (f"(float[n, h, w, 3] z) => (float[n, 11, h, w] y) {{ {LAST} }}", 3, 11),
        (f"(float[n, h, w, 3] z) => (float[n, h, w, 2] v) {{ {LAST} }}", 3, 2),
    ],
)
def test_tiles_with_channels_first_or_last(text, channels, made):
    image, kernel = noise(23, 27, channels), noise(made, channels, 3, 3)
    np.save("in.npy", image.squeeze())
    free = model(f"(float[n, h, w, c] z) => (float[n, h, w, d] v) {{ {LAST} }}", w=kernel)
    model(text, w=kernel)
    cli("run -i in.npy -o out.npy --tile 10,10 --halo 1 --model model.onnx")
    assert_allclose(np.load("out.npy"), free(z=image[None])[0].squeeze(), atol=1e-5)


@pytest.mark.processes
def test_it_does_not_fall_back_to_the_cpu(monkeypatch):
    linear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-none-such")
    said = cli("run -i in.npy --shards 1 --retries 0 --model model.onnx", status=1)
    assert "ONNX Runtime sees no GPU" in said and "--cpu" in said


def on_tiles(body, outputs="float[n, 1, h2, w2] y", **weights):
    np.save("in.npy", image := noise(40, 52))
    return model(f"(float[n, 1, h, w] x) => ({outputs}) {{ {body} }}", **weights), image


def test_several_outputs_become_channels():
    _, image = on_tiles("y = Neg(x) z = Abs(x)", "float[n, 1, h, w] y, float[n, 1, h, w] z")
    cli("run -i in.npy --tile 16 -o out.npy --model model.onnx")
    assert_allclose(np.load("out.npy"), np.stack([-image, abs(image)], -1))


UP = 'y = Resize<mode="nearest">(x, "", s)'
DOWN = "y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(x)"


@pytest.mark.parametrize(("body", "sizes"), [(UP, [3, 2]), (DOWN, [12, 8])])
def test_an_output_of_another_size(body, sizes):
    whole, image = on_tiles(body, s=np.float32([1, 1, 2, 2]))
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=image).attrs["element_size_um"] = 6, 4
    run = "-i in.h5 --tile 16 --halo 3 --model model.onnx"
    if body == DOWN:
        assert "multiples of 2" in cli(f"run {run} --job odd --halo 2", status=2)
    cli(f"trial {run} --align 2")
    cli(f"run {run} --align 2 -o out.h5 --blend --preview out.png")
    with h5py.File("out.h5") as file:
        assert_allclose(file["x"], whole(x=image[None, None])[0][0, 0], atol=1e-6)
        assert file["x"].attrs["voxel_size"].tolist() == sizes


def test_a_model_that_crops_half_is_not_taken_for_one_that_shrinks():
    on_tiles("y = Conv(x, k)", k=noise(1, 1, 21, 27))
    assert "keep the tile's shape" in cli("run -i in.npy --tile 64 --model model.onnx", status=1)


def test_an_error_of_shape_names_the_alignment():
    pooled = "p = MaxPool<kernel_shape=[8, 8], strides=[8, 8]>(x)"
    on_tiles(f'{pooled} u = Resize(p, "", s) y = Add(x, u)', s=np.float32([1, 1, 8, 8]))
    assert "--align 8" in cli("run -i in.npy --tile 20 --model model.onnx", status=2)


@pytest.mark.parametrize("halo", [0, 2])
def test_a_tile_that_runs_out_of_memory_is_computed_in_parts(monkeypatch, halo):
    body = 'c = Conv<pads=[2, 2, 2, 2]>(x, k) y = Resize<mode="nearest">(c, "", s)'
    whole, image = on_tiles(body, k=noise(1, 1, 5, 5), s=np.float32([1, 1, 2, 2]))
    expected, run = whole(x=image[None, None])[0][0, 0], onnxruntime.InferenceSession.run

    def simulated(session, names, inputs):
        if inputs["x"].size > 300:
            raise RuntimeError("CUDA out of memory")
        return run(session, names, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", simulated)
    flags = f"run -i in.npy --tile 30 --halo {halo} -o out.npy --model model.onnx"
    if halo:
        cli(flags)
        assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    else:
        assert "smaller --tile" in cli(flags, status=1)
