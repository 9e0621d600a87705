"""Load a Keras model of any version. Keras 3 reads new files, and tf-keras reads older ones."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from gpushard.base import UsageError
from gpushard.base.json_types import JsonObject
from gpushard.interfaces.engine import Engine, EngineFactory
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models import files, keras_guard
from gpushard.models.files import KerasFile, ModelFiles
from gpushard.models.ports import Graph, Port
from gpushard.models.rows import engine_factory
from gpushard.models.runtimes import has_gpu
from gpushard.models.runtimes.tensorflow import tf

if TYPE_CHECKING:
    import numpy as np
    from keras import KerasTensor, Model as KerasModel
    from tensorflow import Tensor

#: The most characters of Keras's own error that a message quotes.
_MAX_REASON_LENGTH = 400


def load(model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
    """Load a Keras model, and trace it into a TensorFlow graph."""
    keras_file = files.read_keras_metadata(model.path)
    assert keras_file
    keras_model = read(model.path, keras_file, unsafe=worker.common.unsafe_model)
    if has_gpu():
        _avoid_cudnn_with_masks(keras_model)
    inputs = named_inputs(model.path, keras_model)
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs.values()]
    output_names: list[str] = []

    def forward(*tensors: Tensor) -> list[Tensor]:
        # tf.function would sort a dict by key. To keep the outputs in order, return a list, and
        # save the names while the function is traced.
        outputs = call_model(keras_model, list(inputs), tensors, training=False)
        output_names[:] = outputs.keys()
        return list(outputs.values())

    traced = tf.function(forward, autograph=False).get_concrete_function(*specs)

    def call(arrays: list[np.ndarray]) -> dict[str, Tensor]:
        return dict(zip(output_names, traced(*arrays), strict=True))

    ports = [Port.from_tensor_spec(name, spec) for name, spec in zip(inputs, specs, strict=True)]
    make_engine = engine_factory(Graph(ports, call), worker)

    def make_checked_engine(source: Source) -> Engine:
        _check_independent(model.path, keras_file, worker, source)
        return make_engine(source)

    return make_checked_engine


def _avoid_cudnn_with_masks(model: KerasModel) -> None:
    """Keep the recurrent layers off cuDNN if the model makes a mask.

    With cuDNN, Keras 3 fails on any record whose mask has a gap, begins with padding, or is empty.
    """
    layers = list(model._flatten_layers())  # No public method lists nested layers.
    if any(getattr(layer, "mask_zero", False) or hasattr(layer, "mask_value") for layer in layers):
        for layer in layers:
            if hasattr(layer, "use_cudnn"):
                layer.use_cudnn = False


def named_inputs(path: Path, model: KerasModel) -> dict[str, KerasTensor]:
    """Return a model's symbolic inputs by name. `path` is used only in the error message."""
    if not getattr(model, "inputs", None):
        raise UsageError(f"--model {path} does not say what its inputs are. Use --python.")
    structure = getattr(model, "input", None)
    if isinstance(structure, dict):
        return dict(structure)
    names = getattr(model, "input_names", None) or [tensor.name for tensor in model.inputs]
    return dict(zip(names, model.inputs, strict=True))


def call_model(
    model: KerasModel, names: list[str], arrays: Sequence[Tensor], *, training: bool
) -> dict[str, Tensor]:
    """Call a model with one array for each of the named inputs, and return its outputs by name."""
    # Pass the arrays in the structure that the model was built with.
    structure = getattr(model, "input", None)
    if isinstance(structure, dict):
        outputs = model(dict(zip(names, arrays, strict=True)), training=training)
    elif len(arrays) == 1 and not isinstance(structure, list):
        outputs = model(arrays[0], training=training)
    else:
        outputs = model(list(arrays), training=training)
    flat_outputs = tf.nest.flatten(outputs)
    if isinstance(outputs, dict) and len(outputs) == len(flat_outputs):
        return {str(name): tensor for name, tensor in outputs.items()}
    output_names = getattr(model, "output_names", None) or [model.layers[-1].name]
    if len(set(output_names)) != len(flat_outputs):
        output_names = [f"output_{number}" for number in range(len(flat_outputs))]
    return dict(zip(output_names, flat_outputs, strict=True))


def _check_independent(
    path: Path, keras_file: KerasFile, worker: WorkerSpec, source: Source
) -> None:
    """Reject a model whose results would depend on how records are cut into shards or batches."""
    is_sharded = len(source.plan.shards) > 1 or bool(source.job.sample)
    is_batched = not isinstance(source, Tiles) and worker.common.batch_size != 1
    for layer in keras_guard.nested_dicts(json.loads(keras_file.architecture)):
        if is_sharded and layer.get("stateful") is True:
            raise UsageError(
                f"--model {path} has a stateful layer, which carries state from one record to the "
                "next, so it cannot be sharded. Save the model without stateful layers, or split "
                "with --shards 1."
            )
        if is_batched and _is_called_in_training_mode(layer) and _has_trainable_batch_norm(layer):
            raise UsageError(
                f"--model {path} calls a batch norm with training=True, so each result would "
                "depend on the rest of its batch. Save the model without training=True, or use "
                "--batch-size 1."
            )


def _is_called_in_training_mode(layer: JsonObject) -> bool:
    calls = keras_guard.nested_dicts(layer.get("inbound_nodes"))
    return any(call.get("training") is True for call in calls)


def _has_trainable_batch_norm(layer: JsonObject) -> bool:
    """Return whether a layer is, or contains, a batch norm that is not frozen.

    A frozen batch norm ignores the statistics of the batch, even in training mode.
    """
    return any(
        part.get("class_name") == "BatchNormalization" and part["config"].get("trainable", True)
        for part in keras_guard.nested_dicts(layer)
    )


def read(
    path: Path, keras_file: KerasFile, *, unsafe: bool, with_keras_3: bool = False
) -> KerasModel:
    """Load a Keras model from a file, without compiling the model.

    Args:
        path: The model's file.
        keras_file: The metadata of that file.
        unsafe: If False, reject a model that could run code while it loads.
        with_keras_3: If True, use Keras 3 even for a file that an older version saved.
    """
    is_legacy = keras_file.version.startswith(("1", "2"))
    if not unsafe:
        danger = keras_guard.find_unsafe_code(keras_file.architecture, tf_keras=is_legacy)
        if danger:
            raise UsageError(
                f"--model {path} {danger}, so loading it could run code from the file. If you "
                "trust where it came from, add --unsafe-model."
            )
    keras = import_module("tf_keras" if is_legacy and not with_keras_3 else "keras")
    with tempfile.TemporaryDirectory() as folder:
        # Keras chooses the format by the file's extension, so load through a suitably named link.
        link = Path(folder, f"model{keras_file.suffix}")
        link.symlink_to(path)
        try:
            return keras.models.load_model(str(link), compile=False, safe_mode=not unsafe)
        except (ValueError, TypeError, KeyError, OSError, EOFError, ImportError) as error:
            if getattr(error, "errno", None):
                raise  # The file system failed, so the advice on custom layers would mislead.
            raise UsageError(
                f"--model {path}, saved by Keras {keras_file.version}, cannot be loaded: "
                f"{_root_cause(error)}\n"
                "If it has custom layers, load it in a --python worker that defines them."
            ) from error


def _root_cause(error: Exception) -> str:
    """Extract the cause from Keras's error, which first lists each enclosing layer's config."""
    cause = str(error).rpartition("Exception encountered: ")[2]
    cause = cause.partition(" Full object config")[0]
    return " ".join(cause.split())[:_MAX_REASON_LENGTH]
