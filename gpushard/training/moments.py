"""Compute the statistics of batch normalisation over all devices, with a single all-reduce."""

from collections.abc import Sequence
from typing import NamedTuple

from gpushard.models.runtimes.tensorflow import tf


class Moments(NamedTuple):
    """The statistics of each channel. All three tensors have the shape (channels,)."""

    count: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor


def over_all_devices(local: Sequence[Moments]) -> list[Moments]:
    """Combine each device's moments, for several batch norms at once.

    The devices exchange sums of squares, from which the variance is a small difference of large
    numbers. The exchange is therefore in float64.
    """
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync == 1:
        return list(local)
    count, mean, variance = (
        tf.cast(tf.concat(parts, 0), tf.float64) for parts in zip(*local, strict=True)
    )
    sums = tf.stack([count, count * mean, count * (variance + tf.square(mean))])
    count, total, total_of_squares = tf.unstack(replica.all_reduce("SUM", sums))
    mean = total / tf.maximum(count, 1)
    variance = tf.maximum(total_of_squares / tf.maximum(count, 1) - tf.square(mean), 0)
    combined = tf.cast(tf.stack([count, mean, variance]), local[0].mean.dtype)
    sizes = [moments.mean.shape[0] for moments in local]
    return [Moments(*tf.unstack(part)) for part in tf.split(combined, sizes, axis=1)]
