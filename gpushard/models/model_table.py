"""The table of models that --model takes. A new kind of model is a module and a row here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpushard.base import UsageError, flags, reading
from gpushard.base.flags import Options
from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.interfaces.engine import Loaded
from gpushard.job import WorkerSpec
from gpushard.models import files
from gpushard.models.care import folder as care
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.files import Model
from gpushard.models.loading import loading
from gpushard.models.options import ColumnOptions, ModelOptions, RuntimeOptions, SavedModelOptions
from gpushard.models.runtimes import NoGpuError, runtime_table
from gpushard.models.runtimes.runtime_table import ONNX, PRECISIONS, TENSORFLOW, TORCH, Runtime


class ModelModule(Protocol):
    def load(self, found: Model, worker: WorkerSpec) -> Loaded:
        """A model that is a function from arrays to arrays can leave most to `rows.engines`."""


@dataclass(frozen=True)
class ModelKind:
    title: str
    find: Callable[[Path], list[Model]]  # it runs in the run's own process, so it must be light
    module: Callable[[], ModelModule]
    options: tuple[type[Options], ...]
    runtime: Runtime | None  # which is started before it is loaded; None if it chooses its own
    precisions: tuple[str, ...] = ("float32", "tf32")
    # Whether one that a command names is part of that command's identity. Others are watched. A
    # new row must leave this off, or the identities of existing jobs would change.
    identifies_commands: bool = False
    needs: Callable[[Model], TileRequirements] | None = (
        None  # if such a model says how it must be tiled
    )
    is_listed: bool = True  # if not, it is known only in order to explain its refusal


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


_DEEPSIGNAL = _deepsignal, (ReadOptions, RuntimeOptions), None, PRECISIONS
KINDS = (
    ModelKind(
        "a SavedModel",
        files.saved_models,
        _saved_model,
        (ColumnOptions, SavedModelOptions),
        TENSORFLOW,
        identifies_commands=True,
    ),
    ModelKind(
        "a Keras model",
        files.keras_models,
        _keras,
        (ColumnOptions,),
        TENSORFLOW,
        identifies_commands=True,
    ),
    ModelKind("a CARE or Noise2Void model", care.find, _care, (), TENSORFLOW, needs=care.needs),
    ModelKind("an FFN checkpoint", files.ffn_models, _deepsignal, (), None, is_listed=False),
    ModelKind("a deepsignal checkpoint", files.checkpoints, *_DEEPSIGNAL, identifies_commands=True),
    ModelKind("a folded deepsignal model", files.folded_models, *_DEEPSIGNAL),
    ModelKind("an ONNX model", files.onnx_models, _onnx, (ColumnOptions,), ONNX),
    ModelKind("a torch.export file", files.torch_exports, _torch_export, (ColumnOptions,), TORCH),
)
_OWN_OPTIONS = tuple(dict.fromkeys(group for kind in KINDS for group in kind.options))
#: Every group of options that belongs to --model.
OPTIONS: tuple[type[Options], ...] = (ModelOptions, *_OWN_OPTIONS)


def path_of(worker: WorkerSpec) -> Path:
    return worker.path(worker.options(ModelOptions).model or "")


def recognise(path: Path) -> Model | None:
    """The model that a command's word names, if there is exactly one."""
    found = _candidates(path, [kind for kind in KINDS if kind.identifies_commands])
    return found[0][1] if len(found) == 1 else None


def other_files(path: Path) -> list[Path]:
    """The files that belong to a model beside the one that names it, such as its weights."""
    return [file for _, model in _candidates(path) for file in model.files if file != path]


def find(path: Path) -> tuple[ModelKind, Model]:
    found = _candidates(path)
    if len(found) > 1:
        names = ", ".join(model.path.name for _, model in found)
        raise UsageError(f"--model {path} holds several checkpoints. Name one of {names}.")
    for kind, model in found:
        if model.fault:
            raise UsageError(f"--model {model.path}: {model.fault}.")
        return kind, model
    nearby = ", ".join(model.path.name for _, model in _candidates(path.parent)[:5])
    hint = f" Beside it there is {nearby}." if nearby else ""
    if not path.exists():
        raise UsageError(f"--model {path}: there is no such file, folder or checkpoint.{hint}")
    raise UsageError(
        f"--model {path} is not {_titles(lambda _: True)}, or it is not whole.{hint} "
        "For weights without their architecture, or another kind of model, use --python."
    )


def tile_needs(worker: WorkerSpec) -> TileRequirements | None:
    if not worker.options(ModelOptions).model:
        return None
    kind, model = find(path_of(worker))
    with reading(model.path):
        return kind.needs(model) if kind.needs else None


def load(worker: WorkerSpec) -> Loaded:
    kind, model = find(path_of(worker))
    precision = worker.options(ModelOptions).precision
    if stray := flags.find_inapplicable(map(worker.options, _OWN_OPTIONS), kind.options):
        takers = _titles(lambda other: stray[1] in other.options)
        raise UsageError(f"{stray[0].spelled} applies only to {takers}, which {model.path} is not.")
    if precision not in (None, *kind.precisions):
        takers = _titles(lambda other: precision in other.precisions)
        raise UsageError(f"--precision {precision} applies only to {takers}.")
    try:
        if kind.runtime:
            runtime_table.start(kind.runtime, precision)
        module = kind.module()
        with loading(model.path):
            return module.load(model, worker)
    except NoGpuError as error:
        raise runtime_table.no_gpu([str(error)]) from error


def _candidates(path: Path, kinds: Sequence[ModelKind] = KINDS) -> list[tuple[ModelKind, Model]]:
    """The models at `path`, of the first kind that has any."""
    for kind in kinds:
        with reading(path):
            found = kind.find(path)
        if found:
            return [(kind, model) for model in found]
    return []


def _titles(wanted: Callable[[ModelKind], bool]) -> str:
    *others, last = (kind.title for kind in KINDS if kind.is_listed and wanted(kind))
    return " or ".join(filter(None, (", ".join(others), last)))
