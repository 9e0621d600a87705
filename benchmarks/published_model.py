"""A published SavedModel (from the basic-pitch wheel), sharded, against one unsharded call.

The input is tones with noise. Batches of three are used: in TensorFlow alone too, a batch of one
takes other kernels and moves this model's results in the fourth decimal.
"""

import os

# The same kernels on both sides: this model takes logarithms of values near zero.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

import h5py
import numpy as np
import tensorflow as tf
from common import basic_pitch, gpushard, report, tones, workspace


def main(folder):
    path, rows = basic_pitch(folder) / "nmp", tones(21)
    np.save(folder / "in.npy", rows)
    flags = ["-i", "in.npy", "-o", "out.h5", "--shards", 7, "--cpu", 1, "--batch-size", 3]
    gpushard("run", *flags, "--model", path, cwd=folder)
    model = tf.saved_model.load(str(path))
    call = model.signatures["serving_default"]
    whole = call(tf.constant(rows[..., None]))
    with h5py.File(folder / "out.h5") as file:
        assert set(file) == set(whole)
        for name, expected in whole.items():
            difference = np.abs(file[name][:] - expected.numpy()).max()
            report(f"largest difference in {name}", difference, most=1e-5)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
