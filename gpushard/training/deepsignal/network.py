"""deepsignal's network in the form in which it is trained, with all of its layers kept apart.

gpushard/models/deepsignal/network.py computes the same function from folded weights.
"""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from gpushard.models.deepsignal import weights
from gpushard.models.deepsignal.weights import (
    BASES,
    DENSE_KERNELS,
    EMBEDDING,
    LAYERS,
    UNITS,
    Variant,
)
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training.deepsignal.checkpoint import GLOBAL_STEP, Values
from gpushard.training.deepsignal.signal_branch import BatchUpdate, TrainableSignalBranch

_DIRECTIONS = ("fw", "bw")
#: TensorFlow 1's LSTM cell adds 1 to its forget gate, which Keras leaves to the bias.
_FORGET_BIAS = np.repeat(np.array([0, 0, 1, 0], np.float32), UNITS)


class Network(keras.Model):
    """The network of one variant, starting from the given values.

    `policy` is the name of a Keras dtype policy.
    """

    def __init__(self, values: Values, variant: Variant, policy: str) -> None:
        super().__init__(dtype=policy)
        self._variant = variant
        # A checkpoint of the trainer stores the variables in the order of their creation here.
        names = [GLOBAL_STEP, *DENSE_KERNELS]
        if variant.bases:
            names.append(EMBEDDING)
        self._plain = {name: self._add_variable(values[name]) for name in names}
        self._lstms = {}
        if variant.sequence:
            for direction in _DIRECTIONS:
                for layer in range(LAYERS):
                    scope = weights.cell_scope(direction, layer)
                    self._lstms[scope] = _create_lstm(values, scope, policy)
        if variant.positions:
            self._signal_branch = TrainableSignalBranch(values, policy)
        self.built = True

    def logits(
        self,
        inputs: Sequence[tf.Tensor],
        dropout: Callable[[tf.Tensor], tf.Tensor],
        weight: tf.Tensor | None,
    ) -> tf.Tensor:
        """Return the two logits of each row.

        Args:
            inputs: The bases, events and signals, as in a `SiteArrays`.
            dropout: Applies dropout, or returns its argument.
            weight: In a training step, the `weight` of the `DevicePart`. The batch norms then use
                the batch's statistics, and update their moving averages. None in validation.
        """
        bases, events, signals = inputs
        update = None
        if weight is not None:
            step = self._plain[GLOBAL_STEP] + 1
            self._plain[GLOBAL_STEP].assign(step)
            update = BatchUpdate(weight, step)
        features = []
        if self._variant.sequence:
            features += self._sequence_features(bases, events, dropout)
        if self._variant.positions:
            features.append(self._signal_branch.apply(signals, update))
        first_dense, second_dense = (self._plain[name] for name in DENSE_KERNELS)
        # This is `features @ kernel`. In this form, its gradient needs no transposed kernel.
        kernel = tf.cast(first_dense, self.compute_dtype)
        columns = tf.matmul(kernel, tf.transpose(tf.concat(features, 1)), transpose_a=True)
        hidden = dropout(tf.transpose(columns))
        return dropout(tf.cast(hidden, self.variable_dtype) @ second_dense.value)

    def values(self) -> Values:
        """Return the current weights, as `checkpoint.save` takes them."""
        values = self.by_name({id(variable): variable.numpy() for variable in self.variables})
        for scope in self._lstms:
            values[scope + "bias"] = values[scope + "bias"] - _FORGET_BIAS
        return values

    def by_name(self, arrays: dict[int, np.ndarray]) -> Values:
        """Rearrange arrays, such as weights or gradients, as the variables of a checkpoint are.

        `arrays` maps the `id` of a variable of this network to an array with that variable's shape.
        """
        values = {
            name: arrays[id(variable)]
            for name, variable in self._plain.items()
            if id(variable) in arrays
        }
        for scope, lstm in self._lstms.items():
            kernel, recurrent_kernel, bias = (arrays[id(variable)] for variable in lstm.weights)
            values[scope + "kernel"] = _swap_gates(np.concatenate([kernel, recurrent_kernel]))
            values[scope + "bias"] = _swap_gates(bias)
        if self._variant.positions:
            values.update(self._signal_branch.by_name(arrays))
        return values

    def _add_variable(self, value: np.ndarray) -> keras.Variable:
        is_counter = value.dtype.kind == "i"
        variable = self.add_weight(
            value.shape,
            "zeros",
            # TensorFlow keeps int32 variables off the GPU.
            dtype="int64" if is_counter else None,
            trainable=not is_counter,
            autocast=False,
        )
        variable.assign(value)
        return variable

    def _sequence_features(
        self, bases: tf.Tensor, events: tf.Tensor, dropout: Callable[[tf.Tensor], tf.Tensor]
    ) -> list[tf.Tensor]:
        """Return the last output of each direction's stack of LSTM layers."""
        steps = tf.cast(events, self.variable_dtype)
        if self._variant.bases:
            # Unlike a look-up, a product has a dense gradient, which devices can simply add up.
            one_hot = tf.one_hot(bases, len(BASES), dtype=self.variable_dtype)
            embedded = one_hot @ self._plain[EMBEDDING][: len(BASES)]
            steps = tf.concat([embedded, steps], axis=2)
        features = []
        for direction, x in zip(_DIRECTIONS, (steps, tf.reverse(steps, [1])), strict=True):
            for layer in range(LAYERS):
                x = dropout(self._lstms[weights.cell_scope(direction, layer)](x))
            features.append(x)
        return features


def _create_lstm(values: Values, scope: str, policy: str) -> keras.layers.LSTM:
    kernel = _swap_gates(values[scope + "kernel"])
    is_top = scope in [weights.cell_scope(direction, LAYERS - 1) for direction in _DIRECTIONS]
    lstm = keras.layers.LSTM(
        UNITS,
        return_sequences=not is_top,
        kernel_initializer="zeros",
        recurrent_initializer="zeros",
        # cuDNN's LSTM has no bfloat16 in TensorFlow.
        use_cudnn=False if policy == "mixed_bfloat16" else "auto",
        dtype=policy,
    )
    lstm.build((None, None, len(kernel) - UNITS))
    bias = _swap_gates(values[scope + "bias"] + _FORGET_BIAS)
    lstm.set_weights([kernel[:-UNITS], kernel[-UNITS:], bias])
    return lstm


def _swap_gates(array: np.ndarray) -> np.ndarray:
    """Swap the candidate and the forget gate, whose order differs in TensorFlow 1 and Keras."""
    input_gate, second, third, output_gate = np.split(array, 4, axis=-1)
    return np.concatenate([input_gate, third, second, output_gate], axis=-1)
