"""A published SavedModel (from the basic-pitch wheel), sharded, against TensorFlow alone.

This model's results depend on the batch size in the fourth decimal, in TensorFlow alone too. So
the check is against the same batches, and the difference from one unsharded call is shown.
"""

import os
import sys
import zipfile

# The same kernels on both sides: this model takes logarithms of values near zero.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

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
    tones += np.random.default_rng(0).normal(0, 0.05, tones.shape).astype("f4")
    np.save(folder / "in.npy", tones)
    flags = ["-i", "in.npy", "-o", "out.h5", "--shards", 7, "--cpu", 1, "--batch-size", 3]
    gpushard("run", *flags, "--model", path, cwd=folder)
    model = tf.saved_model.load(str(path))
    call = model.signatures["serving_default"]
    whole = call(tf.constant(tones[..., None]))
    batches = [call(tf.constant(tones[at : at + 3, :, None])) for at in range(0, len(tones), 3)]
    with h5py.File(folder / "out.h5") as file:
        assert set(file) == set(whole)
        for name in whole:
            ours, same = file[name][:], np.concatenate([batch[name] for batch in batches])
            report(
                f"{name}: difference from the same batches", np.abs(ours - same).max(), most=1e-5
            )
            apart = [np.abs(found - whole[name].numpy()).max() for found in (ours, same)]
            print(
                f"  from one call: {apart[0]:.1e}, and for TensorFlow's own batches {apart[1]:.1e}"
            )


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
