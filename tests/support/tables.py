"""Read an output with its format's own library."""

import csv
import gzip
import json
import subprocess
from pathlib import Path

import pyarrow.parquet as pq


def text_of(name):
    if name.endswith(".zst"):
        return subprocess.check_output(["zstd", "-dc", name]).decode()
    return (gzip.decompress if name.endswith(".gz") else bytes)(Path(name).read_bytes()).decode(
        "utf-8-sig"
    )


def table_of(name):
    """Rows as lists: of typed values where the format has types, and of text otherwise."""
    if name.endswith(".parquet"):
        return [list(row.values()) for row in pq.read_table(name).to_pylist()]
    lines = text_of(name).splitlines(keepends=True)
    if ".jsonl" in name:
        return [list(json.loads(line).values()) for line in lines]
    return list(csv.reader(lines, delimiter="," if ".csv" in name else "\t"))
