"""The table of the kinds of model that --model accepts. A new kind needs a module and a row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpushard.base import UsageError, flags, reading
from gpushard.base.flags import Options
from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.interfaces.engine import EngineFactory
from gpushard.job import WorkerSpec
from gpushard.models import files
from gpushard.models.care import folder as care
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.files import ModelFiles
from gpushard.models.loading import loading
from gpushard.models.options import (
    ColumnOptions,
    FeedingOptions,
    ModelOptions,
    PaddingOptions,
    RuntimeOptions,
    SavedModelOptions,
)
from gpushard.models.runtimes import NoGpuError, runtime_table
from gpushard.models.runtimes.runtime_table import ONNX, PRECISIONS, TENSORFLOW, TORCH, Runtime

#: How many nearby models an error message suggests.
_MAX_SUGGESTIONS = 5
#: The groups of options for a model that is a function from arrays to arrays.
_ROW_OPTIONS = (ColumnOptions, FeedingOptions, PaddingOptions)


class ModelModule(Protocol):
    """The function that the module of a kind of model must define."""

    def load(self, model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
        """Load the model, in the worker's process.

        If the model is a function from arrays to arrays, `rows.engine_factory` can do the rest.
        """


@dataclass(frozen=True)
class ModelKind:
    """One row of the table of models."""

    #: The kind's name in messages.
    title: str
    #: Finds models of this kind. It runs in the run's own process, so it must not import a runtime.
    find: Callable[[Path], list[ModelFiles]]
    #: Imports and returns the kind's module.
    module: Callable[[], ModelModule]
    #: The groups of options that apply to this kind, in addition to `ModelOptions`.
    options: tuple[type[Options], ...] = ()
    #: The runtime to start before loading, or None if the module chooses a runtime itself.
    runtime: Runtime | None = None
    #: The values of --precision that the kind supports.
    precisions: tuple[str, ...] = ("float32", "tf32")
    #: Applies when a command's argument names a model of this kind. If True, the model is part of
    #: the command's identity. If False, the model is only watched. A new row must leave this False,
    #: or the identities of existing jobs would change.
    identifies_commands: bool = False
    #: Reads how a model's input must be tiled. None if models of this kind do not specify that.
    tile_requirements: Callable[[ModelFiles], TileRequirements] | None = None
    #: False for a kind that is recognised only in order to explain why it is rejected.
    is_supported: bool = True


def _saved_model() -> ModelModule:
    from gpushard.models import saved_model

    return saved_model


def _keras() -> ModelModule:
    from gpushard.models import keras

    return keras


def _onnx() -> ModelModule:
    from gpushard.models import onnx

    return onnx


def _torch_export() -> ModelModule:
    from gpushard.models import torch_export

    return torch_export


def _deepsignal() -> ModelModule:
    from gpushard.models.deepsignal import caller

    return caller


def _care() -> ModelModule:
    from gpushard.models.care import restorer

    return restorer


#: The first kind that finds a model at a path is used.
KINDS = (
    ModelKind(
        "a SavedModel",
        files.saved_models,
        _saved_model,
        options=(*_ROW_OPTIONS, SavedModelOptions),
        runtime=TENSORFLOW,
        identifies_commands=True,
    ),
    ModelKind(
        "a Keras model",
        files.keras_models,
        _keras,
        options=_ROW_OPTIONS,
        runtime=TENSORFLOW,
        identifies_commands=True,
    ),
    ModelKind(
        "a CARE or Noise2Void model",
        care.find,
        _care,
        runtime=TENSORFLOW,
        tile_requirements=care.read_tile_requirements,
    ),
    ModelKind("an FFN checkpoint", files.ffn_models, _deepsignal, is_supported=False),
    ModelKind(
        "a deepsignal checkpoint",
        files.checkpoints,
        _deepsignal,
        options=(ReadOptions, RuntimeOptions, ColumnOptions),
        precisions=PRECISIONS,
        identifies_commands=True,
    ),
    ModelKind(
        "a folded deepsignal model",
        files.folded_models,
        _deepsignal,
        options=(ReadOptions, RuntimeOptions, ColumnOptions),
        precisions=PRECISIONS,
    ),
    ModelKind("an ONNX model", files.onnx_models, _onnx, options=_ROW_OPTIONS, runtime=ONNX),
    ModelKind(
        "a torch.export file",
        files.torch_exports,
        _torch_export,
        options=_ROW_OPTIONS,
        runtime=TORCH,
    ),
)
#: The groups of options that apply to only some kinds of model.
_KIND_OPTIONS = tuple(dict.fromkeys(group for kind in KINDS for group in kind.options))
#: Every group of options that belongs to --model.
OPTIONS: tuple[type[Options], ...] = (ModelOptions, *_KIND_OPTIONS)


def model_path(worker: WorkerSpec) -> Path:
    """Return the path that was given to --model."""
    return worker.path(worker.options(ModelOptions).model or "")


def recognise(path: Path) -> ModelFiles | None:
    """Return the model that a command's argument names, if it belongs in the command's identity.

    Return None unless there is exactly one such model at the path.
    """
    candidates = _candidates(path, [kind for kind in KINDS if kind.identifies_commands])
    if len(candidates) != 1:
        return None
    _, model = candidates[0]
    return model


def other_files(path: Path) -> list[Path]:
    """Return the files of the models at `path`, such as their weights, other than `path` itself."""
    paths = []
    for _, model in _candidates(path):
        paths += [file for file in model.files if file != path]
    return paths


def find(path: Path) -> tuple[ModelKind, ModelFiles]:
    """Return the one usable model at `path` and its kind, or else raise UsageError."""
    candidates = _candidates(path)
    if len(candidates) > 1:
        names = ", ".join(model.path.name for _, model in candidates)
        raise UsageError(f"--model {path} holds several checkpoints. Name one of {names}.")
    if candidates:
        kind, model = candidates[0]
        if model.fault:
            raise UsageError(f"--model {model.path}: {model.fault}.")
        return kind, model
    nearby = ", ".join(model.path.name for _, model in _candidates(path.parent)[:_MAX_SUGGESTIONS])
    hint = f" Models in the same folder: {nearby}." if nearby else ""
    if not path.exists():
        raise UsageError(f"--model {path}: there is no such file, folder or checkpoint.{hint}")
    raise UsageError(
        f"--model {path} is not {_join_titles(KINDS)}, or it is incomplete.{hint} For weights "
        "without their architecture, or another kind of model, use --python."
    )


def tile_requirements(worker: WorkerSpec) -> TileRequirements | None:
    """Return how the worker's model needs its input tiled, or None if it specifies nothing."""
    if not worker.options(ModelOptions).model:
        return None
    kind, model = find(model_path(worker))
    if kind.tile_requirements is None:
        return None
    with reading(model.path):
        return kind.tile_requirements(model)


def load(worker: WorkerSpec) -> EngineFactory:
    """Check the worker's flags against its kind of model, start the runtime and load the model."""
    kind, model = find(model_path(worker))
    precision = worker.options(ModelOptions).precision
    if inapplicable := flags.find_inapplicable(map(worker.options, _KIND_OPTIONS), kind.options):
        flag, group = inapplicable
        titles = _join_titles(other for other in KINDS if group in other.options)
        raise UsageError(
            f"{flag.spelled} applies only to {titles}, and {model.path} is another kind of model."
        )
    if precision is not None and precision not in kind.precisions:
        titles = _join_titles(other for other in KINDS if precision in other.precisions)
        raise UsageError(f"--precision {precision} applies only to {titles}.")
    try:
        if kind.runtime:
            runtime_table.start(kind.runtime, precision)
        module = kind.module()
        with loading(model.path):
            return module.load(model, worker)
    except NoGpuError as error:
        raise runtime_table.no_gpu_error([str(error)]) from error


def _candidates(
    path: Path, kinds: Sequence[ModelKind] = KINDS
) -> list[tuple[ModelKind, ModelFiles]]:
    """Return the models that the first matching kind finds at `path`."""
    for kind in kinds:
        with reading(path):
            models = kind.find(path)
        if models:
            return [(kind, model) for model in models]
    return []


def _join_titles(kinds: Iterable[ModelKind]) -> str:
    """Return the titles of the supported kinds among `kinds`, in the form "A, B or C"."""
    *others, last = (kind.title for kind in kinds if kind.is_supported)
    return f"{', '.join(others)} or {last}" if others else last
