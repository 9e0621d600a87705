"""The folders that Hugging Face's `Dataset.save_to_disk` writes and `load_from_disk` reads.

Such a folder holds Arrow streams, which state.json lists in order. The columns' features are in
the metadata of each stream's schema, and in dataset_info.json, which wins if the two differ.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from gpushard.base import InputError, reading, storage
from gpushard.base.json_types import JsonObject
from gpushard.base.remote import files
from gpushard.base.remote.files import File, Folder

STATE = "state.json"
INFO = "dataset_info.json"
_FINGERPRINT_LENGTH = 16


def is_dataset(folder: Folder) -> bool:
    """Return whether a folder is one saved dataset."""
    return all(files.find_in(folder, name) for name in (STATE, INFO))


def is_dataset_dict(folder: Folder) -> bool:
    """Return whether a folder holds a saved dataset for each split, such as train and test."""
    return files.find_in(folder, "dataset_dict.json") is not None


def data_files(folder: Folder) -> dict[str, File]:
    """Return the dataset's streams in order, by name. Files of an earlier save are left out."""
    state = files.find_in(folder, STATE)
    assert state
    with reading(state):
        names = [entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    found = {}
    for name in names:
        file = files.find_in(folder, name) if files.stays_inside(name) else None
        if file is None:
            raise InputError(f"{state} lists {name}, which is not in that folder. Copy it again.")
        found[name] = file
    return found


def features(folder: Folder) -> JsonObject:
    """Return the features that the folder's dataset_info.json gives, which may be none."""
    info = files.find_in(folder, INFO)
    assert info
    with reading(info):
        return dict(json.loads(info.read_bytes()).get("features") or {})


def finish(folder: Path, parts: Sequence[Path]) -> None:
    """Make a dataset of the Arrow streams in a folder, by naming and listing them."""
    names = [f"data-{number:05}-of-{len(parts):05}.arrow" for number in range(len(parts))]
    for part, name in zip(parts, names, strict=True):
        part.rename(folder / name)
    _, checksum = storage.measure(folder)
    state: dict[str, object] = {
        "_data_files": [{"filename": name} for name in names],
        # `datasets` names its cached results after the fingerprint, so it must follow the content.
        "_fingerprint": checksum[:_FINGERPRINT_LENGTH],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    info = {"citation": "", "description": "", "homepage": "", "license": ""}
    (folder / INFO).write_text(json.dumps(info, indent=2))
    (folder / STATE).write_text(json.dumps(state, indent=2))
