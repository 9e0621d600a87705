"""Small models and data to train on, for the tests and the benchmark."""

import zipfile
from io import BytesIO

import h5py
import numpy as np


def make_data(path="data.h5", rows=557):
    """With a tenth held out, the last batch of 50 has one record."""
    x = np.random.default_rng(0).normal(size=(rows, 8)).astype("f4")
    x[::3, 4:] = 0
    with h5py.File(path, "w") as file:
        file["x"], file["label"] = x, (x[:, 0] * x[:, 1] > 0).astype("i1")


def make_model(path="model.keras", width=16):
    """It has batch norms with and without a mask, penalties, and clipped gradients."""
    import keras

    keras.utils.set_random_seed(0)
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": keras.regularizers.L2(1e-3)}
    layers = [
        keras.layers.Reshape((4, 2)),
        keras.layers.Masking(),
        keras.layers.BatchNormalization(),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(width, "tanh", **penalties),
        keras.layers.Reshape((2, -1, 2)),
        keras.layers.Conv2D(4, 2, activation="tanh"),
        keras.layers.BatchNormalization(),
        keras.layers.Flatten(),
        keras.layers.Dense(1, "sigmoid"),
    ]
    model = keras.Sequential([keras.Input((8,), name="x"), *layers])
    model.compile(keras.optimizers.Adam(0.01, global_clipnorm=0.2), "binary_crossentropy")
    model.save(path)


def weights(path):
    """Of a .keras file's layers, as one array."""
    found = []
    with (
        zipfile.ZipFile(path) as archive,
        h5py.File(BytesIO(archive.read("model.weights.h5"))) as file,
    ):
        file["layers"].visititems(
            lambda _, one: found.append(one[...].ravel()) if hasattr(one, "shape") else None
        )
    return np.concatenate(found)


def progress(job):
    """The step of a job's last checkpoint."""
    return max((int(path.stem[11:]) for path in job.glob("training/*/checkpoint-*.npz")), default=0)
