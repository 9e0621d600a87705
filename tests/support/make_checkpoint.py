"""Write a checkpoint with deepsignal 0.2.0's variable layout and seeded, untrained weights.

The weights depend only on the variables' names and shapes. So every machine writes the same ones,
and the calls that deepsignal made from them serve as a reference.
"""

import argparse
import os
import zlib

import numpy as np

# (branch scope, [(convolution, batch norm, width, input channels or None, output channels)])
BRANCHES = [
    ("branch1_maxpooling", [("conv1a_1x1", "bn", 1, None, 48)]),
    ("branch2_1x1", [("conv0b_1x1", "bn", 1, None, 48)]),
    ("branch3_1x3", [("conv0c_1x1", "bn1", 1, None, 32), ("conv1c_1x3", "bn2", 3, 32, 48)]),
    ("branch4_1x5", [("conv0d_1x1", "bn1", 1, None, 32), ("conv1d_1x5", "bn2", 5, 32, 48)]),
    (
        "branch5_residual_1x3",
        [
            ("convstem_1x1", "bn0", 1, None, 48),
            ("conv0e_1x1", "bn1", 1, None, 32),
            ("conv1e_1x3", "bn2", 3, 32, 64),
            ("conv2e_1x1", "bn3", 1, 64, 48),
        ],
    ),
]


def stream(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def normal(name, shape, scale):
    return name, (stream(name).standard_normal(shape) * scale).astype(np.float32)


def uniform(name, shape, low, high):
    return name, stream(name).uniform(low, high, shape).astype(np.float32)


def convolution(scope, conv, norm, width, inputs, outputs):
    norm = scope + "/" + norm
    shape = (1, width, inputs, outputs)
    yield normal(scope + "/" + conv + "/kernel", shape, (1.5 / (width * inputs)) ** 0.5)
    yield uniform(norm + "/gamma", outputs, 0.8, 1.2)
    yield normal(norm + "/beta", outputs, 0.05)
    yield normal(norm + "/moving_mean", outputs, 0.05)
    yield uniform(norm + "/moving_variance", outputs, 0.7, 1.3)
    yield normal(norm + "/" + norm + "/moving_mean/biased", outputs, 1.0)
    yield norm + "/" + norm + "/moving_mean/local_step", np.float32(1000)


def variables(signals, cnn, rnn, base):
    # The convolutions are saved even when the model does not use them.
    for index, shape in enumerate([(7, 1, 64), (1, 64, 128), (3, 128, 256)], 1):
        yield from convolution(f"modelsignalmconv_layer{index}", "conv", "bn", *shape)
    for block in range(1, 12):
        for branch, layers in BRANCHES:
            scope = f"modelsignalmincp_layer{block}/modelsignalm{block}{branch}"
            for conv, norm, width, inputs, outputs in layers:
                inputs = inputs or (256 if block == 1 else 240)
                yield from convolution(scope, conv, norm, width, inputs, outputs)
    if rnn and base:
        yield normal("modelembedding", (1024, 128), 1.0)
    if rnn:
        for direction in ("fw", "bw"):
            for layer, inputs in enumerate([131 if base else 3, 256, 256]):
                cell = f"modelem/{direction}/multi_rnn_cell/cell_{layer}/lstm_cell/"
                yield normal(cell + "kernel", (inputs + 256, 1024), 0.08)
                yield normal(cell + "bias", 1024, 0.1)
    width = 512 * rnn + 240 * -(-signals // 16) * cnn
    name, hidden = normal("dense/kernel", (width, width), width**-0.5)
    if cnn:  # centre each channel over its positions, so that both labels are called
        by_position = hidden[512 * rnn :].reshape(-1, 240, width)
        by_position -= by_position.mean(axis=0)
    yield name, hidden
    yield normal("dense_1/kernel", (width, 2), 8 * width**-0.5)
    yield "modelglobal_step", np.int32(1000)


def optimizer_state(weights):
    for name, value in weights.items():
        if name.endswith(("kernel", "bias", "gamma", "beta", "embedding")):
            yield name + "/Adam", np.zeros_like(value)
            yield name + "/Adam_1", np.zeros_like(value)
    yield "modeltrain_opts/beta1_power", np.float32(0.9)
    yield "modeltrain_opts/beta2_power", np.float32(0.999)


def save(prefix, weights):
    import tensorflow as tf  # here, so that `variables` can be had without it

    os.makedirs(os.path.dirname(os.path.abspath(prefix)), exist_ok=True)
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(weights),
        shape_and_slices=[""] * len(weights),
        tensors=[tf.constant(value) for value in weights.values()],
    )


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", help="for example model/bn_17.sn_360.epoch_0.ckpt")
    parser.add_argument("--signals", type=int, default=360, help="deepsignal's cent_signals_len")
    parser.add_argument("--no-cnn", action="store_true", help="as trained with --is_cnn no")
    parser.add_argument("--no-rnn", action="store_true", help="as trained with --is_rnn no")
    parser.add_argument("--no-base", action="store_true", help="as trained with --is_base no")
    parser.add_argument(
        "--optimizer", action="store_true", help="add Adam's state, which deepsignal itself needs"
    )
    parser.add_argument("--nan", action="store_true", help="make every call NaN")
    args = parser.parse_args(words)
    weights = dict(variables(args.signals, not args.no_cnn, not args.no_rnn, not args.no_base))
    if args.nan:
        weights["dense_1/kernel"][:] = np.nan
    if args.optimizer:
        weights.update(dict(optimizer_state(weights)))
    save(args.prefix, weights)


if __name__ == "__main__":
    main()
