"""Load a TensorFlow SavedModel, and call one of its signatures."""

from typing import Any

from gpushard.base import UsageError
from gpushard.interfaces.engine import Loaded
from gpushard.job import WorkerSpec
from gpushard.models.files import Model
from gpushard.models.options import SavedModelOptions
from gpushard.models.ports import Graph, Port
from gpushard.models.rows import engines
from gpushard.models.runtimes.tensorflow import tf

_DEFAULT = "serving_default"


def load(found: Model, worker: WorkerSpec) -> Loaded:
    try:
        model = tf.saved_model.load(str(found.path))
    except (
        OSError,
        ValueError,
        RuntimeError,
        IndexError,
        tf.errors.NotFoundError,
        tf.errors.DataLossError,
        tf.errors.OutOfRangeError,
    ) as error:
        raise UsageError(f"--model {found.path} cannot be loaded: {str(error)[:400]}") from error
    names = list(model.signatures)
    name = worker.options(SavedModelOptions).signature or (
        names[0] if len(names) == 1 else _DEFAULT
    )
    if name not in names:
        raise UsageError(
            f"--model {found.path} has no signature {name}. "
            + (f"Choose with --signature: {', '.join(names)}." if names else "Use --python.")
        )
    specs = dict(sorted(model.signatures[name].structured_input_signature[1].items()))

    def call(arrays: list[Any]) -> dict[str, Any]:
        # Through `model`, which owns the variables and must stay alive.
        outputs = model.signatures[name](**dict(zip(specs, map(tf.constant, arrays), strict=True)))
        return dict(sorted(outputs.items()))

    ports = [Port.of(key, spec) for key, spec in specs.items()]
    return engines(Graph(ports, call), worker)
