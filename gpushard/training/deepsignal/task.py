"""The `Task` for --deepsignal."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import keras
import numpy as np

from gpushard.base import InputError, console
from gpushard.models.deepsignal import shapes
from gpushard.models.deepsignal.weights import DENSE_KERNELS, SIGNALS_PER_POSITION, Variant
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training import precision
from gpushard.training.deepsignal import checkpoint, setup
from gpushard.training.deepsignal.adam import FusedAdam
from gpushard.training.deepsignal.dropout import Dropout
from gpushard.training.deepsignal.features import FeatureRows
from gpushard.training.deepsignal.network import Network
from gpushard.training.deepsignal.overlaps import Overlaps
from gpushard.training.deepsignal.selection import RowRole
from gpushard.training.folder import TrainingRun
from gpushard.training.options import TrainerSettings
from gpushard.training.task import Arrays, DevicePart, Evaluation

# deepsignal's defaults.
_BATCH_SIZE = 512
_LEARNING_RATE = 0.001
_EPOCHS_BEFORE_DECAY = 2
_ADAM_EPSILON = 1e-8
#: The user is advised to balance the labels if one is this many times as common as the other.
_MAX_IMBALANCE = 3


class Deepsignal:
    """A training of deepsignal's network.

    A batch consists of the bases, the events, the signals, the labels and each row's number.
    """

    default_epochs = 10
    warnings: Sequence[str]

    def __init__(self, training_run: TrainingRun, settings: TrainerSettings) -> None:
        training = settings.training
        self._options = settings.deepsignal
        self._seed = training.seed
        self._batch_size = training.batch_size or _BATCH_SIZE
        features = FeatureRows(training_run.data)
        self._shape = features.shape
        if training.model:
            model = setup.find_model(training.model)
            variant = setup.read_variant(model)
            shapes.check(model, variant, model.path.name, features.shape, features.first_place)
            values = checkpoint.load(model, variant)
        else:
            variant = self._requested_variant()
            values = checkpoint.initial_values(variant, self._seed)
        self._open_data(training_run, features, training.validation)
        self.model = Network(values, variant, precision.policy_name(training.precision))
        rate = training.learning_rate or _LEARNING_RATE
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay(
            [_EPOCHS_BEFORE_DECAY * self.steps_per_epoch - 1],  # The last step at the first rate.
            [rate, rate * self._options.decay_rate],
        )
        self.optimizer = keras.optimizers.serialize(FusedAdam(schedule, epsilon=_ADAM_EPSILON))

    def _requested_variant(self) -> Variant:
        options = self._options
        positions = math.ceil(self._shape.signals / SIGNALS_PER_POSITION)
        return Variant(
            sequence=not options.no_rnn,
            bases=not options.no_rnn and not options.no_base,
            positions=0 if options.no_cnn else positions,
        )

    def _open_data(
        self, training_run: TrainingRun, features: FeatureRows, validation: float | str
    ) -> None:
        """Check all rows and divide them. Set `steps_per_epoch`, `note` and `warnings`."""
        held_out = 0 if isinstance(validation, str) else validation
        overlaps = Overlaps()
        observe = partial(overlaps.add, is_validation=False)
        features.survey(observe, held_out=held_out, balance=self._options.balance, seed=self._seed)
        features.check_has_both_labels()
        self._inputs = [features]
        self._training_records = features.records(
            self._batch_size, self._seed, validates_on=RowRole.VALIDATION
        )
        self._validation_records = self._training_records
        validation_counts = features.label_counts(RowRole.VALIDATION)
        if isinstance(validation, str):
            other = FeatureRows(training_run.validation, features.shape)
            observe = partial(overlaps.add, is_validation=True)
            other.survey(observe, held_out=0, balance=False, seed=self._seed)
            other.check_has_both_labels()
            self._inputs.append(other)
            self._validation_records = other.records(
                self._batch_size, self._seed, validates_on=RowRole.TRAINING
            )
            validation_counts = other.label_counts(RowRole.TRAINING)
        elif validation and not all(validation_counts):
            raise InputError(
                "Whole reads are held out for validation, but there are too few reads to hold out "
                "both labels. Add reads, name a separate --validation input, or use --validation 0."
            )
        self.steps_per_epoch = self._training_records.steps_per_epoch
        self.note = self._describe(features, validation_counts)
        self.warnings = overlaps.warnings()

    def _describe(self, features: FeatureRows, validation_counts: tuple[int, int]) -> str:
        negatives, positives = features.label_counts(RowRole.TRAINING)
        note = (
            f"Training on {console.count(positives, 'positive')} and "
            f"{console.count(negatives, 'negative')} in batches of {self._batch_size:,}, and "
            f"validating on {validation_counts[1]:,} and {validation_counts[0]:,}."
        )
        if self._options.balance:
            unused, _ = features.label_counts(RowRole.UNUSED)
            note += f" --balance left out {console.count(unused, 'negative')}."
        is_uneven = max(negatives, positives) > _MAX_IMBALANCE * min(negatives, positives)
        if is_uneven and self._options.pos_weight == 1:
            note += f" The labels are uneven: consider --pos-weight {negatives / positives:.3g}."
        return note

    def batches(self, first_step: int) -> Iterator[Arrays]:
        """Yield the shuffled training batches from `first_step` on, without end."""
        for step, batch in enumerate(self._training_records.batches(first_step), first_step):
            yield _with_row_numbers(batch, step * self._batch_size)

    def validation_batches(self) -> Iterator[Arrays]:
        """Yield the batches of the held-out reads, or of the --validation input."""
        for batch in self._validation_records.validation():
            yield _with_row_numbers(batch, 0)

    def evaluate(self, part: DevicePart, *, training: bool) -> Evaluation:
        """Return deepsignal's loss for each row, and the log odds that `run` would call."""
        *inputs, labels, row_numbers = part.arrays
        keep_prob = self._options.keep_prob if training else 1
        dropout = Dropout(keep_prob, self._seed, row_numbers[0])
        logits = self.model.logits(inputs, dropout, part.weight if training else None)
        truths = tf.cast(labels, logits.dtype)
        if self._options.pos_weight == 1:
            one_hot = tf.stack([1 - truths, truths], axis=1)
            losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(one_hot, logits), 1)
            log_odds = tf.math.log_sigmoid(logits[:, 1]) - tf.math.log_sigmoid(logits[:, 0])
        else:
            log_odds = logits[:, 1]
            losses = tf.nn.weighted_cross_entropy_with_logits(
                truths, log_odds, self._options.pos_weight
            )
        return Evaluation(losses, log_odds, truths)

    def check_untouched(self) -> None:
        """Raise if the training or validation input has changed since it was planned."""
        for features in self._inputs:
            features.check_untouched()

    def export(self, path: Path) -> None:
        """Write a folder with one checkpoint, whose name states the shape of the rows."""
        values = self.model.values()
        if self._options.pos_weight != 1:
            # This loss trains only the second logit, but calling compares it with the first. With
            # the first as its negative, prob_1 is the sigmoid of the second, as in validation.
            _, last_dense = DENSE_KERNELS
            values[last_dense] = values[last_dense][:, 1:] * [-1, 1]
        path.mkdir()
        name = f"bn_{self._shape.bases}.sn_{self._shape.signals}.ckpt"
        checkpoint.save(path / name, values, self._seed)


def _with_row_numbers(batch: Arrays, first: int) -> Arrays:
    return [*batch, np.arange(first, first + len(batch[0]), dtype=np.int64)]
