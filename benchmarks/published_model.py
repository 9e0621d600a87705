"""A published SavedModel, sharded, against one call. It is Spotify's, from the basic-pitch wheel."""

import sys
import zipfile

import h5py
import numpy as np
import tensorflow as tf
from common import gpushard, measure, report, workspace


def main(folder):
    measure(sys.executable, "-m", "pip", "download", "--no-deps", "basic-pitch==0.4.0", cwd=folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    path = folder / "basic_pitch/saved_models/icassp_2022/nmp"
    tones = np.sin(np.outer(np.linspace(0.03, 0.3, 21), np.arange(43844))).astype("f4")
    np.save(folder / "in.npy", tones)
    flags = ["-i", "in.npy", "-o", "out.h5", "--shards", 5, "--cpu", 2, "--batch-size", 3]
    gpushard("run", *flags, "--model", path, cwd=folder)
    model = tf.saved_model.load(str(path))
    whole = model.signatures["serving_default"](tf.constant(tones[..., None]))
    with h5py.File(folder / "out.h5") as file:
        assert set(file) == set(whole)
        for name, expected in whole.items():
            difference = np.abs(file[name][:] - expected.numpy()).max()
            report(f"largest difference in {name} {file[name].shape}", difference, most=1e-5)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
