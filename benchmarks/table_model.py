"""A small NumPy model over a table, and the two peers that `tables.py` times gpushard against.

As a script: `table_model.py loop|ray INPUT OUTPUT`.
"""

import os
import sys

import numpy as np

FEATURES = [f"x{number}" for number in range(16)]
BATCH = 4096
_random = np.random.default_rng(0)
_HIDDEN = _random.normal(size=(16, 64)).astype("float32") / 4
_LAST = _random.normal(size=64).astype("float32") / 8


def score(columns):
    features = np.stack([columns[name] for name in FEATURES], axis=1, dtype="float32")
    return {"score": 1 / (1 + np.exp(-np.tanh(features @ _HIDDEN) @ _LAST))}


def _with_id(columns):
    return {"id": columns["id"], **score(columns)}


def loop(source, output):
    """What a careful user writes by hand: stream batches in and out, with pyarrow's defaults."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    if source.endswith(".csv"):
        batches = pyarrow.csv.open_csv(source)
    else:
        batches = pyarrow.parquet.ParquetFile(source).iter_batches(BATCH)
    schema = pa.schema({"id": pa.int64(), "score": pa.float32()})
    with pyarrow.parquet.ParquetWriter(output, schema) as writer:
        for batch in batches:
            columns = {name: batch[name].to_numpy() for name in batch.schema.names}
            writer.write_table(pa.table(_with_id(columns)))


def ray_data(source, output):
    """On the cluster that RAY_ADDRESS names."""
    import ray

    ray.init(os.environ["RAY_ADDRESS"])
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    read = ray.data.read_csv if source.endswith(".csv") else ray.data.read_parquet
    rows = read(os.path.abspath(source)).map_batches(_with_id, batch_size=BATCH)
    rows.write_parquet(os.path.abspath(output))


if __name__ == "__main__":
    {"loop": loop, "ray": ray_data}[sys.argv[1]](*sys.argv[2:])
