"""An example worker, for `gpushard run --python example.py:Caller`.

`python example.py FILE` trains its model on a file of labelled feature rows.
"""

import sys

import keras
import numpy as np


def features(rows: list[list[str]]) -> np.ndarray:
    """Return the mean current at each base of each row's k-mer, from the eighth column."""
    return np.array([row[7].split(",") for row in rows], dtype=np.float32)


class Caller:
    """A methylation caller. Each worker process creates one, and calls it with each batch."""

    def __init__(self) -> None:
        self.model = keras.models.load_model("model.keras")

    def __call__(self, lines: list[str]) -> list[tuple[str, str, str, float]]:
        """Return the contig, position, read name and probability of methylation of each line."""
        rows = [line.split("\t") for line in lines]
        methylated = self.model.predict_on_batch(features(rows))[:, 0]
        return [(row[0], row[1], row[4], p) for row, p in zip(rows, methylated, strict=True)]


def train(path: str) -> None:
    """Train a small network on a file of feature rows, and save it as model.keras."""
    with open(path) as file:
        rows = [line.split("\t") for line in file]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    labels = np.array([row[-1] for row in rows], dtype=np.float32)
    model.fit(features(rows), labels, batch_size=128, epochs=10, verbose=0)
    model.save("model.keras")


if __name__ == "__main__":
    train(sys.argv[1])
