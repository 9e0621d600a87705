"""3 million rows of an id and 16 floats through a small NumPy model, from CSV and from Parquet.

gpushard has two workers, and its time includes `split` and `merge`. The peers are a pyarrow loop in
one process, and Ray Data with order preserved. Ray's cluster is already running when its clock
starts, and needs root. Each writes Parquet, and the outputs are compared.
"""

import os
import shutil
import sys
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import HERE, gpushard, measure, report, workspace
from table_model import FEATURES

ROWS, GROUP = 3_000_000, 250_000
MODEL = HERE / "table_model.py"
LOCAL_RAY = HERE.parent / "tests/support/local-ray"


def make(path, rows):
    random = np.random.default_rng(1)
    schema = pa.schema({"id": pa.int64(), **dict.fromkeys(FEATURES, pa.float64())})
    kind = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with kind(path, schema) as writer:
        for start in range(0, rows, GROUP):
            features = random.normal(size=(len(FEATURES), GROUP)).round(6)
            writer.write_table(
                pa.table([np.arange(start, start + GROUP), *features], schema=schema)
            )
    os.sync()


def ours(source):
    shutil.rmtree(source.parent / "gpushard-job", ignore_errors=True)
    return gpushard(
        *("run", "-i", source, "-o", "ours.parquet", "--force", "--cpu", 2),
        *("--python", f"{MODEL}:score", "--columns", "2-", "--keep-columns", "id"),
        cwd=source.parent,
    )


def ray_data(source):
    shutil.rmtree(source.parent / "ray", ignore_errors=True)
    measure(
        *(LOCAL_RAY, "run", "time", "--format=%e", "--output=seconds"),
        *(sys.executable, MODEL, "ray", source, "ray"),
        cwd=source.parent,
        env={"LOCAL_RAY_PYTHON": sys.executable},
    )
    return float((source.parent / "seconds").read_text())


def compare(folder):
    found = pyarrow.parquet.read_table(folder / "ours.parquet")
    assert np.array_equal(found["id"], np.arange(ROWS))
    for peer in ("loop.parquet", "ray"):
        theirs = pyarrow.parquet.read_table(folder / peer).sort_by("id")
        assert np.allclose(found["score"], theirs["score"], atol=1e-6)


def main(folder):
    for source in (folder / "in.csv", folder / "in.parquet"):
        make(source, ROWS)
        costs, loops = [], []
        for _ in range(5):
            costs.append(ours(source))
            loops.append(measure(sys.executable, MODEL, "loop", source, "loop.parquet", cwd=folder))
        own, loop = (median(cost.seconds for cost in some) for some in (costs, loops))
        ray = min(ray_data(source) for _ in range(2))
        compare(folder)
        print(
            f"{source.name}: gpushard {own:.2f} s and the loop {loop:.2f} s (medians of 5, in turn)"
        )
        print(f"{source.name}: Ray Data {ray:.1f} s (the better of 2)")
        report("speed over Ray Data's", ray / own, least=4)
        report("speed over the loop's", loop / own, least=1.6)
        make(source, 10 * ROWS)
        small, large = max(cost.peak_mb for cost in costs), ours(source)
        print(f"peak {small:.0f} MB; ten times: {large.peak_mb:.0f} MB, {large.seconds:.1f} s")
        report("memory at ten times the rows", large.peak_mb / small, most=1.25)
        source.unlink()


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
