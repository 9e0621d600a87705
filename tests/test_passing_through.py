"""Kept columns, and columns that a worker returns as it got them, reach the output unchanged."""

import json
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pysam
import pytest
from support.helpers import cli, lines, python, read, write
from support.places import PUBLIC
from support.tables import table_of


@pytest.mark.public_data
@pytest.mark.parametrize("shards", [1, 3])
def test_real_parquet_files(shards):
    paths = sorted((PUBLIC / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        cli(
            f"run -i {path} --job {path.stem} --shards {shards} --force -o out.parquet",
            *python("b"),
        )
        given, found = pq.read_table(path), pq.read_table("out.parquet")
        assert found.schema == given.schema
        assert repr(found.to_pydict()) == repr(given.to_pydict())  # in which NaN equals NaN


def test_a_hugging_face_feature_follows_its_column():
    features = {"image": {"_type": "Image"}, "n": {"dtype": "int64", "_type": "Value"}}
    table = pa.table({"image": [{"bytes": b"\xff", "path": None}] * 2, "n": [1, 2]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), "in.parquet")
    cli("run -i in.parquet -o out.parquet", *python("{'photo': b['image'], 'n': b['n'] / 2}"))
    found = json.loads(pq.read_schema("out.parquet").metadata[b"huggingface"])
    assert found == {"info": {"features": {"photo": {"_type": "Image"}}}}


def test_a_frame_comes_back_with_pandas_types_and_index():
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int32"),
            "kind": pd.Categorical(["b", "a", "b"], ["b", "a"], ordered=True),
            "at": pd.date_range("2020", periods=3, tz="Europe/Oslo"),
        },
        pd.Index(["x", "y", "z"], name="key"),
    )
    frame.to_parquet("in.parquet")
    cli("run -i in.parquet --shards 3 -o out.parquet", *python("b"))
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), frame)


def test_a_range_index_is_selected_by_its_name():
    pd.DataFrame({"x": [1, 2]}, pd.RangeIndex(10, 14, 2, name="doc")).to_parquet("in.parquet")
    assert "index doc" in cli("run -i in.parquet --keep-columns doc -o out.csv", *python("b"))
    assert lines("out.csv") == ["doc,x", "10,1", "12,2"]


def test_parts_that_differ_harmlessly_are_one_dataset():
    pq.write_table(pa.table({"t": ["a"], "n": pa.array([1], pa.int8())}), "1.parquet")
    pq.write_table(pa.table({"n": [300], "t": pa.array(["b"], pa.large_string())}), "2.parquet")
    pq.write_table(pa.table({"other": pa.nulls(0)}), "3.parquet")
    pq.write_table(pa.table({"t": [1], "n": [1]}), "4.parquet")
    inputs = "run -i 1.parquet -i 2.parquet -i 3.parquet"
    for job, worker in enumerate((python("b"), ("--", "cat"))):
        cli(f"{inputs} --job {job} -o out{job}.parquet", *worker)
        assert table_of(f"out{job}.parquet") == [["a", 1], ["b", 300]]
    assert "the column t is int64" in cli(f"{inputs} -i 4.parquet -- cat", status=2)


def test_partition_keys_above_named_files():
    for lang in ("en", "fr"):
        pq.write_table(pa.table({"id": [1]}), write(f"v=1/lang={lang}/0.parquet", b""))
    said = cli("run -i v=1/lang=en/0.parquet -i v=1/lang=fr/0.parquet -o out.csv", *python("b"))
    assert lines("out.csv") == ["id,lang", "1,en", "1,fr"] and "one value for v" in said


@pytest.mark.parametrize("flags", ["", "--columns x --keep-columns name"])
def test_datasets_keep_their_dtypes_and_attributes(flags):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=np.arange(4, dtype="u2")).attrs["unit"] = "pA"
        file.create_dataset("name", data=np.array([b"a"] * 4, "S9")).attrs["codes"] = [1, 2]
    cli(f"run -i in.h5:/ --shards 2 {flags} -o out.h5", *python("b"))
    with h5py.File("out.h5") as file:
        assert file["x"].attrs["unit"] == "pA" and file["name"].attrs["codes"].tolist() == [1, 2]
        assert (file["x"].dtype, file["name"].dtype) == ("u2", "S9")


def test_kept_json_is_written_as_it_was():
    text = '{"v": 1, "m": {}, "n": 0}\n{"v": 0.5, "m": {"a": [0, "x"]}, "n": 1}\n'
    write("in.jsonl", text)
    cli("run -i in.jsonl --columns n --keep-columns v,m -o out.jsonl", *python("b"))
    assert read("out.jsonl") == text
    cli("merge -o out.parquet")
    assert pq.read_schema("out.parquet").types == [pa.float64(), pa.json_(), pa.int64()]


@pytest.mark.parametrize("kept", ["1-", "id,licence"])
def test_a_key_outside_the_sample_is_not_lost(kept):
    documents = [{"id": n} | ({"licence": "cc"} if n == 700 else {}) for n in range(900)]
    write("in.jsonl", "".join(json.dumps(document) + "\n" for document in documents))
    flags = f"run -i in.jsonl --shards 1 --columns id --keep-columns {kept} -o out.parquet"
    cli(flags, *python("b['id']"))
    assert table_of("out.parquet")[699:701] == [[699, None, 699], [700, "cc", 700]]
    assert "the columns, numbered 1 to 1" in cli("run --restart --keep-columns license", status=2)


def test_a_kept_word_for_a_missing_number_stays_in_text():
    write("in.csv", "n,x\n1,5\nNA,6\n3,7\n,8\n")
    cli("run -i in.csv --shards 2 --columns x --keep-columns n -o out.csv", *python("b"))
    assert read("out.csv") == read("in.csv")
    cli("merge -o out.parquet")
    assert table_of("out.parquet") == [[1, 5], [None, 6], [3, 7], [None, 8]]


def test_a_column_that_only_some_batches_leave_unchanged_has_one_type():
    times = pa.array([0, 10**6], pa.timestamp("us", "Asia/Tokyo"))
    pq.write_table(pa.table({"t": times, "add": [0, 1]}), "in.parquet")
    cli(
        "run -i in.parquet --shards 2 -o out.parquet",
        *python("{'t': b['t'] + b['add'].view('m8[us]')}"),
    )
    assert pq.read_table("out.parquet")["t"].cast("int64").to_pylist() == [0, 10**6 + 1]


def test_kept_numbers_keep_digits_that_a_float_lacks():
    text = '{"t": 1700000000.123456789, "v": [1e400], "n": 0}\n{"t": 2.5, "v": null, "n": 1}\n'
    write("in.jsonl", text)
    cli("run -i in.jsonl --shards 1 --columns n --keep-columns t,v -o out.jsonl", *python("b"))
    assert read("out.jsonl") == text


def test_parts_whose_class_labels_differ_are_refused():
    for name, classes in (("a", ["neg", "pos"]), ("b", ["pos", "neg"])):
        features = {"y": {"_type": "ClassLabel", "names": classes}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.table({"y": [0]}, metadata=metadata), f"{name}.parquet")
    assert "different classes" in cli("split a.parquet b.parquet", status=2)


def test_missing_numbers_pass_through_a_frame():
    write("in.csv", "id,c\n1,5\n2,\n3,7\n")
    cli(
        "run -i in.csv --shards 1 --columns 1- -o out.csv",
        *python("__import__('pandas').DataFrame(b)"),
    )
    assert read("out.csv") == read("in.csv")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"--interpreter {sys.executable}"])
def test_a_result_takes_nothing_from_a_column_that_is_equal_by_chance(flags):
    columns = {"json": pa.array(["1", "null"], pa.json_()), "text": ["1", "null"]}
    columns |= {"zoned": pa.array([0, 1], pa.timestamp("ms", "Asia/Tokyo"))}
    columns |= {"naive": pa.array([0, 1], pa.timestamp("ms")), "label": [0, 1]}
    table = pa.table(columns)
    schema = table.schema.set(4, table.field(4).with_metadata({"unit": "K"}))
    pq.write_table(table.cast(schema), "in.parquet")
    worker = python("{'a': b['text'], 'b': b['naive'], 'c': np.array([0, 1])}")
    cli(f"run -i in.parquet --shards 1 -o out.parquet {flags}", *worker)
    found = pq.read_schema("out.parquet")
    assert found.types == [pa.string(), pa.timestamp("ms"), pa.int64()]
    assert not found.field("c").metadata


@pytest.mark.parametrize("array", ["pd.array", "pd.Index", "pd.Categorical"])
def test_pandas_arrays_keep_nulls_and_large_integers(array):
    write("in.txt", "a\nb\n")
    write("w.py", f"import pandas as pd\nf = lambda b: {array}(pd.array([2**60 + 1, None]))")
    cli("run -i in.txt --shards 1 -o out.parquet --python w.py:f")
    assert table_of("out.parquet") == [[2**60 + 1], [None]]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"--interpreter {sys.executable}"])
def test_a_batch_that_is_sorted_in_place_is_computed_singly(flags):
    write("in/10", "ten"), write("in/2", "two"), write("in.csv", "id,x\na,2\nb,1\nc,\n")
    worker = python("b.sort() or [path.read_text() for path in b]")
    cli(f"run -i in --shards 1 --keep-columns path -o out.csv {flags}", *worker)
    assert lines("out.csv")[-2:] == ["2,two", "10,ten"]
    flags += " --job table --shards 1 --columns x --keep-columns id"
    cli(f"run -i in.csv -o table.csv {flags}", *python("b['x'].sort() or {'y': b['x'] * 10}"))
    assert lines("table.csv") == ["id,y", "a,20", "b,10", "c,"]


def test_an_integer_that_floats_would_round_is_refused():
    write("in.csv", "n\n9007199254740993\n2\n0.5\n")
    assert "would be rounded" in cli("run -i in.csv --columns n -o out.csv", *python("b"), status=2)


def test_fixed_width_bytes_and_integers_may_differ_between_shards():
    np.save("in.npy", np.array([b"a", b"\xff"]))
    worker = python("{'s': b, 'n': np.ones(1, 'u1' if b[0] == b'a' else 'i2')}")
    cli("run -i in.npy --shards 2 -o out.h5", *worker)
    with h5py.File("out.h5") as file:
        assert file["s"][:].tolist() == [b"a", b"\xff"] and file["n"].dtype == "i2"


def test_a_header_never_has_one_name_twice():
    write("in.csv", "n\n1\n")
    worker = python("{'a': np.ones((1, 2)), 'a_0': [5]}")
    assert "a_0 twice" in cli("run -i in.csv --columns n -o out.csv", *worker, status=2)


def test_objects_whose_keys_change_their_order_around_lists_of_nulls():
    documents = [{"a": {"v": [], "k": None}}] * 2 + [{"a": {"k": None, "v": [None, None]}}]
    write("in.jsonl", "".join(json.dumps(document) + "\n" for document in documents))
    cli("run -i in.jsonl --shards 1 --batch-size 2 --columns 1- -o out.parquet", *python("b"))
    assert pq.read_table("out.parquet").to_pylist() == documents


def test_a_bam_files_floats_keep_all_of_their_digits():
    header = pysam.AlignmentHeader.from_dict({"HD": {"VN": "1.6"}})
    line = "r\t4\t*\t0\t0\t*\t*\t0\t0\tA\tI\tts:f:1234567\tsm:f:0.1\tbf:B:f,0.12345678,2"
    with pysam.AlignmentFile("in.bam", "wb", header=header) as file:
        file.write(pysam.AlignedSegment.fromstring(line, header))
    cli("run -i in.bam -o out.sam", *python("b"))
    assert lines("out.sam")[-1] == line


def test_large_integers_beside_nulls_survive_a_dataframe():
    pq.write_table(pa.table({"n": [2**53 + 1, None]}), "in.parquet")
    cli("run -i in.parquet --shards 1 -o out.parquet", *python("__import__('pandas').DataFrame(b)"))
    assert table_of("out.parquet") == [[2**53 + 1], [None]]
