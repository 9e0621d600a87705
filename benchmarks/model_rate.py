"""`--model` on an HDF5 file, against `predict_on_batch` over arrays that are already in memory.

Both have every core and the same batches. gpushard's time is that between its first and last
shards' records, so it holds reading, writing, checking and publishing, but not start-up.
"""

import os
import time
from statistics import median

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # as gpushard's workers have it
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import h5py
import keras
import numpy as np
from common import gpushard, report, workspace

BATCH, SHARDS, ROWS = 256, 10, 256 * 1000


def main(folder):
    layers = keras.layers
    convolutions = [layers.Conv1D(width, 5, strides=2, activation="relu") for width in (32, 64, 64)]
    head = [layers.GlobalAveragePooling1D(), layers.Dense(2, name="call")]
    model = keras.Sequential([keras.Input((360, 1)), *convolutions, *head])
    model.save(folder / "model.keras")
    data = np.random.default_rng(0).random((ROWS, 360, 1), "f4")
    with h5py.File(folder / "in.h5", "w") as file:
        file["signals"] = data
    model.predict_on_batch(data[:BATCH])
    ours, theirs = [], []
    for job in range(3):
        began = time.perf_counter()
        calls = [model.predict_on_batch(data[at : at + BATCH]) for at in range(0, ROWS, BATCH)]
        theirs.append(ROWS / (time.perf_counter() - began))
        flags = ["-i", "in.h5", "-o", f"{job}.npy", "--job", job, "--shards", SHARDS, "--cpu", 1]
        gpushard("run", *flags, "--model", "model.keras", cwd=folder)
        times = [path.stat().st_mtime for path in folder.glob(f"{job}/results/1/*.json")]
        ours.append(ROWS * (SHARDS - 1) / SHARDS / (max(times) - min(times)))
        np.testing.assert_allclose(np.load(folder / f"{job}.npy"), np.concatenate(calls), atol=1e-5)
    print(f"gpushard {median(ours):,.0f} rows/s, the loop {median(theirs):,.0f} (medians of 3)")
    report("share of the loop's rate", median(ours) / median(theirs), least=0.95)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
