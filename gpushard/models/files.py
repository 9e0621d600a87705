"""Recognise models on disk by their content, without importing any heavy library.

Each function that finds one kind of model takes the path that the user gave, and returns the models
of that kind at the path. The list is empty if there is none.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.formats import format_table, onnx_graph

#: The name of the entry that marks an .npz file as a folded deepsignal model.
FOLDED_MARK = "gpushard-folded-deepsignal"
_SAVED_MODEL = "saved_model.pb"
#: The last bytes of a LevelDB table, which is the format of a TensorFlow checkpoint's index.
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
#: The suffix of one of a checkpoint's files: .index, .meta or .data-00000-of-00002.
_CHECKPOINT_SUFFIX = re.compile(r"\.(?:index|meta|data-\d+-of-(\d+))$")


@dataclass(frozen=True)
class ModelFiles:
    """A model on disk."""

    path: Path
    files: list[Path]  # The files and folders that decide the model's results.
    fault: str | None = None  # Why the model cannot be loaded, if the files alone show that.


@dataclass(frozen=True)
class KerasFile:
    """The metadata of a Keras model file."""

    version: str  # The version of Keras that saved the file.
    architecture: str  # The model's configuration, as JSON.
    suffix: str  # The extension that Keras expects for this kind of file: .keras or .h5.


def saved_models(path: Path) -> list[ModelFiles]:
    """Find a TensorFlow SavedModel, given its folder or its saved_model.pb."""
    folder = path.parent if path.name == _SAVED_MODEL else path
    if not (folder / _SAVED_MODEL).is_file():
        return []
    contents = (folder / name for name in (_SAVED_MODEL, "variables", "assets"))
    return [ModelFiles(folder, [item for item in contents if item.exists()])]


def keras_models(path: Path) -> list[ModelFiles]:
    """Find a Keras model in a .keras or HDF5 file."""
    return [ModelFiles(path, [path])] if path.is_file() and read_keras_metadata(path) else []


def onnx_models(path: Path) -> list[ModelFiles]:
    """Find an ONNX model, together with any weights that are stored in separate files."""
    if not path.is_file():
        return []
    weight_files = onnx_graph.external_data_files(path)
    if weight_files is None:
        return []
    model = ModelFiles(path, [path, *(path.parent / name for name in weight_files)])
    for name in weight_files:
        if os.path.isabs(name) or os.pardir in Path(name).parts:
            return [replace(model, fault=f"its weights in {name} lie outside its folder")]
        if not (path.parent / name).is_file():
            return [replace(model, fault=f"its weights should be beside it, in {name}")]
    return [model]


def torch_exports(path: Path) -> list[ModelFiles]:
    """Find a file from torch.export. Any other PyTorch file is returned with a fault."""
    base_names = {name.rpartition("/")[2] for name in _zip_members(path)}
    if base_names & {"archive_format", "serialized_exported_program.json"}:
        return [ModelFiles(path, [path])]
    if "data.pkl" in base_names:
        fault = (
            "it is from torch.save or TorchScript, and does not say what its inputs are. Save it "
            "with torch.export, or load it in a --python worker"
        )
        return [ModelFiles(path, [path], fault)]
    return []


def folded_models(path: Path) -> list[ModelFiles]:
    """Find a deepsignal model that gpushard has folded into an .npz file."""
    array_names = {Path(name).stem for name in _zip_members(path)}
    return [ModelFiles(path, [path])] if FOLDED_MARK in array_names else []


def checkpoints(path: Path) -> list[ModelFiles]:
    """Find TensorFlow checkpoints, given a prefix, one of a checkpoint's files, or a folder."""
    without_suffix = Path(_CHECKPOINT_SUFFIX.sub("", str(path)))
    for prefix in (path, without_suffix):
        if model := _checkpoint_at(prefix):
            return [model]
    if path.name == "checkpoint" and path.is_file():
        path = path.parent  # This file is TensorFlow's list of the checkpoints in the folder.
    if not path.is_dir():
        return []
    models = (_checkpoint_at(index.with_suffix("")) for index in sorted(path.glob("*.index")))
    return [model for model in models if model is not None]


def ffn_models(path: Path) -> list[ModelFiles]:
    """Find a checkpoint of a flood-filling network, in order to explain why it cannot be run."""
    fault = (
        "it is a flood-filling network, which grows objects and cannot be run tile by tile. Run "
        "FFN's own inference, and join what it writes with `merge --ffn`: see docs/volumes.md"
    )
    for model in checkpoints(path):
        index = model.files[0]
        if b"seed_update" in index.read_bytes():
            return [replace(model, fault=fault)]
    return []


def read_keras_metadata(path: Path) -> KerasFile | None:
    """Read the metadata of a Keras model file. Return None for any other file."""
    import zipfile

    file_format = format_table.detect_file(path)
    with suppress(OSError, KeyError, ValueError, zipfile.BadZipFile):
        if file_format and file_format.magic == format_table.ZIP.magic:
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                return KerasFile(version, archive.read("config.json").decode(), ".keras")
        if file_format is format_table.HDF5:
            from gpushard.formats import hdf5, inspection

            inspection.check(path)
            with hdf5.open_for_reading(path) as file:
                version = _attribute_text(file.attrs.get("keras_version", "2"))
                return KerasFile(version, _attribute_text(file.attrs["model_config"]), ".h5")
    return None


def _attribute_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _zip_members(path: Path) -> list[str]:
    """Return the names in a zip file, or an empty list if the path is not a zip file."""
    import zipfile

    if not path.is_file():
        return []
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []


def _checkpoint_at(prefix: Path) -> ModelFiles | None:
    """Return the checkpoint with this prefix, or None. The index is the first of its files."""
    index = Path(f"{prefix}.index")
    if not index.is_file():
        return None
    with open(index, "rb") as file:
        file.seek(max(0, index.stat().st_size - len(_TABLE_MAGIC)))
        if file.read() != _TABLE_MAGIC:
            return None
    data_files = [
        path
        for path in sorted(prefix.parent.iterdir())
        if path.name.startswith(f"{prefix.name}.data-") and _CHECKPOINT_SUFFIX.search(path.name)
    ]
    model = ModelFiles(prefix, [index, *data_files])
    # The name of each data file ends with the total number, as in .data-00000-of-00002.
    if not data_files or len(data_files) != int(data_files[0].name.rpartition("-")[2]):
        return replace(model, fault="a .data file of this checkpoint is missing")
    return model
