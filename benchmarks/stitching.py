"""`merge --labels` on a generated volume, against copying the same tiles into the same output.

The objects are boxes of 37 x 41 x 43 voxels. Tiles are 128 cubed, with a halo of 4. Needs 6 GB.
"""

import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
from common import HERE, gpushard, measure, report, workspace

from gpushard.formats import npy
from gpushard.job import plan
from gpushard.job.paths import Job

SIDES = (37, 41, 43)


def segment(tile):
    """Ids that count from 1 in each tile."""
    ids = np.cumsum(np.bincount(tile.ravel()) > 0).astype("u2")
    return ids[tile]


def copy():
    grid = plan.load(Job.at("gpushard-job")).grid
    results = sorted(Path("gpushard-job/results/1").glob("*-*"))
    with h5py.File("copy.h5", "w") as file:
        data = file.create_dataset("data", grid.shape, "u2", chunks=(64,) * 3, compression="gzip")
        for index, path in enumerate(results):
            data[grid.core(index).slices] = np.load(path)[
                grid.core(index).slices_within(grid.box(index))
            ]


def trial(folder, side):
    folder.mkdir()
    z, y, x = (np.arange(side) // length for length in SIDES)
    with open(folder / "in.npy", "wb") as file:
        npy.write_header(file, np.dtype("u2"), (side,) * 3)
        plane = y[:, None] * 32 + x + 1
        file.writelines((plane + layer * 1024).astype("u2").tobytes() for layer in z)
    flags = ["-i", "in.npy", "--tile", 128, "--halo", 4, "--cpu", 2]
    gpushard("run", *flags, "--python", f"{HERE}/stitching.py:segment", cwd=folder)
    plain = measure(sys.executable, HERE / "stitching.py", "copy", cwd=folder)
    ours = gpushard("merge", "--labels", "-o", "out.h5", cwd=folder)
    with h5py.File(folder / "out.h5") as file:
        objects = int(file["data"][-1].max())
        assert objects == (z[-1] + 1) * (y[-1] + 1) * (x[-1] + 1)
    print(
        f"{side} cubed, {objects:,} objects: merge {ours.seconds:.1f} s and {ours.peak_mb:.0f} MB, "
        f"copy {plain.seconds:.1f} s"
    )
    shutil.rmtree(folder)
    return ours, plain


if __name__ == "__main__" and sys.argv[1:] == ["copy"]:
    copy()
elif __name__ == "__main__":
    with workspace() as folder:
        (small, _), (large, plain) = (trial(folder / "work", side) for side in (512, 1024))
        report("MB", large.peak_mb, most=1000)
        report("merge over copy", large.seconds / plain.seconds, most=3)
        report("time a voxel, 1024 over 512 cubed", large.seconds / small.seconds / 8, most=1.2)
