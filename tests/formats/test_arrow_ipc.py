"""Arrow files and streams, and Hugging Face's saved datasets, as inputs and as outputs."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import JOB, cli, python, sh, write

TABLE = pa.table(
    {
        "id": range(50),
        "text": [None if n % 7 == 0 else f"row {n}" for n in range(50)],
        "tags": [list(range(n % 3)) for n in range(50)],
    }
)


def save(name, table=TABLE, *, is_stream, rows=6, **options):
    new = pa.ipc.new_stream if is_stream else pa.ipc.new_file
    with new(str(name), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return Path(name).read_bytes()


def load(name):
    return (pa.ipc.open_stream if name.endswith("s") else pa.ipc.open_file)(name).read_all()


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("rows", "compression"), [(6, None), (50, "zstd")])
@pytest.mark.parametrize("output", ["out.arrow", "out.arrows"])
def test_rows_pass_through(is_stream, rows, compression, output):
    save("in.arrow", is_stream=is_stream, rows=rows, compression=compression)
    cli(f"run --cpu 1 -i in.arrow --shards 4 -o {output}", *python("b"))
    assert load(output).equals(TABLE)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_command_gets_arrow_and_its_rows_are_counted(is_stream):
    Path("in").mkdir()
    save("in/1.arrow", is_stream=is_stream)
    cli("run --cpu 1 -i in --format arrow --shards 3 -o out.parquet", *sh("cat {input}"))
    assert pq.read_table("out.parquet").to_pylist() == TABLE.to_pylist()
    said = cli("run --cpu 1 -i in/1.arrow --job j --retries 0", *sh("cat in/1.arrow"), status=1)
    assert "wrote 50 rows" in said


@pytest.mark.parametrize("output", ["out.arrow", "out.arrows"])
def test_categories_keep_their_values_when_each_batch_has_its_own_dictionary(output):
    groups = [[None], ["b", "a"], ["c", None, "a"], ["d"]]
    chunks = [pa.array(group, pa.string()).dictionary_encode() for group in groups]
    table = pa.table({"kind": pa.chunked_array(chunks)})
    save("in.arrows", table, is_stream=True)
    cli(f"run --cpu 1 -i in.arrows --shards 4 -o {output}", *python("b"))
    assert load(output).schema == table.schema and load(output).to_pylist() == table.to_pylist()


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_cut_off_input_is_refused_wherever_it_was_cut(is_stream):
    whole = save("whole", TABLE[:8], is_stream=is_stream)
    for length in range(8, len(whole), 8):
        write("in.arrow", whole[:length])
        cli("split in.arrow", status=2)


def test_concatenated_streams_are_refused():
    write("in.arrow", 2 * save("whole", is_stream=True))
    assert "further data follow" in cli("split in.arrow", status=2)


def test_a_command_s_streams_are_still_concatenated_for_an_unknown_suffix():
    stream = save("fixed.arrows", is_stream=True)
    write("in.txt", "a\nb\n")
    cli("run --cpu 1 -i in.txt --expect nonempty -o out.bin", *sh("cat fixed.arrows"))
    assert Path("out.bin").read_bytes() == 2 * stream


def test_results_that_an_earlier_release_did_not_count_are_all_merged():
    save("fixed.arrow", is_stream=False)
    write("in.txt", "a\nb\n")
    cli("run --cpu 1 -i in.txt --expect nonempty", *sh("cat fixed.arrow"))
    from gpushard.job import Job, Receipt, ResultFolder

    folder = ResultFolder(Job.at(JOB), 1)
    (path,) = JOB.glob("results/*/000000.*.json")
    fields = folder.receipts()[0].to_json() | {"records_out": 0}
    path.unlink()
    assert folder.publish(Receipt.from_json(fields))
    cli("merge -o out.parquet")
    assert pq.read_table("out.parquet").num_rows == 100


@pytest.fixture
def saved():
    import datasets

    features = datasets.Features(
        label=datasets.ClassLabel(names=["cat", "dog"]),
        image=datasets.Image(decode=False),
        grid=datasets.Array2D((2, 2), "float32"),
        tokens=datasets.List(datasets.Value("int32")),
    )
    columns = {
        "label": [n % 2 for n in range(30)],
        "image": [{"bytes": b"%d" % n, "path": None} for n in range(30)],
        "grid": np.arange(120).reshape(30, 2, 2),
        "tokens": [list(range(n % 4)) for n in range(30)],
    }
    dataset = datasets.Dataset.from_dict(columns, features)
    dataset.select(range(5)).save_to_disk("in", num_shards=2)  # Its files stay behind.
    dataset.save_to_disk("in", num_shards=3)
    return dataset


def test_a_saved_dataset_keeps_its_features(saved):
    import datasets

    cli("run --cpu 1 -i in --shards 4 -o out.hf --part-size 2kB", *python("b"))
    merged = datasets.load_from_disk("out.hf")
    assert merged.features == saved.features and merged.to_dict() == saved.to_dict()
    assert len(json.loads(Path("out.hf/state.json").read_text())["_data_files"]) > 1
    worker = python("{'e': np.ones((len(b['tokens']), 3), 'f4')}")
    cli("run --cpu 1 -i in --job j --columns tokens --keep-columns label,grid -o new.hf", *worker)
    merged = datasets.load_from_disk("new.hf")
    assert merged.features["label"] == saved.features["label"] and merged[29]["e"] == [1, 1, 1]
    assert merged.features["grid"] == saved.features["grid"]


def test_a_dataset_that_was_saved_again_is_a_changed_input(saved):
    cli("run --cpu 1 -i in", *python("b"))
    saved.select(range(3)).save_to_disk("in")
    assert "state.json changed" in cli("run --cpu 1", status=2)


def test_the_splits_of_a_dataset_dict_are_not_mixed(saved):
    import datasets

    datasets.DatasetDict(train=saved, test=saved.select([1])).save_to_disk("both")
    assert "--each" in cli("split both", status=2)
    cli("run --cpu 1 --each -i both/*/ -o out/{name}.hf", *python("b"))
    assert [len(datasets.load_from_disk(f"out/{name}.hf")) for name in ("train", "test")] == [30, 1]


def test_a_saved_dataset_is_loadable_or_refused():
    import datasets

    arrays = [
        pa.array(["a"]).dictionary_encode(),
        pa.array([1.5], pa.float16()),
        pa.array([datetime.datetime(2020, 1, 1)], pa.timestamp("ms", "UTC")),
        pa.array([decimal.Decimal("1.5")]),
        pa.array([datetime.timedelta(1)]),
        pa.array(["a"], pa.string_view()),
        pa.array([[{"a": 1}]], pa.large_list(pa.struct({"a": pa.int8()}))),
        pa.array([None]),
        pa.array([b"ab"], pa.binary(2)),
        pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    ]
    for number, array in enumerate(arrays):
        save("in.arrow", pa.table({"x": array, "y": [1]}), is_stream=True)
        line = (
            f"run --cpu 1 -i in.arrow --job j{number} -o {number}.hf --columns y --keep-columns x"
        )
        said = cli(line, *python("b"), status=2 if number > 7 else 0)
        if number > 7:
            assert "cannot hold" in said
        else:
            assert (
                datasets.load_from_disk(f"{number}.hf").data["x"].to_pylist() == array.to_pylist()
            )


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("is_nested", [False, True])
def test_more_categories_than_their_codes_can_number(shards, is_nested):
    batches = []
    for letter in "ab":
        names = [f"{letter}{number}" for number in range(100)]
        column = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), names)
        column = pa.ListArray.from_arrays(list(range(101)), column) if is_nested else column
        batches.append(pa.record_batch({"c": column}))
    with pa.ipc.new_stream("in.arrows", batches[0].schema) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    cli(f"run -i in.arrows -o out.parquet --shards {shards}", *python("b"))
    assert pq.read_table("out.parquet").to_pylist() == pa.Table.from_batches(batches).to_pylist()


@pytest.mark.slow
def test_a_saved_datasets_description_wins_and_its_caches_are_no_rows():
    import datasets

    dataset = datasets.Dataset.from_dict({"label": [0, 1], "image": [{"bytes": b"\xff"}] * 2})
    dataset.cast_column("label", datasets.ClassLabel(names=["a", "b"])).save_to_disk("all/one")
    info = Path("all/one/dataset_info.json")
    info.write_text(info.read_text().replace('"a"', '"cat"'))
    datasets.load_from_disk("all/one").map(lambda row: row)
    cli("trial -i all/one", *python("b"))
    cli("run -i all/one -o out.hf", *python("b"))
    assert datasets.load_from_disk("out.hf").features["label"].names == ["cat", "b"]
    for flags in ("", "--glob *.arrow"):
        assert "own folder" in cli(f"split all --format arrow --job j {flags}", status=2)
