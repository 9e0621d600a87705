"""The protocol between the training loop and a kind of training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpushard.base.json_types import JsonObject

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

#: The arrays of one global batch: the model's inputs, followed by the targets.
Arrays = list[np.ndarray]


@dataclass(frozen=True)
class DevicePart:
    """One device's part of a batch."""

    arrays: list[tf.Tensor]
    #: Normally 1. A device whose part would be empty gets one record and the weight 0.
    weight: tf.Tensor


@dataclass(frozen=True)
class Evaluation:
    """The outcome of calling a model. Each tensor has one value for each record."""

    losses: tf.Tensor
    #: Set only by a classifier with two classes: the log odds of class 1, and the true class.
    log_odds: tf.Tensor | None = None
    classes: tf.Tensor | None = None


class Task(Protocol):
    """A model with its data and its loss.

    A task is created within the strategy's scope. Nothing in it depends on the number of devices.
    """

    model: keras.Model
    #: The optimiser with any --learning-rate, in the form in which Keras serialises it.
    optimizer: JsonObject
    steps_per_epoch: int
    #: The number of epochs if neither --epochs nor --steps is given.
    default_epochs: int
    #: A description of the training for the user.
    note: str
    #: Doubts about the data, to be shown to the user.
    warnings: Sequence[str]

    def batches(self, first_step: int) -> Iterator[Arrays]:
        """Yield the training batches from `first_step` on, without end."""

    def validation_batches(self) -> Iterator[Arrays]:
        """Yield the batches of the validation data, if there are any."""

    def evaluate(self, part: DevicePart, *, training: bool) -> Evaluation:
        """Call the model on one device's part of a batch."""

    def check_untouched(self) -> None:
        """Raise if an input has changed since it was planned."""

    def export(self, path: Path) -> None:
        """Write the model with its current weights."""
