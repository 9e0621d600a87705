"""HDF5 and .npy, as inputs and as outputs."""

import json
import os
import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import COPY, function, load, save
from support.helpers import JOB, cli, rows, write
from support.places import PUBLIC

import gpushard
from gpushard.job import plan
from gpushard.job.paths import Job


@pytest.mark.public_data
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("hdf5/*")), ids=lambda path: path.name)
def test_real_files_pass_through_unchanged(path):
    original = load(path)
    aligned = len({len(array) for array in original.values()}) == 1
    for number, names in enumerate([list(original)] if aligned else [[name] for name in original]):
        for shards, worker in ((1, {"command": COPY}), (3, {"command": ["cat"]}), (7, {})):
            flags = {"job": f"job{number}-{shards}", "output": f"{number}-{shards}.h5"}
            worker = worker or {"python": function("batch")}
            gpushard.run(input=path, dataset=names, shards=shards, **flags, **worker)
            merged = load(flags["output"])
            assert len(merged) == len(names)
            for name in names:
                assert_array_equal(merged.get(name, merged.get("output")), original[name])


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["command", "python"])
def test_awkward_types_and_filters(worker):
    ragged = np.empty(50, h5py.vlen_dtype("i4"))
    ragged[:] = [np.arange(n % 3 + 1, dtype="i4") for n in range(50)]
    data = {
        "group/compound": np.array([(n, [n, 0.5], b"ab") for n in range(50)], ">i2, 2f4, S3"),
        "text": np.array([f"é{n}".encode() for n in range(50)], h5py.string_dtype()),
        "fixed": np.array([b"x" * (n % 4) for n in range(50)]),
        "big": np.arange(300, dtype=">f8").reshape(50, 2, 3),
        "flags": np.arange(50) % 2 == 0,
    }
    with h5py.File("in.h5", "w", userblock_size=512) as file:
        for name, array in data.items():
            file.create_dataset(name, data=array, **({} if name == "text" else hdf5plugin.Zstd()))
        file["ragged"] = ragged
        file["big"].attrs["unit"] = "pA"
    flags = {"command": COPY} if worker == "command" else {"python": function("batch")}
    gpushard.run(input="in.h5:/", output="out.h5", shards=4, batch_size=5, **flags)
    merged = load("out.h5")
    assert [row.tolist() for row in merged.pop("ragged")] == [row.tolist() for row in ragged]
    assert merged.keys() == data.keys()
    for name, array in data.items():
        assert_array_equal(merged[name], array)
    with h5py.File("out.h5") as file:
        assert json.loads(file.attrs["gpushard_inputs"])[0]["path"].endswith("in.h5")
        assert file.attrs["gpushard_shards"] == 4 and not file["big"].is_virtual
        assert worker == "python" or file["big"].attrs["unit"] == "pA"


@pytest.mark.slow
@pytest.mark.parametrize("worker", [["cat"], COPY, None])
def test_several_npy_files_are_one_dataset(worker):
    data = np.arange(2_400_000, dtype="f4").reshape(-1, 3, 4)
    np.save("a.npy", np.asfortranarray(data[:7]))
    np.save("b.npy", data[7:].astype(">f4"))
    flags = {"python": None if worker else function("batch"), "batch_size": 30_000}
    gpushard.run(worker, input=["a.npy", "b.npy"], output="out.npy", shards=2, **flags)
    assert_array_equal(np.load("out.npy"), data)


def test_shards_follow_chunks_where_there_are_enough():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=np.zeros(1050), chunks=(100,))
    gpushard.split("in.h5", shards=4)
    assert [shard.start for shard in plan.load(Job.at(JOB)).shards] == [0, 200, 500, 800]
    assert gpushard.split("in.h5", job="default") == 11
    assert gpushard.split("in.h5", job="many", shards=30) == 30
    assert not (JOB / "prepared").exists()


def test_a_linked_file_is_watched_too():
    save("far.h5", x=np.arange(9))
    save("in.h5", x=h5py.ExternalLink("far.h5", "x"), broken=h5py.SoftLink("/nowhere"))
    cli("run -i in.h5 -o out.npy --python", function("batch * 2"))
    assert_array_equal(np.load("out.npy"), np.arange(9) * 2)
    save("far.h5", x=np.arange(9) + 1)
    assert "far.h5 changed" in cli("run -i in.h5", status=2)
    assert "broken link" in cli("split in.h5:/broken --job other", status=2)


def test_a_virtual_dataset_with_a_missing_source_is_refused():
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4,))
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert "gone.h5" in cli("split in.h5", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.h5", "several datasets: /a (4,), /b (5, 2), /none (0,)"),
        ("in.h5:/c", "Its datasets are"),
        ("in.h5 --dataset a --dataset b", "a has 4, b has 5"),
        ("in.h5:/none", "empty"),
        ("in.h5:/a in.h5:/b", "cannot form one dataset"),
        ("in.h5:/a --group-by 1", "--group-by does not apply"),
        ("in.h5:/a in.txt", "of one kind"),
        ("cut.h5", "cut off"),
        ("cut.npy", "cut off"),
        ("objects.npy", "cannot be read"),
    ],
)
def test_unusable_arrays(words, message):
    save("in.h5", a=np.zeros(4), b=np.zeros((5, 2)), none=np.zeros(0))
    rows(), np.save("cut.npy", np.zeros(99)), np.save("objects.npy", np.array([{}]))
    os.truncate("cut.npy", 200), write("cut.h5", Path("in.h5").read_bytes()[:900])
    assert message in cli(f"split {words}", status=2)


@pytest.mark.slow
def test_a_commands_arrays_are_counted():
    np.save("in.npy", np.arange(9))
    script = "import numpy as np; np.save('{output}', np.load('{input}')[1:])"
    said = cli("run -i in.npy --shards 3 --retries 0 --", sys.executable, "-c", script, status=1)
    assert "2 rows in output for 3 records" in said
    cli("run --expect nonempty -o out.npy")
    assert np.load("out.npy").tolist() == [1, 2, 4, 5, 7, 8]
    assert "cut off" in cli("run --restart --retries 0 -- head -c -4", status=1)


@pytest.mark.slow
def test_a_batch_changed_in_place_is_fresh_after_running_out_of_memory():
    np.save("in.npy", np.arange(8))
    write(
        "w.py",
        "def f(x):\n    x += 1\n    if len(x) > 2:\n        raise MemoryError\n    return x\n",
    )
    cli("run -i in.npy --shards 1 -o out.npy --python w.py:f")
    assert np.load("out.npy").tolist() == list(range(1, 9))


@pytest.mark.parametrize(
    ("name", "marked", "attribute", "message"),
    [
        ("df/table", "df", {"pandas_type": b"frame_table"}, "a pandas table"),
        ("X/data", "X", {"encoding-type": "csr_matrix"}, "a sparse matrix"),
        ("m", "m", {"MATLAB_class": b"double"}, "[3, 2] is stored as [2, 3]"),
        ("m", "m", {"rhdf5-NA.OK": 1}, "rhdf5"),
        ("matrix", "/", {"LOOM_SPEC_VERSION": "3"}, "a loom file"),
    ],
)
def test_another_programs_layout_is_refused_by_name(name, marked, attribute, message):
    with h5py.File("in.h5", "w") as file:
        file[name] = np.zeros((2, 3))
        file[marked].attrs.update(attribute)
    for words in ("in.h5", f"in.h5:/{name}", "in.h5:/"):
        assert message in cli(f"split {words}", status=2)
    assert "2 rows" in cli("split in.h5 --as-stored")
