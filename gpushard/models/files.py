"""Find models on disk by their content, without importing anything heavy."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.formats import format_table, onnx_graph

FOLDED_MARK = "gpushard-folded-deepsignal"
_SAVED_MODEL = "saved_model.pb"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # ends a checkpoint's index, a LevelDB table
_CHECKPOINT_FILE = re.compile(r"\.(?:index|meta|data-\d+-of-(\d+))$")


@dataclass(frozen=True)
class Model:
    path: Path
    files: list[Path]  # those that decide its results
    fault: str | None = None  # why it cannot be loaded, where its files alone show that


@dataclass(frozen=True)
class KerasFile:
    version: str  # of the Keras that saved it
    architecture: str  # as JSON
    suffix: str  # that Keras expects of such a file


def saved_models(path: Path) -> list[Model]:
    folder = path.parent if path.name == _SAVED_MODEL else path
    if not (folder / _SAVED_MODEL).is_file():
        return []
    contents = (folder / name for name in (_SAVED_MODEL, "variables", "assets"))
    return [Model(folder, [item for item in contents if item.exists()])]


def keras_models(path: Path) -> list[Model]:
    return [Model(path, [path])] if path.is_file() and keras_file(path) else []


def onnx_models(path: Path) -> list[Model]:
    if not path.is_file() or (names := onnx_graph.external_data(path)) is None:
        return []
    model = Model(path, [path, *(path.parent / name for name in names)])
    for name in names:
        if os.path.isabs(name) or os.pardir in Path(name).parts:
            return [replace(model, fault=f"its weights in {name} lie outside its folder")]
        if not (path.parent / name).is_file():
            return [replace(model, fault=f"its weights should be beside it, in {name}")]
    return [model]


def torch_exports(path: Path) -> list[Model]:
    names = {name.rpartition("/")[2] for name in _members(path)}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return [Model(path, [path])]
    if "data.pkl" in names:
        fault = (
            "it is from torch.save or TorchScript, and does not say what its inputs are. Save it "
            "with torch.export, or load it in a --python worker"
        )
        return [Model(path, [path], fault)]
    return []


def folded_models(path: Path) -> list[Model]:
    arrays = {Path(name).stem for name in _members(path)}
    return [Model(path, [path])] if FOLDED_MARK in arrays else []


def checkpoints(path: Path) -> list[Model]:
    """`path` is a TensorFlow checkpoint's prefix, one of its files, or a folder of checkpoints."""
    prefixes = [path, Path(_CHECKPOINT_FILE.sub("", str(path)))]
    if found := next(filter(None, map(_checkpoint, prefixes)), None):
        return [found]
    if path.name == "checkpoint" and path.is_file():  # TensorFlow's list of those in the folder
        path = path.parent
    indices = sorted(path.glob("*.index")) if path.is_dir() else []
    return [model for index in indices if (model := _checkpoint(index.with_suffix("")))]


def ffn_models(path: Path) -> list[Model]:
    fault = (
        "it is a flood-filling network, which grows objects and cannot be run tile by tile. Run "
        "FFN's own inference, and join what it writes with `merge --ffn`: see docs/volumes.md"
    )
    found = (one for one in checkpoints(path) if b"seed_update" in one.files[0].read_bytes())
    return [replace(one, fault=fault) for one in found][:1]


def keras_file(path: Path) -> KerasFile | None:
    import zipfile

    format = format_table.of_file(path)
    with suppress(OSError, KeyError, ValueError, zipfile.BadZipFile):
        if format and format.magic == format_table.ZIP.magic:
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                return KerasFile(version, archive.read("config.json").decode(), ".keras")
        if format is format_table.HDF5:
            from gpushard.formats import hdf5, inspection

            inspection.check(path)
            with hdf5.read(path) as file:
                values = file.attrs.get("keras_version", "2"), file.attrs["model_config"]
            version, config = (v.decode() if isinstance(v, bytes) else str(v) for v in values)
            return KerasFile(version, config, ".h5")
    return None


def _members(path: Path) -> list[str]:
    """The names in a zip file; none for any other path."""
    import zipfile

    if not path.is_file():
        return []
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []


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
    whole = data and len(data) == int(data[0].name.rpartition("-")[2])
    return Model(
        prefix, [index, *data], None if whole else "a .data file of this checkpoint is missing"
    )
