"""Save small models in each format, with what one unsharded call gives: `make_models.py DIR`."""

import os
import sys

import h5py
import keras
import numpy as np
import tensorflow as tf
import tf_keras

os.chdir(sys.argv[1])
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
data = {"left": random.normal(size=(50, 3)), "right": random.normal(size=(50, 4))}
with h5py.File("data.h5", "w") as file:
    file.update({**data, "id": np.arange(50)})
expected = {}


def two_by_two(library):
    right, left = library.Input((4, 1), name="right"), library.Input((3,), name="left")
    joined = library.layers.Concatenate()([left, library.layers.Flatten()(right)])
    outputs = [library.layers.Dense(2, name="z")(joined), library.layers.Dense(1, name="a")(joined)]
    return library.Model([right, left], outputs)


for name, library in (("three.keras", keras), ("two.keras", tf_keras), ("two.h5", tf_keras)):
    model = two_by_two(library)
    model.save(name)
    found = model.predict([data["right"][..., None], data["left"]], verbose=0)
    expected[f"{name}:z"], expected[f"{name}:a"] = found

table = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="score")])
table.save("table.keras")
table.save("table.h5")
expected["table"] = table.predict(data["left"], verbose=0)
tf_keras.Sequential([tf_keras.layers.Lambda(lambda x: 2 * x, input_shape=(3,))]).save("lambda.h5")

given = tf_keras.Input((3,))
scaled = tf_keras.layers.Dense(4, tf.nn.gelu, kernel_regularizer="l2")(2 * given[:, 1:] - 1)
arithmetic = tf_keras.Model(given, tf.reduce_sum(tf.concat([tf.abs(scaled), given], 1), 1))
arithmetic.save("arithmetic.h5"), arithmetic.save("arithmetic.keras")
expected["arithmetic"] = arithmetic.predict(data["left"], verbose=0)

steps = tf_keras.Input((3, 1), batch_size=1)
tf_keras.Model(steps, tf_keras.layers.SimpleRNN(2, stateful=True)(steps)).save("stateful.h5")
tf_keras.Model(given, tf_keras.layers.BatchNormalization()(given, training=True)).save("norm.h5")

module = tf.Module()
module.weight = tf.Variable(3.0)
fixed = tf.function(lambda left, right: {"sum": left[:, 0] * module.weight + right[:, 0]})
free = tf.function(lambda left: {"negated": -left})
signatures = {
    "fixed": fixed.get_concrete_function(tf.TensorSpec((8, 3)), tf.TensorSpec((8, 4))),
    "free": free.get_concrete_function(tf.TensorSpec((None, 3))),
}
tf.saved_model.save(module, "saved", signatures)

if len(sys.argv) > 2:  # a real feature set: one input for each of its float datasets
    with h5py.File(sys.argv[2]) as file:
        real = {
            name: one[:] for name, one in file.items() if one.ndim > 1 and one.dtype.kind == "f"
        }
    inputs = {name: keras.Input(array.shape[1:], name=name) for name, array in real.items()}
    hidden = keras.layers.Dense(8, "tanh")(keras.layers.Concatenate()(list(inputs.values())))
    model = keras.Model(inputs, {"methylated": keras.layers.Dense(1, "sigmoid")(hidden)})
    model.save("real.keras")
    assert len(inputs) > 2
    expected["real"] = model.predict(real, verbose=0)["methylated"]
np.savez("expected.npz", **expected)
