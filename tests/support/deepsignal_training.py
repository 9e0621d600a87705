"""Look inside a deepsignal training, for the tests and the benchmark."""

from pathlib import Path

import numpy as np

from gpushard.formats.checkpoint import Checkpoint
from gpushard.job import Job
from gpushard.training import folder
from gpushard.training.options import TrainerSettings


def saved_weights(model):
    """The weights and moving averages in a folder that `train` wrote, by name."""
    (index,) = Path(model).glob("*.index")
    checkpoint = Checkpoint(index.with_suffix(""))
    parts = ("kernel", "bias", "gamma", "beta", "embedding", "moving_mean", "moving_variance")
    return {name: checkpoint.read(name) for name in checkpoint.shapes if name.endswith(parts)}


def largest_difference(model, other):
    ours, theirs = saved_weights(model), saved_weights(other)
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours)


def first_step(job, **keywords):
    """Return a training's first batch, and its loss, gradients and new moving averages by name."""
    from gpushard.models.runtimes.tensorflow import tf
    from gpushard.training.deepsignal.task import Deepsignal
    from gpushard.training.task import DevicePart

    training_run = folder.current_run(folder.training_dir(Job.at(job)))
    task = Deepsignal(training_run, TrainerSettings.from_keywords({"validation": 0, **keywords}))
    batch = next(task.batches(0))
    variables = task.model.trainable_variables
    with tf.GradientTape() as tape:
        part = DevicePart(list(map(tf.constant, batch)), tf.constant(1.0))
        loss = tf.reduce_mean(task.evaluate(part, training=True).losses)
    gradients = zip(map(id, variables), tape.gradient(loss, variables), strict=True)
    found = task.model.by_name({key: gradient.numpy() for key, gradient in gradients})
    averages = {name: value for name, value in task.model.values().items() if "moving_" in name}
    arrays = dict(zip(("bases", "events", "signals", "label"), batch, strict=False))
    return arrays, found | averages | {"loss": loss.numpy()}
