"""Create, read and write the variables of deepsignal's checkpoints, by deepsignal's own names."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpushard.formats.checkpoint import Checkpoint
from gpushard.models.deepsignal import weights
from gpushard.models.deepsignal.weights import (
    BLOCKS,
    CHANNELS,
    CONVS,
    DENSE_KERNELS,
    EMBEDDING,
    EVENT_FEATURES,
    LAYERS,
    UNITS,
    Variant,
)
from gpushard.models.files import ModelFiles
from gpushard.models.runtimes.tensorflow import tf
from gpushard.training.deepsignal import setup

#: The arrays of a network, by the names of its variables in a checkpoint.
Values = dict[str, np.ndarray]
_Shapes = dict[str, tuple[int, ...]]

#: The number of batches that the batch norms' moving averages have seen.
GLOBAL_STEP = "modelglobal_step"
BATCH_NORM_DECAY = 0.9
BATCH_NORM_PARTS = ("gamma", "beta", "moving_mean", "moving_variance")
#: Only the first five rows are ever read.
_EMBEDDING_SHAPE = (1024, 128)
#: The width, input channels and output channels of the three convolutions before the blocks.
_ENTRY_CONVS = {"entry1": (7, 1, 64), "entry2": (1, 64, 128), "entry3": (3, 128, 256)}
#: The same for the convolutions of a block. None stands for the channels of the block's input.
_BLOCK_CONVS = {
    "pooled": (1, None, 48),
    "plain": (1, None, 48),
    "narrow1": (1, None, 32),
    "narrow2": (3, 32, 48),
    "wide1": (1, None, 32),
    "wide2": (5, 32, 48),
    "stem": (1, None, 48),
    "chain1": (1, None, 32),
    "chain2": (3, 32, 64),
    "chain3": (1, 64, 48),
}
#: After this many steps, a moving average has forgotten the value that it began with.
_SETTLED_STEPS = 1000
#: A truncated normal distribution is cut off at this many standard deviations.
_TRUNCATION = 2


def initial_values(variant: Variant, seed: int) -> Values:
    """Return new weights, drawn from the same distributions as deepsignal's."""
    values = _new_values(_trained_shapes(variant), seed)
    return values | {GLOBAL_STEP: np.array(0, np.int32)}


def load(model: ModelFiles, variant: Variant) -> Values:
    """Return the weights of a checkpoint, without the state of its optimiser."""
    values = {}
    try:
        checkpoint = Checkpoint(model.path)
        for name, shape in _trained_shapes(variant).items():
            values[name] = checkpoint.read(name)
            if values[name].shape != shape:
                raise ValueError(f"{name} has the shape {values[name].shape}, not {shape}")
            if not np.isfinite(values[name]).all():
                raise ValueError(f"{name} holds NaN or infinity")
        steps = _SETTLED_STEPS
        first_step_name = _debiasing_scope(CONVS["entry1"].batch_norm) + "local_step"
        if first_step_name in checkpoint.shapes:
            steps = int(checkpoint.read(first_step_name))
    except (IndexError, ValueError, FileNotFoundError) as error:
        raise setup.damaged_error(model, error) from error
    return values | {GLOBAL_STEP: np.array(steps, np.int32)}


def save(prefix: Path, values: Values, seed: int) -> None:
    """Write a checkpoint with every variable that `deepsignal call_mods` restores."""
    # deepsignal wants the convolutions even in a network that does not use them.
    unused = {name: shape for name, shape in _conv_shapes().items() if name not in values}
    variables = values | _new_values(unused, seed)
    steps = int(values[GLOBAL_STEP])
    for conv in CONVS.values():
        scope = _debiasing_scope(conv.batch_norm)
        mean = variables[f"{conv.batch_norm}/moving_mean"]
        variables[scope + "biased"] = mean * (1 - BATCH_NORM_DECAY**steps)
        variables[scope + "local_step"] = np.array(steps, np.float32)
    variables.update(_fresh_optimizer(values))
    names = sorted(variables)
    tensors = [
        np.asarray(variables[name], np.int32 if name == GLOBAL_STEP else np.float32)
        for name in names
    ]
    try:
        tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            tensors=tensors,
        )
    except tf.errors.OpError as error:
        raise OSError(None, error.message, str(prefix)) from error


def _fresh_optimizer(values: Values) -> Iterator[tuple[str, np.ndarray]]:
    """Yield Adam's variables as they are before its first step."""
    for name, value in values.items():
        if name != GLOBAL_STEP and "moving_" not in name:
            zeros = np.zeros(value.shape, np.float32)
            yield f"{name}/Adam", zeros
            yield f"{name}/Adam_1", zeros
    yield "modeltrain_opts/beta1_power", np.array(0.9)
    yield "modeltrain_opts/beta2_power", np.array(0.999)


def _debiasing_scope(batch_norm: str) -> str:
    """Return the scope of the variables with which TensorFlow 1 debiases a moving mean."""
    return f"{batch_norm}/{batch_norm}/moving_mean/"


def _trained_shapes(variant: Variant) -> _Shapes:
    """Return the shape of each variable that the network uses."""
    shapes: _Shapes = {}
    features = variant.positions * CHANNELS
    if variant.positions:
        shapes |= _conv_shapes()
    if variant.sequence:
        features += 2 * UNITS
        first_inputs = EVENT_FEATURES
        if variant.bases:
            shapes[EMBEDDING] = _EMBEDDING_SHAPE
            first_inputs += _EMBEDDING_SHAPE[1]
        for direction in ("fw", "bw"):
            for layer in range(LAYERS):
                scope = weights.cell_scope(direction, layer)
                inputs = UNITS if layer else first_inputs
                shapes[scope + "kernel"] = (inputs + UNITS, 4 * UNITS)
                shapes[scope + "bias"] = (4 * UNITS,)
    first_dense, second_dense = DENSE_KERNELS
    return shapes | {first_dense: (features, features), second_dense: (features, 2)}


def _conv_shapes() -> _Shapes:
    sizes = dict(_ENTRY_CONVS)
    _, _, block_inputs = _ENTRY_CONVS["entry3"]
    for number in range(1, BLOCKS + 1):
        for name, (width, inputs, outputs) in _BLOCK_CONVS.items():
            sizes[f"block{number}.{name}"] = (width, inputs or block_inputs, outputs)
        block_inputs = CHANNELS
    shapes: _Shapes = {}
    for name, (width, inputs, outputs) in sizes.items():
        shapes[CONVS[name].kernel] = (1, width, inputs, outputs)
        for part in BATCH_NORM_PARTS:
            shapes[f"{CONVS[name].batch_norm}/{part}"] = (outputs,)
    return shapes


def _new_values(shapes: _Shapes, seed: int) -> Values:
    values = {}
    for name, shape in shapes.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if name == EMBEDDING:
            values[name] = _truncated_normal(rng, shape) * math.sqrt(2 / shape[0])
        elif name.endswith("kernel"):
            values[name] = _glorot_uniform(rng, shape)
        elif name.endswith(("gamma", "moving_variance")):
            values[name] = np.ones(shape, np.float32)
        else:
            values[name] = np.zeros(shape, np.float32)
    return values


def _truncated_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    values = rng.standard_normal(shape, np.float32)
    while (is_outside := np.abs(values) > _TRUNCATION).any():
        values[is_outside] = rng.standard_normal(is_outside.sum(), np.float32)
    return values


def _glorot_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    *window, inputs, outputs = shape
    limit = math.sqrt(6 / (math.prod(window) * (inputs + outputs)))
    values: np.ndarray = (2 * rng.random(shape, np.float32) - 1) * limit
    return values
