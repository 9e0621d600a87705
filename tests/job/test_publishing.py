"""What makes a result count: it is on disk first, and its receipt is whole."""

import json
import os
from pathlib import Path

import pytest
from support.helpers import JOB, cli, read, rows


@pytest.mark.parametrize(("key", "value"), [("header_bytes", 9), ("records_out", 1)])
def test_a_receipt_that_was_altered_is_not_believed(key, value):
    data = rows(4)
    cli("run -i in.txt --shards 2 -- cat")
    path = JOB / "results/1/000001.0.json"
    path.write_text(json.dumps(json.loads(read(path)) | {key: value}))
    assert "its receipt is damaged" in cli("merge -o out", status=1)
    cli("run -o out")
    assert read("out") == data


@pytest.mark.parametrize("command", ["cat", "cp {input} {output_dir}/{shard}"])
def test_a_result_and_an_output_are_synced_before_they_are_published(monkeypatch, command):
    synced, published = set(), []
    sync, link, replace = os.fsync, os.link, os.replace

    def state(status):
        return status.st_ino, status.st_size

    def check(path):
        files = [one for one in (path, *path.rglob("*")) if one.is_file()]
        published.append(bool(files) and {state(one.stat()) for one in files} <= synced)

    def syncing(descriptor):
        sync(descriptor)
        synced.add(state(os.fstat(descriptor)))

    def linking(draft, path, **options):
        if Path(path).name.endswith(".0.json"):
            check(Path(path).with_name(json.loads(read(draft))["file"]))
        link(draft, path, **options)

    def replacing(draft, path):
        if Path(path).name == "out":
            check(Path(draft))
        replace(draft, path)

    for name, function in (("fsync", syncing), ("link", linking), ("replace", replacing)):
        monkeypatch.setattr(os, name, function)
    rows(4)
    cli(f"run -i in.txt -o out --shards 2 --expect nonempty -- {command}")
    assert published == [True] * 3
