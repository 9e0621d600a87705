"""Keras's Adam, with each variable's update as a single operation."""

import keras

from gpushard.models.runtimes.tensorflow import tf


@keras.saving.register_keras_serializable("gpushard")
class FusedAdam(keras.optimizers.Adam):
    """Adam for dense gradients, through the operation that deepsignal itself uses.

    Keras's own update takes a dozen passes over each of the network's 40 million weights.
    """

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        """Update one variable and its two moments."""
        index = self._get_variable_index(variable)

        def scalar(value: object) -> tf.Tensor:
            return keras.ops.cast(value, variable.dtype)

        step = scalar(self.iterations + 1)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=scalar(self.beta_1) ** step,
            beta2_power=scalar(self.beta_2) ** step,
            lr=scalar(rate),
            beta1=scalar(self.beta_1),
            beta2=scalar(self.beta_2),
            epsilon=scalar(self.epsilon),
            grad=gradient,
        )
