"""--model with records that are prepared one by one, or that differ in length."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from support.helpers import JOB, call, cli, read, write
from support.onnx_models import model

RUN = "run --model model.onnx --shards 2 --retries 0 -o out.parquet"
PREPARED = f"{RUN} --prepare p.py:g --prepare-workers 1"
TOKENS = [list(range(1, 2 + n * 7 % 11)) for n in range(40)]
AXIS = {"one": np.array([1])}
MASKED_MEAN = """(float[n, t] ids, float[n, t] mask) => (float[n, 1] mean, float[n, t] twice) {
    kept = Mul(ids, mask) total = ReduceSum(kept, one) count = ReduceSum(mask, one)
    mean = Div(total, count) twice = Add(ids, ids) }"""


def output():
    return pq.read_table("out.parquet").to_pydict()


@pytest.fixture
def tokens():
    rows = [{"id": n, "ids": ids, "mask": [1] * len(ids)} for n, ids in enumerate(TOKENS)]
    write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def test_files_are_decoded_and_stacked_and_one_of_another_shape_is_skipped():
    for number in range(9):
        write(f"photos/{number}.raw", bytes([number] * (5 if number == 4 else 6)))
    write("p.py", "import numpy\ng = lambda path, k: k * numpy.fromfile(path, 'u1').reshape(-1, 1)")
    model("(float[n, 6, 1] x) => (float[n, 1, 1] y) { y = ReduceSum(x, one) }", **AXIS)
    run = f"{PREPARED} -i photos --keep-columns path --param k=2"
    assert "4.raw: the record has rows of shape [5, 1]" in cli(run, status=1)
    cli(f"{run} --skip-bad 1")
    numbers = [number for number in range(9) if number != 4]
    paths, sums = [f"{n}.raw" for n in numbers], [[[12 * n]] for n in numbers]
    assert output() == {"input_row": numbers, "path": paths, "y": sums}
    assert "4.raw" in read(JOB / "skipped.tsv")


@pytest.mark.parametrize(
    "flags",
    [
        "--pad-value 0",
        "--pad-value ids=9,mask=0 --batch-budget 30",
        "--pad-value 0 --batch-budget 30 --prepare p.py:g --prepare-workers 1",
        "--batch-size 1 --prepare p.py:g --prepare-workers 1",
    ],
)
def test_padding_changes_no_result_and_is_cropped_from_the_outputs(tokens, flags):
    model(MASKED_MEAN, **AXIS)
    write("p.py", "g = lambda row: {'unused': 'x', 'mask': [row['mask']], 'ids': row['ids']}")
    cli(f"{RUN} -i in.jsonl --keep-columns id --columns ids,mask {flags}")
    found = output()
    assert found["id"] == list(range(40))
    assert_allclose(found["mean"], [[np.mean(ids)] for ids in TOKENS], rtol=1e-6)
    assert found["twice"] == [[2 * token for token in ids] for ids in TOKENS]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pad-value ids=0", "give the number to pad with in --pad-value"),
        ("--pad-value 1", "Padding changes the model's output mean"),
        ("--pad-value typo=1", "the model's inputs are ids, mask"),
        ("--pad-value none", "is not a number"),
    ],
)
def test_unequal_lengths_are_not_padded_unasked_or_wrongly(tokens, flags, message):
    model(MASKED_MEAN, **AXIS)
    assert message in cli(f"{RUN} -i in.jsonl {flags}", status=2)


def test_a_short_record_is_padded_to_a_fixed_length(tokens):
    model("(int64[n, 12] x) => (int64[n, 12] y) { y = Identity(x) }")
    assert "cannot represent" in cli(f"{RUN} -i in.jsonl --columns ids --pad-value 0.5", status=2)
    cli(f"{RUN} -i in.jsonl --columns ids --pad-value -1")
    assert output()["y"] == [ids + [-1] * (12 - len(ids)) for ids in TOKENS]


def test_texts_reach_a_model_unchanged():
    write("in.txt", "a\nbcd\n\u00e9\n")
    write("p.py", "g = str.upper")
    model("(string[n] x) => (string[n] y) { y = Identity(x) }")
    cli(f"{PREPARED} -i in.txt --batch-budget 4")
    assert output()["y"] == ["A", "BCD", "\u00c9"]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("None", "not a plain array"),
        ("{'ids': [1.0], 'other': [1.0]}", "the record's arrays are ids, other"),
        ("([1.0],)", "1 without names"),
    ],
)
def test_a_record_that_does_not_suit_the_model(tokens, returned, message):
    model(MASKED_MEAN, **AXIS)
    write("p.py", f"g = lambda row: {returned}")
    assert message in cli(f"{PREPARED} -i in.jsonl", status=1)


def test_a_trial(tokens):
    model(MASKED_MEAN, **AXIS)
    write("p.py", "g = lambda row: (row['ids'], row['mask'])")
    flags = (
        "--columns ids,mask --prepare p.py:g --prepare-workers 1 --batch-budget 30 --pad-value 0"
    )
    assert "results agree" in call(f"trial -i in.jsonl --model model.onnx {flags}").stdout


@pytest.mark.parametrize(
    ("operator", "records"),
    [
        ("ReduceMean", [[0.0], [1.0, 2.0, 3.0], [6.0, 6.0]]),
        ("ReduceMax", [[1.0], [1.0, 2.0, 3.0], [-1.0, -2.0]]),
    ],
)
def test_a_record_that_padding_does_not_affect_cannot_vouch_for_the_others(operator, records):
    write("in.jsonl", "".join(json.dumps({"x": record}) + "\n" for record in records))
    model(f"(float[n, t] x) => (float[n, 1] y) {{ y = {operator}<axes = [1]>(x) }}")
    assert "Padding changes" in cli(f"{RUN} --shards 1 -i in.jsonl --pad-value 0", status=2)


@pytest.mark.parametrize(
    "lengths", [[(1, 1), (3, 2), (2, 3)], [*[(4, 4)] * 20, (6, 6), (6, 3), *[(5, 5)] * 20]]
)
def test_each_output_is_cut_to_the_input_that_it_follows(lengths):
    records = [{"a": [1] * a, "b": [2] * b} for a, b in lengths]
    write("in.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    inputs = "(float[n, s] a, float[n, t] b)"
    model(f"{inputs} => (float[n, s] c, float[n, t] d) {{ c = Identity(a) d = Identity(b) }}")
    cli(f"{RUN} --shards 1 -i in.jsonl --pad-value 0")
    assert output() == {"c": [row["a"] for row in records], "d": [row["b"] for row in records]}


def test_an_output_with_a_stride_is_refused(tokens):
    pool = "y = MaxPool<kernel_shape = [1], strides = [2]>(x)"
    model(f"(float[n, 1, t] x) => (float[n, 1, u] y) {{ {pool} }}")
    said = cli(f"{RUN} -i in.jsonl --columns ids --pad-value 0", status=2)
    assert "cannot tell which part of it is padding" in said


@pytest.mark.parametrize(("value", "message"), [("1 + 2j", "is complex128"), ("1e39", "too large")])
def test_a_value_that_the_input_cannot_hold_is_refused(value, message):
    write("in.txt", "a\n"), write("p.py", f"g = lambda line: [{value}]")
    model("(float[n, 1] x) => (float[n, 1] y) { y = Identity(x) }")
    assert message in cli(f"{PREPARED} -i in.txt", status=1)


def test_padding_that_matters_only_in_the_last_shard_or_for_a_small_value_is_found():
    signs = [1] * 40 + [-1] * 2
    rows = [json.dumps({"x": [sign] * (1 + n % 2)}) + "\n" for n, sign in enumerate(signs)]
    write("in.jsonl", "".join(rows))
    body = "m = ReduceMax<axes = [1]>(x) far = Add(m, large) y = Concat<axis = 1>(m, far)"
    model(f"(float[n, t] x) => (float[n, 2] y) {{ {body} }}", large=np.array([1e4], "f4"))
    said = cli("run --model model.onnx -i in.jsonl --shard-records 2 --pad-value 0", status=2)
    assert "Padding changes" in said and "--restart" in said


def test_a_named_tuple_is_matched_by_its_names():
    write("in.txt", "a\n")
    write("p.py", "import collections as c\ng = lambda r: c.namedtuple('R', 'z x')([1.0], [10.0])")
    model("(float[n, 1] x, float[n, 1] z) => (float[n, 1] y) { y = Sub(x, z) }")
    cli(f"{PREPARED} -i in.txt")
    assert output()["y"] == [[9]]


@pytest.mark.tensorflow
def test_a_saved_model_needs_the_names_of_its_inputs():
    import tensorflow as tf

    subtract = tf.function(lambda z, a: {"y": z - a}, autograph=False)
    spec = tf.TensorSpec((None, 1))
    tf.saved_model.save(tf.Module(), "saved", subtract.get_concrete_function(spec, spec))
    write("in.txt", "a\n")
    run = PREPARED.replace("model.onnx", "saved -i in.txt")
    write("p.py", "g = lambda r: ([10.0], [1.0])")
    assert "2 without names" in cli(run, status=1)
    write("p.py", "g = lambda r: {'z': [10.0], 'a': [1.0]}")
    cli(run)
    assert output()["y"] == [[9]]


def test_padding_is_found_in_outputs_of_any_scale():
    write("in.jsonl", '{"x": [1e-9]}\n{"x": [1e-9, 1e-9, 1e-9]}\n')
    model("(float[n, t] x) => (float[n, 1] y) { y = ReduceMean<axes = [1]>(x) }")
    assert "Padding changes" in cli(f"{RUN} --shards 1 -i in.jsonl --pad-value 0", status=2)


def test_allow_nan_fills_a_null_in_a_list():
    write("in.jsonl", '{"x": [1.5]}\n{"x": [2.5, null]}\n')
    model("(float[n, t] x) => (float[n, t] y) { y = Identity(x) }")
    run = f"{RUN} --shards 1 -i in.jsonl --pad-value 0"
    assert "line 2" in cli(run, status=2)
    cli(f"{run} --allow-nan")
    assert str(output()["y"]) == "[[1.5], [2.5, nan]]"
