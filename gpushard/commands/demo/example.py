"""A worker for `gpushard run --python example.py:Caller`. `python example.py FILE` trains it."""

import sys
from typing import Any

import keras
import numpy as np


def features(rows: list[list[str]]) -> Any:
    """The current at each base of the k-mer."""
    return np.array([row[7].split(",") for row in rows], dtype=np.float32)


class Caller:
    """Made once in each worker, which sees only its own GPU, then called with each batch."""

    def __init__(self) -> None:
        self.model = keras.models.load_model("model.keras")

    def __call__(self, lines: list[str]) -> list[tuple[str, str, str, float]]:
        rows = [line.split("\t") for line in lines]
        methylated = self.model.predict_on_batch(features(rows))[:, 0]
        return [(row[0], row[1], row[4], p) for row, p in zip(rows, methylated, strict=True)]


def train(path: str) -> None:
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
