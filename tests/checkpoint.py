"""Write an untrained checkpoint in deepsignal's layout: `python checkpoint.py PREFIX`.

data/simulated_calls.tsv holds what deepsignal 0.2.0 called with it; data/README.md says how.
"""

import sys
from hashlib import shake_128

import numpy as np
import tensorflow as tf

POSITIONS = 7  # for 100 signals
variables = {}


def add(name, shape, spread, centre=0.0):
    """Uniform values from a hash of the name, which no library's version can change."""
    size = int(np.prod(shape))
    noise = np.frombuffer(shake_128(name.encode()).digest(2 * size), "<i2") / 32768
    variables[name] = (centre + spread * noise).astype(np.float32).reshape(shape)


def add_convolution(scope, name, norm, width, inputs, outputs):
    add(f"{scope}/{name}/kernel", (1, width, inputs, outputs), (4.5 / width / inputs) ** 0.5)
    for part, centre in (("gamma", 1), ("beta", 0), ("moving_mean", 0), ("moving_variance", 1)):
        add(f"{scope}/{norm}/{part}", (outputs,), 0.2, centre)
    add(f"{scope}/{norm}/{scope}/{norm}/moving_mean/biased", (outputs,), 0)
    add(f"{scope}/{norm}/{scope}/{norm}/moving_mean/local_step", (), 0)


def add_block(number, inputs):
    scope = f"modelsignalmincp_layer{number}/modelsignalm{number}branch"
    add_convolution(scope + "1_maxpooling", "conv1a_1x1", "bn", 1, inputs, 48)
    add_convolution(scope + "2_1x1", "conv0b_1x1", "bn", 1, inputs, 48)
    for branch, letter, width in ((3, "c", 3), (4, "d", 5)):
        inner = f"{scope}{branch}_1x{width}"
        add_convolution(inner, f"conv0{letter}_1x1", "bn1", 1, inputs, 32)
        add_convolution(inner, f"conv1{letter}_1x{width}", "bn2", width, 32, 48)
    scope += "5_residual_1x3"
    add_convolution(scope, "convstem_1x1", "bn0", 1, inputs, 48)
    add_convolution(scope, "conv0e_1x1", "bn1", 1, inputs, 32)
    add_convolution(scope, "conv1e_1x3", "bn2", 3, 32, 64)
    add_convolution(scope, "conv2e_1x1", "bn3", 1, 64, 48)


add_convolution("modelsignalmconv_layer1", "conv", "bn", 7, 1, 64)
add_convolution("modelsignalmconv_layer2", "conv", "bn", 1, 64, 128)
add_convolution("modelsignalmconv_layer3", "conv", "bn", 3, 128, 256)
for number in range(1, 12):
    add_block(number, 240 if number > 1 else 256)
add("modelembedding", (1024, 128), 1.5)
for way in ("fw", "bw"):
    for layer in range(3):
        cell = f"modelem/{way}/multi_rnn_cell/cell_{layer}/lstm_cell"
        add(f"{cell}/kernel", (512 if layer else 387, 1024), 0.14)
        add(f"{cell}/bias", (1024,), 0.15)
width = 512 + 240 * POSITIONS
add("dense/kernel", (width, width), (3 / width) ** 0.5)
add("dense_1/kernel", (width, 2), np.nan if "--nan" in sys.argv else 3 / width**0.5)

if "--optimizer" in sys.argv:  # deepsignal itself refuses a checkpoint without this state
    for name, value in list(variables.items()):
        variables[f"{name}/Adam"] = variables[f"{name}/Adam_1"] = np.zeros_like(value)
    add("modeltrain_opts/beta1_power", (), 0)
    add("modeltrain_opts/beta2_power", (), 0)
    variables["modelglobal_step"] = np.int32(0)

tf.raw_ops.SaveV2(
    prefix=sys.argv[1],
    tensor_names=list(variables),
    shape_and_slices=[""] * len(variables),
    tensors=[tf.constant(value) for value in variables.values()],
)
