"""Dropout whose draws depend only on the seed and on each row's place in the training.

The draws are therefore the same on any number of devices, and after resuming.
"""

import math

from gpushard.models.runtimes.tensorflow import tf

#: Each value of Philox's counter gives this many float32 numbers.
_NUMBERS_PER_COUNT = 4


class Dropout:
    """The dropout of one device's part of one batch.

    Args:
        keep_prob: The chance that a value is kept.
        seed: The training's seed.
        first_row: The number of rows that the training has had before this part.
    """

    def __init__(self, keep_prob: float, seed: int, first_row: tf.Tensor) -> None:
        self._keep_prob = keep_prob
        self._seed = seed
        self._first_row = first_row
        self._calls = 0

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Zero values at random, and scale up the others. Each call has its own random stream."""
        if self._keep_prob == 1:
            return x
        self._calls += 1
        width = math.prod(x.shape[1:])
        counts_per_row = math.ceil(width / _NUMBERS_PER_COUNT)
        counter = tf.stack([self._first_row * counts_per_row, self._calls])
        draws = tf.raw_ops.StatelessRandomUniformV2(
            shape=[tf.shape(x)[0], counts_per_row * _NUMBERS_PER_COUNT],
            key=tf.constant([self._seed % 2**64], tf.uint64),
            counter=tf.bitcast(counter, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
        )
        is_kept = tf.reshape(draws[:, :width], tf.shape(x)) < self._keep_prob
        return x * (tf.cast(is_kept, x.dtype) / self._keep_prob)
