"""Peak memory of the largest process in split, run and merge, at one and ten times the data."""

import gzip
import shutil

import h5py
import numpy as np
from common import HERE, gpushard, report, workspace

from gpushard.commands.demo import simulate
from gpushard.formats import npy

TEXT = "".join(simulate.rows(3700, seed=0)).encode()  # 10 MB
ROWS = np.random.default_rng(0).random((25_000, 100), "f4")  # 10 MB


def write_text(path, blocks):
    block = gzip.compress(TEXT, 1) if path.suffix == ".gz" else TEXT
    with open(path, "wb") as file:
        file.writelines([block] * blocks)


def write_npy(path, blocks):
    with open(path, "wb") as file:
        npy.write_header(file, ROWS.dtype, (blocks * len(ROWS), 100))
        file.writelines([ROWS.tobytes()] * blocks)


def write_hdf5(path, blocks):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (blocks * len(ROWS), 100), "f4", chunks=(1000, 100))
        for block in range(blocks):
            dataset[block * len(ROWS) : (block + 1) * len(ROWS)] = ROWS


def write_folder(path, blocks):
    for block in range(blocks):
        (path / str(block)).mkdir(parents=True)
        for number in range(500):
            (path / str(block) / f"{block}-{number}").write_bytes(b"x")


def peak(folder, name, write, blocks):
    folder.mkdir()
    write(folder / name, blocks)
    flags = ["-i", name, "-o", f"out-{name}", "--shards", 4, "--cpu", 2]
    cost = gpushard("run", *flags, "--python", f"{HERE}/sleeper.py:nothing", cwd=folder)
    shutil.rmtree(folder)
    return cost.peak_mb


if __name__ == "__main__":
    writers = {"in.tsv": write_text, "in.gz": write_text, "in.npy": write_npy, "in.h5": write_hdf5}
    with workspace() as folder:
        for name, write in {**writers, "folder": write_folder}.items():
            small, large = (peak(folder / "work", name, write, blocks) for blocks in (20, 200))
            report(f"{name}: {large:.0f} MB over {small:.0f} MB", large / small, most=1.2)
