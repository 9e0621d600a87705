"""Inputs and outputs by URL, against a real S3 server on loopback."""

import gzip
import io
import random
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore
from support import s3
from support.helpers import (
    JOB,
    cli,
    finish,
    leftovers,
    lines,
    python,
    rows,
    sh,
    start,
    tree,
    wait_for,
    write,
)
from support.tars import samples, write_samples

from gpushard.base.remote import stores, streams

pytestmark = pytest.mark.slow


def table_of(count):
    texts = [random.Random(number).randbytes(200).hex() for number in range(count)]
    return pa.table({"id": range(count), "text": texts, "nested": [{"a": [1]}] * count})


def make_text(name):
    write(name, "id,note\n" + "".join(f'{number},"two\nlines"\n' for number in range(90_000)))


def make_parquet(name):
    pq.write_table(table_of(4000), name, row_group_size=300)


def make_arrow(name):
    new = pa.ipc.new_stream if name.endswith("s") else pa.ipc.new_file
    with new(name, table_of(1).schema) as writer:
        writer.write_table(table_of(4000), 300)


def make_hive(name):
    table = table_of(60).append_column("year", pa.array([2020, 2021] * 30))
    pq.write_to_dataset(table, name, partition_cols=["year"], basename_template="p{i}.parquet")


def make_saved_dataset(name):
    import datasets

    datasets.Dataset(table_of(2500)).save_to_disk(name, num_shards=2)


def make_folder(name):
    for path in ("2.jpg", "2.txt", "10.jpg", "a b/é#+%.jpg", ".hidden", "empty.txt"):
        write(f"{name}/{path}", "" if "empty" in path else path)


def make_hdf5(name):
    with h5py.File(name, "w") as file:
        file["x"] = np.arange(60).reshape(20, 3)
        file["y"] = np.arange(7)


def make_zarr(name):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": name}}
    array = tensorstore.open(spec, create=True, dtype="uint8", shape=(8, 8)).result()
    array[...] = np.arange(64, dtype="u1").reshape(8, 8)


NAMES = "[f'{p.parent.name}/{p.name} {p.read_text()}' for p in b]"
#: For each input: what makes it, its flags, the worker, the output, and whether it is copied.
INPUTS = {
    "in.csv": (make_text, "", "b", "out.csv", False),
    "in.parquet": (make_parquet, "--columns id,nested --keep-columns text", "b", "o.jsonl", False),
    "in.arrow": (make_arrow, "", "b", "out.jsonl", False),
    "in.arrows": (make_arrow, "", "b", "out.jsonl", False),
    "hive": (make_hive, "--format parquet", "b", "out.parquet", False),
    "saved": (make_saved_dataset, "", "b", "out.hf", False),
    "in.tar": (
        lambda n: write_samples(n, samples(40, size=9000)),
        "--format webdataset --files",
        "b",
        "o",
        False,
    ),
    "folder": (make_folder, "--keep-columns path", NAMES, "out.tsv", False),
    "files": (make_folder, "--files", "[p.read_bytes() for p in b]", "out", False),
    "stems": (make_folder, "--group-by stem", "b", "out.parquet", False),
    "in.txt.gz": (lambda n: write(n, gzip.compress(rows().encode())), "", "b", "out.txt", True),
    "in.h5": (make_hdf5, "--dataset x", "b", "out.npy", True),
    "in.zarr": (make_zarr, "--tile 4", "b + 1", "out.zarr", True),
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_remote_run_equals_a_local_run(bucket, name):
    make, flags, expression, output, is_copied = INPUTS[name]
    make(name)
    flags += "" if "--tile" in flags else " --shards 3"
    worker = python(expression)
    cli(f"run --cpu 1 -i {name} -o {output} --job local {flags}", *worker)
    line = f"run --cpu 1 -i {bucket.upload(name)} -o {bucket}/{output} {flags}"
    assert ("into the job folder, once" in cli(line, *worker)) == is_copied
    if Path(output).is_file():
        assert bucket.get(output) == Path(output).read_bytes()
    elif name == "in.zarr":  # Its attributes name the input.
        assert bucket.tree(output) | {".zattrs": b""} == tree(output) | {".zattrs": b""}
    else:
        assert {"_SUCCESS": b""} | bucket.tree(output) == {"_SUCCESS": b""} | tree(output)
    assert "already holds" in cli(line, *worker)
    assert not leftovers() or not any(map(tree, leftovers()))
    assert not any(s3.SECRET.encode() in content for content in tree(JOB).values())


def test_a_listing_of_more_than_a_thousand_objects(bucket):
    bucket.client.pipe({f"{bucket}/in/{number}.txt": b"%d" % number for number in range(1100)})
    cli(f"run --cpu 1 -i {bucket}/in -o out.txt", *python("[p.read_text() for p in b]"))
    assert lines("out.txt") == list(map(str, range(1100)))
    cli(f"split {bucket}/in/*.txt --job j --shards 1100")
    assert "1,100 shards" in cli(f"split {bucket}/in/*.txt --job j --shards 1100")


def test_each_byte_is_fetched_about_once(bucket, monkeypatch):
    images = [random.Random(number).randbytes(50_000) for number in range(400)]
    pq.write_table(pa.table({"jpg": images}), "in.parquet", row_group_size=100)
    bucket.upload("in.parquet")
    bucket.client.pipe({f"{bucket}/in/{n}.jpg": image for n, image in enumerate(images[:80])})
    for name, count in (("in.parquet", 400), ("in", 80)):
        with closing(s3.Proxy(bucket.server.port)) as proxy:
            for variable, value in s3.client_environment(proxy.endpoint).items():
                monkeypatch.setenv(variable, value)
            stores.disconnect()
            line = f"run --cpu 1 -i {bucket}/{name} -o {count}.txt --job {count} --shards 4"
            cli(line, *python("[1] * len(b['jpg'] if isinstance(b, dict) else b)"))
        assert 1 < proxy.fetched / (count * 50_000) < 1.1


def test_threads_share_one_connection(bucket):
    assert (
        len(set(stores.concurrently(lambda _: id(stores.connect(str(bucket))[0]), range(64)))) == 1
    )


def test_patterns_samples_sheets_and_trials(bucket):
    for name in ("liver", "brain"):
        bucket.put(f"in/{name}/reads.txt", f"{name}\n")
    cli(f"run --cpu 1 --each -i {bucket}/in -o {bucket}/out/{{name}}.txt", *python("b"))
    assert bucket.tree("out") == {"brain.txt": b"brain\n", "liver.txt": b"liver\n"}
    cli(f"run --cpu 1 -i {bucket}/in/*/r*.txt -o all.txt --job j", *python("b"))
    assert lines("all.txt") == ["brain", "liver"]
    write("sheet.csv", f"name,path\nx,{bucket}/in/liver/\n")
    cli("run --cpu 1 --sheet sheet.csv -o {name}.txt --job k", *sh("cat {input}/*"))
    assert lines("x.txt") == ["liver"]
    cli(f"trial --cpu 1 -i {bucket.put('rows.txt', rows())} -o {bucket}/o.txt", *python("b"))


def test_results_that_name_a_temporary_copy_get_a_warning(bucket):
    bucket.put("in/a.jpg", "a")
    said = cli(f"run --cpu 1 -i {bucket}/in -o out.txt", *python("[str(p) for p in b]"))
    assert "--keep-columns path" in said


def test_what_is_missing_or_denied_is_named(bucket, monkeypatch):
    url = bucket.put("in.txt", rows())
    assert "The bucket absent" in cli("split s3://absent/in.txt", status=2)
    assert "The bucket absent" in cli("split s3://absent/*.txt", status=2)
    assert "does not exist" in cli(f"split {url}2", status=2)
    run = "run --cpu 1 -i in.txt -o"
    assert "The bucket absent" in cli(f"{run} s3://absent/out.txt", *python("b"), status=2)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.READER_KEY)
    stores.disconnect()
    said = cli(f"{run} {bucket}/out.txt", *python("b"), status=2)
    assert f"Access to {bucket}/out.txt is denied" in said and not JOB.exists()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert f"Access to {url} is denied" in cli(f"split {url}", status=2)


@pytest.mark.parametrize(
    "flags",
    [
        "-i s3://key:secret@bucket/in.txt",
        "-i https://secret@127.0.0.1:1/in.txt",
        "-i in.txt -o s3://bucket/out.txt?X-Amz-Signature=secret",
        "-i in.txt --job s3://key:secret@bucket/job",
        "-i zip::s3://bucket/in.zip",
        "-i in.txt -o s3://bucket",
        "-i unknown://bucket/in.txt",
    ],
)
def test_urls_that_are_refused_without_a_request(flags):
    rows()
    assert "secret" not in cli(f"run --cpu 1 {flags}", *python("b"), status=2)
    assert not JOB.exists()


@pytest.mark.parametrize("name", ["in/9.txt", "in"])
def test_an_object_that_is_replaced_in_mid_run_is_refused(bucket, name):
    for number in range(10):
        bucket.put(f"in/{number}.txt", rows())
    worker = f"""
        import os, s3fs
        def f(batch):
            if not os.environ.get("IS_SECOND"):
                client = s3fs.S3FileSystem(skip_instance_cache=True)
                client.pipe("{bucket}/in/9.txt", b"new00000\\n" * 40)
            return [1] * len(batch)
    """
    write("w.py", worker)
    line = f"run --cpu 1 -i {bucket}/{name} -o out.txt --shards 10 --python w.py:f"
    assert "in/9.txt changed after it was split" in cli(line, status=2)
    assert "in/9.txt changed after it was split" in cli(line, status=2)
    cli(f"{line} --rerun-changed", env={"IS_SECOND": "1"})
    assert len(lines("out.txt")) == (10 if name == "in" else 40)


def test_a_copied_input_is_pinned_too_and_new_objects_are_reported(bucket):
    make_hdf5("in.h5")
    cli(f"run --cpu 1 -i {bucket.upload('in.h5')}:/x -o out.npy", *python("b"))
    bucket.put("in.h5", "other")
    assert "in.h5 changed after it was split" in cli("run --cpu 1", status=2)
    assert "earlier version" in cli("merge -o again.npy")
    bucket.put("in/1.jpg", "a")
    line = f"run --cpu 1 -i {bucket}/in -o {bucket}/in/out.txt --job j"
    cli(line, *python("[p.name for p in b]"))
    bucket.put("in/2.jpg", "b")
    assert "1 file appeared" in cli(line)
    cli(f"{line} --rerun-changed")
    assert bucket.get("in/out.txt") == b"1.jpg\n2.jpg\n"


def test_someone_else_s_output_is_not_replaced_without_force(bucket):
    make_parquet("in.parquet")
    cli(f"run --cpu 1 -i {bucket.upload('in.parquet')}", *python("b"))
    bucket.put("out.csv", "theirs")
    bucket.put("out/part-000099.parquet", "theirs")
    bucket.put("out-2/kept", "theirs")
    for output in ("out.csv", "out/"):
        assert "--force" in cli(f"merge -o {bucket}/{output}", status=2)
        cli(f"merge -o {bucket}/{output} --force")
    cli(f"merge -o {bucket}/out/ --part-size 500kB")
    cli(f"merge -o {bucket}/out/ --part-size 5MB")
    assert list(bucket.tree("out")) == ["_SUCCESS", "part-000000.parquet"]
    assert list(bucket.tree().values()).count(b"theirs") == 2
    bucket.put("out.csv", "edited")
    assert "--force" in cli(f"merge -o {bucket}/out.csv", status=2)
    assert "holds the input" in cli(f"merge -o {bucket}/ --force", status=2)


@pytest.mark.processes
@pytest.mark.parametrize(("output", "flags"), [("out.parquet", ""), ("out/", "--part-size 100kB")])
def test_a_merge_that_is_killed_in_mid_upload_leaves_no_output(bucket, output, flags, monkeypatch):
    make_parquet("in.parquet")
    cli("run --cpu 1 -i in.parquet", *python("b"))
    line = f"merge -o {bucket}/{output} {flags}"
    with closing(s3.Proxy(bucket.server.port)) as proxy, monkeypatch.context() as patch:
        for name, value in s3.client_environment(proxy.endpoint).items():
            patch.setenv(name, value)
        proxy.stall_after = 800_000
        merge = start(line)
        assert proxy.is_stalled.wait(300)
        merge.kill()
        merge.wait()
    assert bucket.tree() == {}
    cli(line)
    parts = [content for name, content in bucket.tree().items() if name.endswith(".parquet")]
    merged = pa.concat_tables(pq.read_table(io.BytesIO(part)) for part in parts)
    assert merged.to_pylist() == table_of(4000).to_pylist() and not leftovers()


def test_a_merge_that_stops_between_its_commits_is_unmarked_and_is_resumed(bucket, monkeypatch):
    from gpushard.base.remote.writing import Upload

    make_parquet("in.parquet")
    cli("run --cpu 1 -i in.parquet", *python("b"))
    line = f"merge -o {bucket}/out/ --part-size 300kB"
    commit = Upload.commit
    with monkeypatch.context() as patch:
        patch.setattr(Upload, "commit", lambda self: 1 / ("0002" not in self._url) and commit(self))
        with pytest.raises(ZeroDivisionError):
            cli(line)
    assert bucket.tree("out") and "_SUCCESS" not in bucket.tree("out")
    cli(line)
    cli("merge -o out/ --part-size 300kB")
    assert bucket.tree("out") == tree("out")


@pytest.mark.parametrize("name", ["state.json", "attributes.json"])
def test_a_workers_file_is_not_taken_for_the_mark_of_completion(monkeypatch, name):
    from gpushard.base.remote.writing import Upload

    write(f"in/{name}", "{}")
    write("in/other.txt", "text")
    committed = []
    commit = Upload.commit

    def record_commit(upload):
        commit(upload)
        committed.append(sorted(tree("out")))

    monkeypatch.setattr(Upload, "commit", record_commit)
    line = f"run --cpu 1 -i in --files -o file://{Path.cwd()}/out"
    cli(line, *python("[p.read_bytes() for p in b]"))
    assert tree("out") == tree("in") | {"_SUCCESS": b""}
    assert ["_SUCCESS" in names for names in committed] == [False, False, True]


@pytest.mark.processes
def test_a_server_that_is_killed_and_comes_back(s3_server, tmp_path, monkeypatch):
    server = s3.Server(tmp_path / "server").start()
    try:
        for name, value in s3.client_environment(server.endpoint).items():
            monkeypatch.setenv(name, value)
        url = s3.Bucket(server).put("in.txt", rows(400))
        gate = "cat; touch at-$1; while [ $1 = 2 ] && [ ! -e killed ]; do sleep 0.05; done"
        line = f"run --cpu 1 -i {url} -o out.txt --shards 8 --shards-per-start 1"
        run = start(line, *sh(gate))
        wait_for(Path("at-2").exists)
        server.kill()
        Path("killed").touch()
        assert f"The storage of {url} failed" in finish(run, 1).stderr
        server.start()
        Path("at-0").unlink()
        cli(line, *sh(gate))
    finally:
        server.kill()
    assert lines("out.txt") == lines("in.txt") and not Path("at-0").exists()


def test_another_scheme_is_pinned_by_time():
    rows()
    url = f"file://{Path.cwd()}"
    cli(f"run --cpu 1 -i {url}/in.txt -o {url}/new/out.txt", *python("b"))
    assert lines("new/out.txt") == lines("in.txt")
    edit = sh("cat; sed -i s/row/wor/ in.txt")
    assert "changed after" in cli(f"run --cpu 1 -i {url}/in.txt --job j", *edit, status=2)


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_gives_the_right_bytes_and_fetches_announced_ones_once(seed, monkeypatch):
    monkeypatch.setattr(streams, "_FIRST_PIECE_BYTES", 10)
    monkeypatch.setattr(streams, "_MAX_PIECE_BYTES", 40)
    monkeypatch.setattr(streams, "_MAX_AHEAD_BYTES", 200)
    monkeypatch.setattr(streams, "_REREAD_BYTES", 50)
    chance = random.Random(seed)
    data = chance.randbytes(5000)
    edges = sorted(chance.sample(range(5000), 40))
    ranges = [range(*pair) for pair in pairwise(edges)]
    order = [ranges[first : first + 3] for first in range(0, 39, 3)]
    fetched = []

    def fetch(start, stop):
        fetched.extend(range(start, stop))
        return data[start:stop]

    stream = streams.RangeStream(fetch, len(data), order)
    for step in map(list, order):
        while step:
            unread = step.pop(chance.randrange(len(step)))
            part = unread[: chance.randint(1, 30)]
            stream.seek(part.start)
            assert stream.read(len(part)) == data[part.start : part.stop]
            step += [unread[len(part) :]] if part != unread else []
    assert sorted(fetched) == list(range(edges[0], edges[-1]))
    for offset in chance.sample(range(5000), 20):
        stream.seek(offset)
        assert stream.read(300) == data[offset : offset + 300]


@pytest.mark.parametrize(
    "flags", ["-i in.txt -o file://{0}/in.txt", "-i file://{0}/in.txt -o in.txt"]
)
def test_an_input_is_not_replaced_under_another_spelling(flags):
    rows()
    line = f"run {flags.format(Path.cwd())} --force -- tr a-z A-Z"
    assert "is an input" in cli(line, status=2) and lines("in.txt")[0] == "row00000"


def test_another_name_for_the_scheme_a_final_slash_and_an_unwatched_object(bucket):
    url = bucket.put("in.txt", "abc\n")
    line = f"run --cpu 1 -i {url} -o {url.replace('s3:', 's3a:')} --force -- cat"
    assert "holds the input" in cli(line, status=2)
    assert "does not exist" in cli(f"split {url}/ --allow-empty", status=2)
    assert f"{url} is not watched" in cli(f"run --cpu 1 -i {url} -- sh -c cat {url}")


def test_an_index_is_downloaded_beside_its_file_and_a_folders_marker_is_no_record(bucket):
    for name in ("a.bam", "a.bam.bai", "b.bam"):
        bucket.put(f"in/{name}", name)
    bucket.put("in/sub_$folder$", "")
    cli(f"run --cpu 1 -i {bucket}/in --glob *.bam -o out.txt", *sh("cat {input}/*; echo"))
    assert lines("out.txt") == ["a.bama.bam.bai", "b.bam"]
    assert "Found 3 files" in cli(f"split {bucket}/in --job j")
