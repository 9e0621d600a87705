"""Load a Keras model of any age: Keras 3 reads its own files, and tf-keras those of Keras 2."""

import json
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from gpushard.base import UsageError
from gpushard.interfaces.engine import Engine, Loaded
from gpushard.interfaces.record_kinds import Tiles
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models import files, keras_guard
from gpushard.models.files import KerasFile, Model
from gpushard.models.ports import Graph, Port
from gpushard.models.rows import engines
from gpushard.models.runtimes.tensorflow import tf


def load(found: Model, worker: WorkerSpec) -> Loaded:
    saved = files.keras_file(found.path)
    assert saved
    model = read(found.path, saved, worker.common.unsafe_model)
    tensors = inputs_of(found.path, model)
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors.values()]
    order: list[str] = []

    def ordered(*arrays: Any) -> list[Any]:
        outputs = called(
            model, list(tensors), arrays, training=False
        )  # tf.function would sort a dict
        order[:] = outputs
        return list(outputs.values())

    function = tf.function(ordered, autograph=False).get_concrete_function(*specs)
    ports = [Port.of(name, spec) for name, spec in zip(tensors, specs, strict=True)]
    graph = Graph(ports, lambda arrays: dict(zip(order, function(*arrays), strict=True)))

    def engine(source: Source) -> Engine:
        _check_independent(found.path, saved, worker, source)
        return engines(graph, worker)(source)

    return engine


def inputs_of(path: Path, model: Any) -> dict[str, Any]:
    if not getattr(model, "inputs", None):
        raise UsageError(f"--model {path} does not say what its inputs are. Use --python.")
    if isinstance(given := getattr(model, "input", None), dict):
        return dict(given)
    names = getattr(model, "input_names", None) or [tensor.name for tensor in model.inputs]
    return dict(zip(names, model.inputs, strict=True))


def called(
    model: Any, names: list[str], arrays: Sequence[Any], *, training: bool
) -> dict[str, Any]:
    """The named outputs for an array for each input."""
    given = getattr(model, "input", None)
    inputs = dict(zip(names, arrays, strict=True)) if isinstance(given, dict) else list(arrays)
    alone = len(arrays) == 1 and not isinstance(given, dict | list)
    outputs = model(arrays[0] if alone else inputs, training=training)
    flat = tf.nest.flatten(outputs)
    if isinstance(outputs, dict) and len(outputs) == len(flat):
        return {str(name): tensor for name, tensor in outputs.items()}
    names = getattr(model, "output_names", None) or [model.layers[-1].name]
    if len(set(names)) != len(flat):
        names = [f"output_{number}" for number in range(len(flat))]
    return dict(zip(names, flat, strict=True))


def _check_independent(path: Path, saved: KerasFile, worker: WorkerSpec, source: Source) -> None:
    """Refuse a model whose results would depend on how the records are cut up."""
    by_batch = not isinstance(source, Tiles) and worker.common.batch_size != 1
    for part in keras_guard.parts(json.loads(saved.architecture)):
        if part.get("stateful") is True and (len(source.plan.shards) > 1 or source.job.sample):
            raise UsageError(
                f"--model {path} has a stateful layer, which carries each record over to the next, "
                "so it cannot be sharded. Save it without that, or split with --shards 1."
            )
        calls = keras_guard.parts(part.get("inbound_nodes"))
        if by_batch and any(call.get("training") is True for call in calls) and _normalises(part):
            raise UsageError(
                f"--model {path} calls a batch norm with training=True, so each result would "
                "depend on the rest of its batch. Save it without that, or say --batch-size 1."
            )


def _normalises(layer: dict[str, Any]) -> bool:
    """A batch norm that is frozen ignores the batch even in training."""
    return any(
        part.get("class_name") == "BatchNormalization" and part["config"].get("trainable", True)
        for part in keras_guard.parts(layer)
    )


def read(path: Path, saved: KerasFile, unsafe: bool, *, with_keras_3: bool = False) -> Any:
    is_old = saved.version.startswith(("1", "2"))
    if not unsafe and (code := keras_guard.own_code(saved.architecture, tf_keras=is_old)):
        raise UsageError(
            f"--model {path} {code}, so loading it could run code from the file. "
            "If you trust where it came from, say --unsafe-model."
        )
    keras = import_module("tf_keras" if is_old and not with_keras_3 else "keras")
    with tempfile.TemporaryDirectory() as folder:
        # Keras goes by the extension.
        link = Path(folder, f"model{saved.suffix}")
        link.symlink_to(path)
        try:
            return keras.models.load_model(str(link), compile=False, safe_mode=not unsafe)
        except (ValueError, TypeError, KeyError, OSError, EOFError, ImportError) as error:
            if getattr(error, "errno", None):  # which says nothing about custom layers
                raise
            # Keras gives each enclosing layer's configuration first, and the cause last.
            cause = str(error).rpartition("Exception encountered: ")[2]
            reason = " ".join(cause.partition(" Full object config")[0].split())[:400]
            raise UsageError(
                f"--model {path}, saved by Keras {saved.version}, cannot be loaded: {reason}\n"
                "If it has custom layers, load it in a --python worker that defines them."
            ) from error
