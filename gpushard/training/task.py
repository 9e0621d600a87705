"""The protocol between the training loop and a kind of training."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpushard.base.json_types import JsonObject

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

#: The arrays of one global batch: the model's inputs, followed by the targets.
Arrays = list[np.ndarray]


class Task(Protocol):
    """A model with its data and its loss.

    A task is created within the strategy's scope. Nothing in it depends on the number of devices.
    """

    model: keras.Model
    #: The optimiser, in the form in which Keras serialises it.
    optimizer: JsonObject
    steps_per_epoch: int
    #: The number of epochs if neither --epochs nor --steps is given.
    default_epochs: int
    #: A description of the training for the user.
    note: str

    def batches(self, first_step: int) -> Iterator[Arrays]:
        """Yield the training batches from `first_step` on, without end."""

    def validation_batches(self) -> Iterator[Arrays]:
        """Yield the batches of the validation data, if there are any."""

    def losses(self, arrays: list[tf.Tensor], *, training: bool) -> tf.Tensor:
        """Call the model on one device's part of a batch, and return a loss for each record."""

    def check_untouched(self) -> None:
        """Raise if an input has changed since it was planned."""

    def export(self, path: Path) -> None:
        """Write the model with its current weights."""
