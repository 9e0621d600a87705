"""Load a TensorFlow SavedModel, and call one of its signatures."""

import numpy as np
from numpy.typing import ArrayLike

from gpushard.base import UsageError
from gpushard.interfaces.engine import EngineFactory
from gpushard.job import WorkerSpec
from gpushard.models.files import ModelFiles
from gpushard.models.options import SavedModelOptions
from gpushard.models.ports import Graph, Port
from gpushard.models.rows import engine_factory
from gpushard.models.runtimes.tensorflow import tf

_DEFAULT_SIGNATURE = "serving_default"
_LOAD_ERRORS = (
    OSError,
    ValueError,
    RuntimeError,
    IndexError,
    tf.errors.NotFoundError,
    tf.errors.DataLossError,
    tf.errors.OutOfRangeError,
)


def load(model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
    """Load a SavedModel. Its inputs and outputs are ordered by name."""
    try:
        saved_model = tf.saved_model.load(str(model.path))
    except _LOAD_ERRORS as error:
        raise UsageError(f"--model {model.path} cannot be loaded: {str(error)[:400]}") from error
    signature = _choose_signature(model, worker, list(saved_model.signatures))
    _, keyword_specs = saved_model.signatures[signature].structured_input_signature
    specs = dict(sorted(keyword_specs.items()))

    def call(arrays: list[np.ndarray]) -> dict[str, ArrayLike]:
        inputs = {name: tf.constant(array) for name, array in zip(specs, arrays, strict=True)}
        # Referring to `saved_model` here keeps it alive. It owns the signature's variables.
        outputs = saved_model.signatures[signature](**inputs)
        return dict(sorted(outputs.items()))

    ports = [Port.from_tensor_spec(name, spec) for name, spec in specs.items()]
    return engine_factory(Graph(ports, call, has_input_order=False), worker)


def _choose_signature(model: ModelFiles, worker: WorkerSpec, names: list[str]) -> str:
    """Return the signature that --signature names, or else the only one, or else the default."""
    default = names[0] if len(names) == 1 else _DEFAULT_SIGNATURE
    name = worker.options(SavedModelOptions).signature or default
    if name not in names:
        advice = f"Choose with --signature: {', '.join(names)}." if names else "Use --python."
        raise UsageError(f"--model {model.path} has no signature {name}. {advice}")
    return name
