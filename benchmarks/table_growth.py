"""Time and memory at ten times the rows, columns and row groups of a Parquet file.

A Python worker returns its batch, so every column is read, compared, stored and merged.
"""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import gpushard, report, workspace

#: For each thing that grows: the rows, columns and row groups at the smaller and the larger size.
SIZES = {
    "rows": [(1_000_000, 8, 16), (10_000_000, 8, 16)],
    "columns": [(200, 1_000, 2), (200, 10_000, 2)],
    "row groups": [(40_000, 8, 1_000), (400_000, 8, 10_000)],
}


def cost(folder, rows, columns, groups):
    values = pa.array(np.random.default_rng(0).normal(size=rows))
    table = pa.table({f"c{number}": values for number in range(columns)})
    pq.write_table(table, folder / "in.parquet", row_group_size=rows // groups)
    shutil.rmtree(folder / "gpushard-job", ignore_errors=True)
    found = gpushard(
        *("run", "-i", "in.parquet", "-o", "out.parquet", "--force", "--cpu", 2),
        *("--python", "same.py:same"),
        cwd=folder,
    )
    assert pq.read_table(folder / "out.parquet").equals(table)
    return found


def main(folder):
    (folder / "same.py").write_text("def same(batch):\n    return batch\n")
    for name, sizes in SIZES.items():
        small, large = (cost(folder, *size) for size in sizes)
        print(
            f"{name}: {small.seconds:.1f} s and {small.peak_mb:.0f} MB; "
            f"at ten times, {large.seconds:.1f} s and {large.peak_mb:.0f} MB"
        )
        report(f"time at ten times the {name}", large.seconds / small.seconds, most=12)
        report(f"memory at ten times the {name}", large.peak_mb / small.peak_mb, most=10)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
