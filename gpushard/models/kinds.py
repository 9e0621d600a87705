"""Recognise a model by its content, without TensorFlow, and load it in a worker."""

import json
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from gpushard.base.errors import UsageError
from gpushard.formats import kinds as formats
from gpushard.interfaces.engine import Engine
from gpushard.interfaces.source import Source
from gpushard.job.worker_spec import WorkerSpec

_SAVED_MODEL = "saved_model.pb"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # ends a checkpoint's index, a LevelDB table
_CHECKPOINT_FILE = re.compile(r"\.(?:index|meta|data-\d+-of-(\d+))$")


@dataclass(frozen=True)
class Model:
    kind: str  # names the module of this package whose `load` makes its engine
    path: Path
    files: list[Path]  # those that decide its results


def recognise(path: Path) -> Model | None:
    """The model at `path`, if there is exactly one."""
    found = _candidates(path)
    return found[0] if len(found) == 1 else None


def find(path: Path) -> Model:
    found = _candidates(path)
    if len(found) > 1:
        names = ", ".join(model.path.name for model in found)
        raise UsageError(f"--model {path} holds several checkpoints. Name one of {names}.")
    if found:
        _check_complete(found[0])
        return found[0]
    nearby = ", ".join(model.path.name for model in _candidates(path.parent)[:5])
    hint = f" Beside it there is {nearby}." if nearby else ""
    if not path.exists():
        raise UsageError(f"--model {path}: there is no such file, folder or checkpoint.{hint}")
    raise UsageError(
        f"--model {path} is not a whole Keras model, a SavedModel or a deepsignal checkpoint."
        f"{hint} For weights without their architecture, or another kind of model, use --python."
    )


def load(worker: WorkerSpec, source: Source) -> Engine:
    from gpushard.models.runtimes import tensorflow as runtime

    model = find(worker.path(worker.model or ""))
    if worker.signature and model.kind != "saved_model":
        raise UsageError(f"--signature applies to a SavedModel, which {model.path} is not.")
    if model.kind != "deepsignal" and (
        worker.extraction or worker.precision in ("float16", "bfloat16")
    ):
        raise UsageError(
            "Half precision and the flags for fast5 files apply only to a deepsignal checkpoint."
        )
    runtime.allow_tf32 = worker.precision == "tf32"
    engine: Engine = import_module(f"gpushard.models.{model.kind}").load(model, worker, source)
    return engine


def _candidates(path: Path) -> list[Model]:
    folder = path.parent if path.name == _SAVED_MODEL else path
    if (folder / _SAVED_MODEL).is_file():
        parts = (folder / name for name in (_SAVED_MODEL, "variables", "assets"))
        return [Model("saved_model", folder, [part for part in parts if part.exists()])]
    if path.is_file() and keras_description(path):
        return [Model("keras", path, [path])]
    prefixes = [path, Path(_CHECKPOINT_FILE.sub("", str(path)))]
    if found := next(filter(None, map(_checkpoint, prefixes)), None):
        return [found]
    if path.name == "checkpoint" and path.is_file():  # TensorFlow's list of those in the folder
        path = path.parent
    indices = sorted(path.glob("*.index")) if path.is_dir() else []
    return [model for index in indices if (model := _checkpoint(index.with_suffix("")))]


def keras_description(path: Path) -> tuple[str, str] | None:
    """The version of Keras that saved a model, and its architecture as JSON."""
    format = formats.of_file(path)
    with suppress(OSError, KeyError, ValueError, zipfile.BadZipFile):
        if format == "zip":
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                return version, archive.read("config.json").decode()
        if format == "hdf5":
            from gpushard.formats import hdf5

            with hdf5.read(path) as file:
                values = file.attrs.get("keras_version", "2"), file.attrs["model_config"]
            version, config = (v.decode() if isinstance(v, bytes) else str(v) for v in values)
            return version, config
    return None


def _checkpoint(prefix: Path) -> Model | None:
    index = Path(f"{prefix}.index")
    if not index.is_file():
        return None
    with open(index, "rb") as file:
        file.seek(max(0, index.stat().st_size - len(_TABLE_MAGIC)))
        if file.read() != _TABLE_MAGIC:
            return None
    data = [
        path
        for path in sorted(prefix.parent.iterdir())
        if path.name.startswith(f"{prefix.name}.data-") and _CHECKPOINT_FILE.search(path.name)
    ]
    return Model("deepsignal", prefix, [index, *data])


def _check_complete(model: Model) -> None:
    if model.kind == "deepsignal":
        data = model.files[1:]
        if not data or len(data) != int(data[0].name.rpartition("-")[2]):
            raise UsageError(f"--model {model.path}: a .data file of this checkpoint is missing.")
